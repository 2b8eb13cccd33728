// Calls from Python: matching arguments to overloads, and raising what C++ threw.
#include "support.h"

namespace keel::compat {
namespace {

using Kind = Overload::Parameter::Kind;

struct Function {
  std::string name, doc;
  std::list<Overload> overloads;
  PyMethodDef definition;
};

// What Python passes to a METH_FASTCALL function.
struct Given {
  PyObject* const* values;
  size_t positional;
  PyObject* names;

  size_t keywords() const { return names ? PyTuple_Size(names) : 0; }
  PyObject* name(size_t i) const { return PyTuple_GetItem(names, i); }
  PyObject* keyword(size_t i) const { return values[positional + i]; }
};

std::vector<std::function<void(std::exception_ptr)>>& translators() {
  static auto& all = *new std::vector<std::function<void(std::exception_ptr)>>;
  return all;
}

std::string signature(const Overload& overload) {
  std::string text;
  for (size_t i = 0; i < overload.parameters.size(); ++i) {
    const auto& p = overload.parameters[i];
    text += i ? ", " : "";
    if (p.kind != Kind::kPlain) {
      text += p.kind == Kind::kArgs ? "*args" : "**kwargs";
    } else {
      text += str(p.name.empty() ? str("arg", i) : p.name, ": ", p.type());
      if (p.fallback) text += str(" = ", py::repr(p.fallback));
    }
  }
  return str("(", text, ") -> ", overload.result());
}

// Null if the arguments don't suit it.
py::object try_overload(const Overload& overload, const Given& given, bool convert) {
  const auto& parameters = overload.parameters;
  py::handle few[24];
  std::vector<py::handle> many(parameters.size() > std::size(few) ? parameters.size() : 0);
  py::handle* slots = many.empty() ? few : many.data();
  py::object rest, more;
  size_t next = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].kind == Kind::kKwargs) {
      slots[i] = more = py::dict();
    } else if (parameters[i].kind == Kind::kArgs) {
      std::vector<py::object> left;
      while (next < given.positional) left.emplace_back(given.values[next++]);
      slots[i] = rest = compat::make_tuple(left);
    } else if (next < std::min(given.positional, overload.most_positional)) {
      slots[i] = given.values[next++];
    }
  }
  if (next < given.positional) return {};
  for (size_t k = 0; k < given.keywords(); ++k) {
    size_t i = overload.only_positional;
    while (i < parameters.size() &&
           PyUnicode_CompareWithASCIIString(given.name(k), parameters[i].name.c_str())) {
      ++i;
    }
    if (i < parameters.size() ? bool(slots[i]) : !more) return {};
    if (i < parameters.size()) {
      slots[i] = given.keyword(k);
    } else {
      more[given.name(k)] = given.keyword(k);
    }
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!slots[i]) slots[i] = parameters[i].fallback;
    if (!slots[i] || (slots[i].is_none() && !parameters[i].takes_none)) return {};
  }
  py::object result = overload.call(overload, slots, convert);
  auto at = [&](size_t place) { return place ? slots[place - 1] : py::handle(result); };
  for (auto [nurse, patient] : overload.kept_alive) {
    if (result) keep_alive(at(nurse), at(patient));
  }
  return result;
}

[[noreturn]] void refuse(const Function& function, const Given& given) {
  const bool constructs = function.name == "__init__";
  std::string text =
      str(function.name, "(): incompatible ", constructs ? "constructor" : "function",
          " arguments. The following argument types are supported:\n");
  int number = 0;
  for (const Overload& one : function.overloads)
    text += str("    ", ++number, ". ", signature(one), "\n");
  text += "\nInvoked with types: ";
  for (size_t i = constructs; i < given.positional + given.keywords(); ++i) {
    text += i > constructs ? ", " : "";
    if (i >= given.positional) text += str(py::handle(given.name(i - given.positional)), "=");
    text += py::handle(given.values[i]).attr("__class__").attr("__name__").cast<std::string>();
  }
  throw TypeError(text);
}

PyObject* dispatch(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  const auto& function = *static_cast<Function*>(PyCapsule_GetPointer(self, nullptr));
  const Given given{values, size_t(count), names};
  try {
    // Among several, one that needs no conversion wins.
    for (int convert = function.overloads.size() == 1; convert < 2; ++convert) {
      for (const Overload& overload : function.overloads) {
        if (py::object result = try_overload(overload, given, convert))
          return result.release().ptr();
      }
    }
    if (function.overloads.front().is_operator) return Py_NewRef(Py_NotImplemented);
    refuse(function, given);
  } catch (const abi::__forced_unwind&) {
    throw;  // Python is ending this thread.
  } catch (...) {
    raise_in_python();
  }
  return nullptr;
}

const auto kDispatch = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(dispatch));

}  // namespace

void Overload::add(const py::arg& argument) {
  while (named < parameters.size() && parameters[named].kind != Kind::kPlain) ++named;
  TORCH_CHECK(named < parameters.size(), "there are more py::arg than parameters");
  Parameter& parameter = parameters[named++];
  parameter.name = argument.name ? argument.name : "";
  parameter.converts = argument.converts;
  parameter.takes_none = argument.takes_none;
}

void Overload::add(const py::arg_v& argument) {
  add(static_cast<const py::arg&>(argument));
  parameters[named - 1].fallback = argument.value;
}

Inside::Inside(const Overload& overload) {
// Sources that call CPython themselves count on the GIL.
#ifndef KEEL_COMPAT_KEEPS_GIL
  thread_ = PyEval_SaveThread();
  turn_.emplace(overload.takes_turns);
#endif
  if (overload.guard) guard_ = overload.guard();
}

Inside::~Inside() {
  guard_.reset();
  turn_.reset();
  if (thread_) PyEval_RestoreThread(thread_);
}

py::object make_function(Overload overload, const char* name, py::handle scope) {
  Gil gil;
  py::object made, home = py::none();
  if (scope) {
    if (scope.attr("__dict__").contains(name)) made = scope.attr(name);
    home = scope.attr(PyType_Check(scope.ptr()) ? "__module__" : "__name__");
  }
  if (!made || !PyCFunction_Check(made.ptr()) || PyCFunction_GetFunction(made.ptr()) != kDispatch) {
    auto* fresh = new Function{name};
    fresh->definition = {fresh->name.c_str(), kDispatch, METH_FASTCALL | METH_KEYWORDS};
    const py::object owner = checked(PyCapsule_New(fresh, nullptr, [](PyObject* capsule) {
      delete static_cast<Function*>(PyCapsule_GetPointer(capsule, nullptr));
    }));
    made = checked(PyCFunction_NewEx(&fresh->definition, owner.ptr(), home.ptr()));
  }
  auto& function =
      *static_cast<Function*>(PyCapsule_GetPointer(PyCFunction_GetSelf(made.ptr()), nullptr));
  function.doc += str(name, signature(overload), "\n", overload.doc.empty() ? "" : "\n",
                      overload.doc, overload.doc.empty() ? "" : "\n");
  function.definition.ml_doc = function.doc.c_str();
  function.overloads.push_back(std::move(overload));
  return made;
}

void add_translator(std::function<void(std::exception_ptr)> translator) {
  translators().insert(translators().begin(), std::move(translator));
}

void raise_in_python() {
  std::exception_ptr thrown = std::current_exception();
  for (const auto& translate : translators()) {
    try {
      return translate(thrown);
    } catch (...) {
      thrown = std::current_exception();
    }
  }
  auto raise = [](PyObject* kind, const std::exception& error) {
    const char* text = error.what();
    const py::object decoded = checked(PyUnicode_DecodeUTF8(text, std::strlen(text), "replace"));
    PyErr_SetObject(kind, decoded.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const py::error_already_set& error) {
    error.restore();
  } catch (const Error& error) {
    raise(py::detail::builtin(error.python_class()).ptr(), error);
  } catch (const std::bad_alloc& error) {
    raise(PyExc_MemoryError, error);
  } catch (const std::out_of_range& error) {
    raise(PyExc_IndexError, error);
  } catch (const std::overflow_error& error) {
    raise(PyExc_OverflowError, error);
  } catch (const std::domain_error& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::invalid_argument& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::length_error& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::range_error& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::exception& error) {
    raise(PyExc_RuntimeError, error);
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
  }
}

PyObject* make_module(PyModuleDef& definition, const char* name, void (*fill)(py::handle)) {
  definition = {PyModuleDef_HEAD_INIT, name, nullptr, -1};
  try {
    py::object made = checked(PyModule_Create(&definition));
    fill(made);
    return made.release().ptr();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
    return nullptr;
  }
}

}  // namespace keel::compat

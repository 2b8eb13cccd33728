// Bound classes and their instances.
#include <typeindex>

#include "support.h"

namespace keel::compat {
namespace {

struct Class {
  py::object python;
  Upcasts bases;
};

struct Contents {
  const std::type_info* type;
  void* address;
  // It goes after `held`, which may still use it.
  std::vector<py::object> kept;
  std::shared_ptr<void> held;
};

struct Instance {
  PyObject base;
  // Null until __init__ has run.
  Contents* contents;
};

struct Method {
  PyObject base;
  PyObject* function;
};

struct Registry {
  std::unordered_map<std::type_index, Class> classes;
  std::map<std::pair<std::type_index, void*>, PyObject*> instances;
};

Registry& registry() {
  static auto& all = *new Registry;
  return all;
}

void free_object(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DecRef(reinterpret_cast<PyObject*>(type));
}

void empty(Instance* self) {
  if (Contents* contents = std::exchange(self->contents, nullptr)) {
    registry().instances.erase({*contents->type, contents->address});
    Turn turn(true);
    delete contents;
  }
}

py::object make_type(const char* name, int size, std::vector<PyType_Slot> slots) {
  slots.push_back({});
  PyType_Spec spec{name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  return checked(PyType_FromSpec(&spec));
}

py::handle instance_type() {
  destructor destroy = [](PyObject* self) {
    empty(reinterpret_cast<Instance*>(self));
    free_object(self);
  };
  initproc refuse = [](PyObject* self, PyObject*, PyObject*) {
    PyErr_Format(PyExc_TypeError, "%R: No constructor defined!", Py_TYPE(self));
    return -1;
  };
  return KEEL_ONCE(make_type("keel_port.Instance", sizeof(Instance),
                             {{Py_tp_dealloc, (void*)destroy}, {Py_tp_init, (void*)refuse}}));
}

py::object allocate(py::handle type) {
  return checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
}

Instance* as_instance(py::handle value) {
  auto* type = reinterpret_cast<PyTypeObject*>(instance_type().ptr());
  return PyObject_TypeCheck(value.ptr(), type) ? reinterpret_cast<Instance*>(value.ptr()) : nullptr;
}

void fill(Instance* self, const std::type_info& type, void* address, std::shared_ptr<void> held) {
  empty(self);
  self->contents = new Contents{&type, address, {}, std::move(held)};
  registry().instances[{type, address}] = &self->base;
}

void* upcast(void* address, const std::type_info& from, const std::type_info& to) {
  if (from == to) return address;
  for (auto [base, step] : registry().classes.at(from).bases) {
    if (void* found = upcast(step(address), *base, to)) return found;
  }
  return nullptr;
}

}  // namespace

bool is_bound(const std::type_info& type) { return registry().classes.count(type); }

std::string bound_name(const std::type_info& type) {
  if (is_bound(type))
    return registry().classes.at(type).python.attr("__name__").cast<std::string>();
  return demangled(type);
}

bool has_instance(const std::type_info& type, void* address) {
  return registry().instances.count({type, address});
}

std::shared_ptr<void> instance_of(py::handle value, const std::type_info& type) {
  const Instance* self = as_instance(value);
  if (!self || !self->contents) return nullptr;
  return {self->contents->held, upcast(self->contents->address, *self->contents->type, type)};
}

py::object make_instance(const std::type_info& type, void* address,
                         const std::function<std::shared_ptr<void>()>& hold) {
  if (has_instance(type, address)) return py::object(registry().instances.at({type, address}));
  TORCH_CHECK_TYPE(is_bound(type), "Unable to convert a C++ ", bound_name(type), " to Python");
  py::object made = allocate(registry().classes.at(type).python);
  fill(as_instance(made), type, address, hold());
  return made;
}

void construct(py::handle self, const std::type_info& type, std::shared_ptr<void> held) {
  Gil gil;
  TORCH_CHECK_TYPE(held && py::isinstance(self, registry().classes.at(type).python), "__init__ of ",
                   bound_name(type), " made nothing, or was given another type");
  fill(as_instance(self), type, held.get(), held);
}

void keep_alive(py::handle nurse, py::handle patient) {
  if (nurse.is_none()) return;
  if (Instance* self = as_instance(nurse); self && self->contents) {
    self->contents->kept.emplace_back(patient);
  } else {
    py::module_::import("weakref").attr("finalize")(nurse, py::detail::builtin("id"), patient);
  }
}

py::object make_class(py::handle scope, const char* name, const std::type_info& type,
                      const Upcasts& bases, bool has_dict) {
  py::list parents;
  for (const auto& base : bases) {
    TORCH_CHECK(is_bound(*base.first), name, " has the unbound base ", bound_name(*base.first));
    parents.append(registry().classes.at(*base.first).python);
  }
  if (bases.empty()) parents.append(instance_type());
  py::dict members;
  members["__module__"] = scope.attr(PyType_Check(scope.ptr()) ? "__module__" : "__name__");
  if (PyType_Check(scope.ptr())) {
    members["__qualname__"] = scope.attr("__qualname__").cast<std::string>() + "." + name;
  }
  if (!has_dict) members["__slots__"] = bases.empty() ? py::make_tuple("__weakref__") : py::tuple();
  py::object made = py::detail::builtin("type")(name, py::tuple(parents), members);
  registry().classes.insert_or_assign(type, Class{made, bases});
  scope.attr(name) = made;
  return made;
}

py::object as_method(py::handle function) {
  descrgetfunc bind = [](PyObject* self, PyObject* instance, PyObject*) {
    PyObject* unbound = reinterpret_cast<Method*>(self)->function;
    if (!instance) return Py_NewRef(unbound);
    const py::handle method = KEEL_ONCE(py::module_::import("types").attr("MethodType"));
    return PyObject_CallFunctionObjArgs(method.ptr(), unbound, instance, nullptr);
  };
  destructor destroy = [](PyObject* self) {
    Py_DecRef(reinterpret_cast<Method*>(self)->function);
    free_object(self);
  };
  py::object made = allocate(
      KEEL_ONCE(make_type("keel_port.Method", sizeof(Method),
                          {{Py_tp_descr_get, (void*)bind}, {Py_tp_dealloc, (void*)destroy}})));
  reinterpret_cast<Method*>(made.ptr())->function = Py_NewRef(function.ptr());
  return made;
}

}  // namespace keel::compat

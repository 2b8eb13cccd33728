// Python objects, and the lock that stands in for the GIL.
#include <pthread.h>

#include "support.h"

namespace keel::compat {
namespace {

std::mutex turn_lock;
thread_local bool has_turn = false;

void set_turn(bool wanted) {
  if (has_turn == wanted) return;
  has_turn = wanted;
  if (!wanted) return turn_lock.unlock();
  // The thread that had it is gone in the child of a fork.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    if (!has_turn) new (&turn_lock) std::mutex;
  });
  if (!turn_lock.try_lock()) {
    WithoutGil waiting;
    turn_lock.lock();
  }
}

}  // namespace

Turn::Turn(bool wanted) : had_(has_turn) { set_turn(wanted); }
Turn::~Turn() { set_turn(had_); }

Raised::Raised() : Error("") {
  Gil gil;
  PyObject *kind, *value, *trace;
  PyErr_Fetch(&kind, &value, &trace);
  PyErr_NormalizeException(&kind, &value, &trace);
  if (trace) PyException_SetTraceback(value, trace);
  Py_XDECREF(kind);
  Py_XDECREF(trace);
  value_ = py::reinterpret_steal<py::object>(value);
  text_ = py::str(value_);
}

bool Raised::matches(py::handle kind) const {
  Gil gil;
  return PyErr_GivenExceptionMatches(value_.ptr(), kind.ptr());
}

void Raised::restore() const {
  Gil gil;
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(value_.ptr())), value_.ptr());
}

}  // namespace keel::compat

namespace pybind11 {

using detail::checked;
using keel::compat::check;
using keel::compat::Gil;

const handle& handle::inc_ref() const {
  Gil gil;
  Py_IncRef(pointer_);
  return *this;
}

const handle& handle::dec_ref() const {
  // A static outlives the interpreter.
  if (Py_IsInitialized()) {
    Gil gil;
    Py_DecRef(pointer_);
  }
  return *this;
}

object detail::builtin(const char* name) {
  Gil gil;
  return KEEL_ONCE(module_::import("builtins")).attr(name);
}

object detail::of_torch(std::string_view path) {
  Gil gil;
  object found(KEEL_ONCE(module_::import("torch")));
  std::istringstream parts{std::string(path)};
  for (std::string part; std::getline(parts, part, '.');) found = found.attr(part.c_str());
  return found;
}

object detail::call(handle function, c10::ArrayRef<object> positional, handle keywords) {
  Gil gil;
  const object given = keel::compat::make_tuple(positional);
  return checked(PyObject_Call(function.ptr(), given.ptr(), keywords.ptr()));
}

object detail::call_back(handle function, c10::ArrayRef<object> positional, handle keywords) {
  std::optional<keel::compat::Turn> turn;
  if (!PyCFunction_Check(function.ptr()) && !PyType_Check(function.ptr())) turn.emplace(false);
  return call(function, positional, keywords);
}

bool detail::is_builtin(const char* type, handle value) {
  Gil gil;
  // The usual case, which needs no look-up.
  if (PyTuple_Check(value.ptr())) return type == std::string_view("tuple");
  return isinstance(value, builtin(type));
}

object detail::coerce(const char* type, handle value) {
  return is_builtin(type, value) ? object(value) : call(builtin(type), {object(value)});
}

PyObject* accessor::ptr() const {
  Gil gil;
  if (!value_) {
    value_ =
        checked((is_attribute_ ? PyObject_GetAttr : PyObject_GetItem)(owner_.ptr(), key_.ptr()));
  }
  return value_.ptr();
}

void accessor::set(handle value) {
  Gil gil;
  value_ = {};
  if (!is_attribute_ && PyTuple_Check(owner_.ptr())) {
    return check(PyTuple_SetItem(owner_.ptr(), key_.cast<ssize_t>(), value.inc_ref().ptr()));
  }
  check(
      (is_attribute_ ? PyObject_SetAttr : PyObject_SetItem)(owner_.ptr(), key_.ptr(), value.ptr()));
}

iterator::iterator(handle iterable) {
  Gil gil;
  source_ = checked(PyObject_GetIter(iterable.ptr()));
  ++*this;
}

iterator& iterator::operator++() {
  Gil gil;
  value_ = reinterpret_steal<object>(PyIter_Next(source_.ptr()));
  if (PyErr_Occurred()) throw error_already_set();
  return *this;
}

dict::Items dict::begin() const { return {iterator(attr("items")())}; }

std::pair<handle, handle> dict::Items::operator*() const {
  Gil gil;
  PyObject* item = iterator::operator*().ptr();
  return {PyTuple_GetItem(item, 0), PyTuple_GetItem(item, 1)};
}

size_t len(handle sized) {
  Gil gil;
  const ssize_t size = PyObject_Size(sized.ptr());
  if (size < 0) throw error_already_set();
  return size;
}

bool hasattr(handle owner, const char* name) {
  Gil gil;
  return PyObject_HasAttrString(owner.ptr(), name);
}

bool isinstance(handle value, handle type) {
  Gil gil;
  const int found = PyObject_IsInstance(value.ptr(), type.ptr());
  check(found);
  return found;
}

std::ostream& operator<<(std::ostream& out, handle value) { return out << std::string(str(value)); }

str::str(const char* text, size_t size)
    : object((Gil(), checked(PyUnicode_FromStringAndSize(text, size)))) {}

str::operator std::string() const { return cast<std::string>(); }

bytes::bytes(const char* data, size_t size)
    : object((Gil(), checked(PyBytes_FromStringAndSize(data, size)))) {}

bytes::operator std::string_view() const {
  Gil gil;
  return {PyBytes_AsString(ptr()), size_t(PyBytes_Size(ptr()))};
}

int_::operator int64_t() const { return cast<int64_t>(); }
float_::float_(double value) : object(keel::compat::to_python(value)) {}
float_::operator double() const { return cast<double>(); }
tuple::tuple(size_t size) : object(keel::compat::make_tuple(std::vector<object>(size, none()))) {}

module_ module_::import(const char* name) {
  Gil gil;
  return checked(PyImport_ImportModule(name));
}

module_ module_::def_submodule(const char* name, const char* text) {
  Gil gil;
  const std::string path = attr("__name__").cast<std::string>() + "." + name;
  module_ made(PyImport_AddModule(path.c_str()));
  made.doc() = text;
  attr(name) = made;
  return made;
}

}  // namespace pybind11

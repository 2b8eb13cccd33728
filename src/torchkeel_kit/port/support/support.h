// What the support library's files share. They are compiled as one unit, and linked into each
// library of a port.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>
#include <keel/compat/module.h>
#include <keel/compat/torch.h>

// An object that is made at first use, with the GIL held, and kept for good. A plain static's
// guard would deadlock with the GIL.
#define KEEL_ONCE(...)                                                 \
  [&]() -> ::pybind11::handle {                                        \
    static PyObject* kept = nullptr;                                   \
    if (!kept) kept = ::pybind11::object(__VA_ARGS__).release().ptr(); \
    return kept;                                                       \
  }()
#define KEEL_NAME(text) \
  KEEL_ONCE(::pybind11::detail::checked(PyUnicode_InternFromString(text))).ptr()
#define KEEL_TORCH(path) KEEL_ONCE(::pybind11::detail::of_torch(path))

namespace keel::compat {

using py::detail::checked;

inline void check(int status) {
  if (status < 0) throw py::error_already_set();
}

template <class... A>
py::object call_object(py::handle function, const A&... arguments) {
  return checked(PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr));
}

template <class... A>
py::object call_method(py::handle owner, PyObject* name, const A&... arguments) {
  return checked(PyObject_CallMethodObjArgs(owner.ptr(), name, arguments.ptr()..., nullptr));
}

inline py::object attribute(py::handle owner, PyObject* name) {
  return checked(PyObject_GetAttr(owner.ptr(), name));
}

inline std::string demangled(const std::type_info& type) {
  int status;
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, &status), std::free);
  return name ? name.get() : type.name();
}

// A shim of a later torch, or of a part that torch may lack. Null if this torch doesn't have it.
template <class Function>
Function* find_shim(const char* name, const char* library = "libtorch_cpu.so") {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(loaded ? dlsym(loaded, name) : nullptr);
}

}  // namespace keel::compat

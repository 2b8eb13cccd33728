// pybind11's references to Python objects, on the limited API of CPython 3.10.
//
// Each operation takes the GIL for itself, because a bound function runs without it: see `Turn`.
#pragma once

#include <Python.h>
#include <keel/compat/containers.h>

namespace keel::compat {

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Whether or not this thread holds it.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  Gil gil_;
  PyThreadState* thread_;
};

// Under pybind11 the GIL lets one thread at a time into an extension. Here some of torch's
// operators are reached through Python, so the extension's own worker threads need the GIL too. A
// bound function therefore gives it up, and holds this lock in its place.
class Turn {
 public:
  // False gives the lock up for a while, as a call of Python code would the GIL.
  explicit Turn(bool wanted);
  Turn(const Turn&) = delete;
  ~Turn();

 private:
  bool had_;
};

// Not in pybind11, for the reason that Error is not in c10.
class Raised;
KEEL_COMPAT_ERROR(AttributeError, AttributeError);
KEEL_COMPAT_ERROR(CastError, RuntimeError);
KEEL_COMPAT_ERROR(ImportError, ImportError);
KEEL_COMPAT_ERROR(KeyError, KeyError);
KEEL_COMPAT_ERROR(StopIteration, StopIteration);

// How values of a type cross to and from Python: python_values.h.
template <class T, class = void>
struct Python;

}  // namespace keel::compat

namespace pybind11 {

using ssize_t = Py_ssize_t;
using size_t = std::size_t;
class handle;
class object;
class accessor;
class iterator;
struct arg_v;

enum class return_value_policy {
  automatic,
  automatic_reference,
  take_ownership,
  copy,
  move,
  reference,
  reference_internal
};

struct gil_scoped_acquire : keel::compat::Gil {};
struct gil_scoped_release {
  keel::compat::Turn turn{false};
  keel::compat::WithoutGil gil;
};

using attribute_error = keel::compat::AttributeError;
using cast_error = keel::compat::CastError;
using error_already_set = keel::compat::Raised;
using import_error = keel::compat::ImportError;
using index_error = keel::compat::IndexError;
using key_error = keel::compat::KeyError;
using stop_iteration = keel::compat::StopIteration;
using type_error = keel::compat::TypeError;
using value_error = keel::compat::ValueError;

namespace detail {

// What a reference and an attribute or item of one have in common.
template <class Self>
class Operations {
 public:
  accessor attr(const char* name) const;
  accessor doc() const;
  template <class Key>
  accessor operator[](Key&& key) const;
  template <class... A>
  object operator()(A&&... arguments) const;
  template <class T>
  T cast() const;
  template <class T>
  bool contains(T&& item) const;
  iterator begin() const;
  iterator end() const;
  bool is_none() const { return self() == Py_None; }
  bool is(handle other) const;
  bool equal(handle other) const;

 private:
  PyObject* self() const { return static_cast<const Self*>(this)->ptr(); }
};

}  // namespace detail

class handle : public detail::Operations<handle> {
 public:
  handle(PyObject* pointer = nullptr) : pointer_(pointer) {}
  PyObject* ptr() const { return pointer_; }
  explicit operator bool() const { return pointer_; }
  const handle& inc_ref() const;
  const handle& dec_ref() const;
  static bool check_(handle) { return true; }
  // Whether an argument that fails the check is converted.
  static constexpr bool kConverts = false;

 protected:
  PyObject* pointer_;
};

class object : public handle {
 public:
  struct stolen_t {};
  object() = default;
  object(handle owned, stolen_t) : handle(owned) {}
  explicit object(handle borrowed) : handle(borrowed) { inc_ref(); }
  object(const object& other) : object(handle(other)) {}
  object(object&& other) noexcept : handle(other.release()) {}
  ~object() {
    if (pointer_) dec_ref();
  }
  object& operator=(object other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  handle release() { return std::exchange(pointer_, nullptr); }
};

}  // namespace pybind11

// The exception that Python has raised.
class keel::compat::Raised : public Error {
 public:
  Raised();
  const char* what() const noexcept override { return text_.c_str(); }
  bool matches(pybind11::handle kind) const;
  void restore() const;

 private:
  pybind11::object value_;
  std::string text_;
};

namespace pybind11 {
namespace detail {

// The result of a function of CPython, which is null if that has raised.
inline object checked(PyObject* result) {
  if (!result) throw error_already_set();
  return {result, object::stolen_t{}};
}

object builtin(const char* name);
// Such as `cuda.default_generators`.
object of_torch(std::string_view path);
object call(handle function, c10::ArrayRef<object> positional, handle keywords = {});
// The same, for a callback: Python code lets other threads into the extension.
object call_back(handle function, c10::ArrayRef<object> positional, handle keywords);
// A new instance of the builtin type, or `value` itself if it is one.
object coerce(const char* type, handle value);
bool is_builtin(const char* type, handle value);

}  // namespace detail

class accessor : public detail::Operations<accessor> {
 public:
  accessor(handle owner, object key, bool is_attribute)
      : owner_(owner), key_(std::move(key)), is_attribute_(is_attribute) {}
  accessor(const accessor&) = default;
  PyObject* ptr() const;
  operator object() const { return object(ptr()); }
  void operator=(const accessor& value) { set(value.ptr()); }
  template <class T>
  void operator=(T&& value);

 private:
  void set(handle value);
  object owner_, key_;
  mutable object value_;
  bool is_attribute_;
};

class iterator {
 public:
  iterator() = default;
  explicit iterator(handle iterable);
  handle operator*() const { return value_; }
  iterator& operator++();
  bool operator!=(const iterator& other) const { return value_.ptr() != other.value_.ptr(); }

 private:
  object source_, value_;
};

size_t len(handle sized);
bool hasattr(handle owner, const char* name);
bool isinstance(handle value, handle type);
std::ostream& operator<<(std::ostream& out, handle value);

template <class T>
T reinterpret_borrow(handle borrowed) {
  return T(object(borrowed));
}

template <class T>
T reinterpret_steal(handle owned) {
  return T(object(owned, object::stolen_t{}));
}

#define KEEL_COMPAT_BUILTIN(Name, type)                                        \
  Name() : object(detail::call(detail::builtin(type), {})) {}                  \
  Name(handle value) : object(detail::coerce(type, value)) {}                  \
  Name(const accessor& value) : Name(handle(value.ptr())) {}                   \
  static bool check_(handle value) { return detail::is_builtin(type, value); } \
  size_t size() const { return len(*this); }                                   \
  bool empty() const { return size() == 0; }

struct none : object {
  none(handle = {}) : object(Py_None) {}
  static bool check_(handle value) { return value.is_none(); }
};

struct str : object {
  KEEL_COMPAT_BUILTIN(str, "str")
  str(const char* text, size_t size);
  str(const char* text) : str(text, std::strlen(text)) {}
  str(const std::string& text) : str(text.data(), text.size()) {}
  operator std::string() const;
};

struct bytes : object {
  KEEL_COMPAT_BUILTIN(bytes, "bytes")
  bytes(const char* data, size_t size);
  bytes(const char* data) : bytes(data, std::strlen(data)) {}
  bytes(const std::string& data) : bytes(data.data(), data.size()) {}
  operator std::string_view() const;
  operator std::string() const { return std::string(operator std::string_view()); }
};

struct int_ : object {
  KEEL_COMPAT_BUILTIN(int_, "int")
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  int_(T value) : object(keel::compat::Python<T>::cast(value)) {}
  operator int64_t() const;
};

struct float_ : object {
  KEEL_COMPAT_BUILTIN(float_, "float")
  float_(double value);
  operator double() const;
};

struct bool_ : object {
  KEEL_COMPAT_BUILTIN(bool_, "bool")
  bool_(bool value) : object(value ? Py_True : Py_False) {}
  operator bool() const { return ptr() == Py_True; }
};

struct tuple : object {
  KEEL_COMPAT_BUILTIN(tuple, "tuple")
  // Of None, until its items are assigned.
  explicit tuple(size_t size);
};

struct list : object {
  KEEL_COMPAT_BUILTIN(list, "list")
  explicit list(size_t size) : list(tuple(size)) {}
  template <class T>
  void append(T&& item) {
    attr("append")(std::forward<T>(item));
  }
};

struct set : object {
  KEEL_COMPAT_BUILTIN(set, "set")
  template <class T>
  void add(T&& item) {
    attr("add")(std::forward<T>(item));
  }
};

struct dict : object {
  KEEL_COMPAT_BUILTIN(dict, "dict")
  template <class... A>
  explicit dict(const arg_v& first, const A&... rest);
  struct Items : iterator {
    std::pair<handle, handle> operator*() const;
  };
  Items begin() const;
  Items end() const { return {}; }
};

#undef KEEL_COMPAT_BUILTIN

struct args : tuple {
  using tuple::tuple;
};

struct kwargs : dict {
  using dict::dict;
};

// One that has a protocol, whatever its type.
#define KEEL_COMPAT_PROTOCOL(Name, method)                              \
  struct Name : object {                                                \
    Name(handle value = {}) : object(value) {}                          \
    Name(const accessor& value) : object(value.ptr()) {}                \
    static bool check_(handle value) { return hasattr(value, method); } \
    size_t size() const { return len(*this); }                          \
  }
KEEL_COMPAT_PROTOCOL(function, "__call__");
KEEL_COMPAT_PROTOCOL(iterable, "__iter__");
KEEL_COMPAT_PROTOCOL(sequence, "__getitem__");
#undef KEEL_COMPAT_PROTOCOL

inline str repr(handle value) { return detail::call(detail::builtin("repr"), {object(value)}); }

}  // namespace pybind11

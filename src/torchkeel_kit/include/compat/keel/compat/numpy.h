// pybind11's NumPy arrays, through their __array_interface__.
#pragma once

#include <keel/compat/module.h>

namespace pybind11 {

struct buffer_info {
  void* ptr = nullptr;
  ssize_t itemsize = 0, size = 1, ndim = 0;
  std::vector<ssize_t> shape, strides;
  bool readonly = false;
};

class array : public object {
 public:
  enum { c_style = 1, f_style = 2, forcecast = 16 };

  struct Shape : std::vector<ssize_t> {
    template <class T>
    Shape(std::initializer_list<T> sizes) : vector(sizes.begin(), sizes.end()) {}
    Shape(std::initializer_list<ssize_t> sizes) : vector(sizes) {}
    template <class Sizes, class = typename Sizes::value_type>
    Shape(const Sizes& sizes) : vector(sizes.begin(), sizes.end()) {}
  };

  array(handle value) : object(numpy("asarray")(value)) {
    const tuple data = attr("__array_interface__")["data"];
    info_.ptr = reinterpret_cast<void*>(data[0].cast<uintptr_t>());
    info_.readonly = data[1].cast<bool>();
    info_.shape = attr("shape").cast<std::vector<ssize_t>>();
    info_.strides = attr("strides").cast<std::vector<ssize_t>>();
    info_.itemsize = attr("itemsize").cast<ssize_t>();
    info_.ndim = info_.shape.size();
    info_.size = c10::multiply_integers(info_.shape);
  }
  static bool check_(handle value) { return isinstance(value, numpy("ndarray")); }

  buffer_info request(bool writable = false) const { return checked_for(writable); }
  ssize_t ndim() const { return info_.ndim; }
  ssize_t size() const { return info_.size; }
  ssize_t itemsize() const { return info_.itemsize; }
  ssize_t nbytes() const { return size() * itemsize(); }
  const ssize_t* shape() const { return info_.shape.data(); }
  const ssize_t* strides() const { return info_.strides.data(); }
  ssize_t shape(ssize_t d) const { return info_.shape.at(d); }
  ssize_t strides(ssize_t d) const { return info_.strides.at(d); }
  const void* data() const { return info_.ptr; }
  void* mutable_data() { return checked_for(true).ptr; }

 protected:
  static object numpy(const char* name) { return module_::import("numpy").attr(name); }
  const buffer_info& checked_for(bool writing) const {
    if (writing && info_.readonly) throw std::domain_error("array is not writeable");
    return info_;
  }

 private:
  buffer_info info_;
};

namespace detail {

template <class T>
struct Elements {
  template <class... Index>
  T& operator()(Index... index) const {
    [[maybe_unused]] const ssize_t* stride = info.strides.data();
    ssize_t offset = 0;
    ((offset += index * *stride++), ...);
    return *reinterpret_cast<T*>(static_cast<char*>(info.ptr) + offset);
  }
  T& operator[](ssize_t index) const { return (*this)(index); }
  ssize_t shape(ssize_t d) const { return info.shape[d]; }
  ssize_t ndim() const { return info.ndim; }
  ssize_t size() const { return info.size; }
  const buffer_info& info;
};

}  // namespace detail

template <class T, int kFlags = array::forcecast>
class array_t : public array {
 public:
  static constexpr bool kConverts = true;
  array_t() : array_t(ssize_t{0}) {}
  array_t(handle value) : array(converted(value)) {}
  explicit array_t(ssize_t count, const T* from = nullptr) : array_t(Shape{count}, from) {}
  explicit array_t(const Shape& sizes, const T* from = nullptr)
      : array(numpy("empty")(std::vector<ssize_t>(sizes), dtype(), kFlags & f_style ? "F" : "C")) {
    if (from) std::copy_n(from, size(), mutable_data());
  }
  static bool check_(handle value) {
    return array::check_(value) && dtype().equal(value.attr("dtype"));
  }

  template <class... Index>
  const T* data(Index... index) const {
    return &unchecked()(index...);
  }
  template <class... Index>
  T* mutable_data(Index... index) {
    return &mutable_unchecked()(index...);
  }
  template <ssize_t kDims = -1>
  detail::Elements<const T> unchecked() const {
    return {having(kDims, false)};
  }
  template <ssize_t kDims = -1>
  detail::Elements<T> mutable_unchecked() {
    return {having(kDims, true)};
  }

 private:
  static object dtype() {
    static_assert(std::is_arithmetic_v<T>, "keel port: py::array_t holds only plain numbers");
    const char* kind = std::is_same_v<T, bool>       ? "b"
                       : std::is_floating_point_v<T> ? "f"
                       : std::is_signed_v<T>         ? "i"
                                                     : "u";
    return numpy("dtype")(c10::str(kind, sizeof(T)));
  }
  static object converted(handle value) {
    const char* order = kFlags & c_style ? "C" : kFlags & f_style ? "F" : "K";
    const bool forced = kFlags & forcecast || !array::check_(value);
    return numpy("asarray")(value).attr("astype")(dtype(), order, forced ? "unsafe" : "safe",
                                                  arg("copy") = false);
  }
  const buffer_info& having(ssize_t dims, bool writing) const {
    if (dims >= 0 && dims != ndim()) {
      throw std::domain_error(
          c10::str("array has incorrect number of dimensions: ", ndim(), "; expected ", dims));
    }
    return checked_for(writing);
  }
};

}  // namespace pybind11

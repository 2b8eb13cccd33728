// at:: functions: the generated ones, and those that torch has no operator for.
#pragma once

#include <keel/compat/operator.h>

#include <keel/generated/functions.inc>

namespace at {

#define KEEL_COMPAT_OPERATOR(sign, method, reflected)                                   \
  inline Tensor operator sign(const Tensor& x, const Tensor& y) { return x.method(y); } \
  inline Tensor operator sign(const Tensor& x, const Scalar& y) { return x.method(y); } \
  inline Tensor operator sign(const Scalar& x, const Tensor& y) { return reflected; }
#define KEEL_COMPAT_ARITHMETIC(sign, method, reflected)                                          \
  KEEL_COMPAT_OPERATOR(sign, method, reflected)                                                  \
  inline Tensor& operator sign## = (const Tensor& x, const Tensor& y) { return x.method##_(y); } \
  inline Tensor& operator sign## = (const Tensor& x, const Scalar& y) { return x.method##_(y); }
KEEL_COMPAT_ARITHMETIC(+, add, y.add(x))
KEEL_COMPAT_ARITHMETIC(-, sub, empty_like(y).fill_(x).sub_(y))
KEEL_COMPAT_ARITHMETIC(*, mul, y.mul(x))
KEEL_COMPAT_ARITHMETIC(/, div, empty_like(y).fill_(x).div_(y))
KEEL_COMPAT_ARITHMETIC(%, remainder, empty_like(y).fill_(x).remainder_(y))
KEEL_COMPAT_ARITHMETIC(&, bitwise_and, y.bitwise_and(x))
KEEL_COMPAT_ARITHMETIC(|, bitwise_or, y.bitwise_or(x))
KEEL_COMPAT_ARITHMETIC(^, bitwise_xor, y.bitwise_xor(x))
KEEL_COMPAT_OPERATOR(<, lt, y.gt(x))
KEEL_COMPAT_OPERATOR(<=, le, y.ge(x))
KEEL_COMPAT_OPERATOR(>, gt, y.lt(x))
KEEL_COMPAT_OPERATOR(>=, ge, y.le(x))
KEEL_COMPAT_OPERATOR(==, eq, y.eq(x))
KEEL_COMPAT_OPERATOR(!=, ne, y.ne(x))
#undef KEEL_COMPAT_ARITHMETIC
#undef KEEL_COMPAT_OPERATOR
inline Tensor operator-(const Tensor& x) { return x.neg(); }
inline Tensor operator~(const Tensor& x) { return x.bitwise_not(); }

inline int64_t numel(const Tensor& x) { return x.numel(); }
inline int64_t size(const Tensor& x, int64_t d) { return x.size(d); }
inline int64_t stride(const Tensor& x, int64_t d) { return x.stride(d); }
inline bool is_floating_point(const Tensor& x) { return x.is_floating_point(); }
inline bool is_complex(const Tensor& x) { return x.is_complex(); }
inline Tensor& fill_(const Tensor& x, const Scalar& value) { return x.fill_(value); }
inline void print(const Tensor& x) { std::cout << x; }
inline optional<Device> device_of(const Tensor& x) {
  return x.defined() ? optional(x.device()) : nullopt;
}
inline optional<Device> device_of(const optional<Tensor>& x) { return x ? device_of(*x) : nullopt; }
inline MaybeOwned<Tensor> borrow_from_optional_tensor(const optional<Tensor>& x) {
  return MaybeOwned<Tensor>::owned(x.value_or(Tensor()));
}
inline int64_t maybe_wrap_dim(int64_t dim, const Tensor& x) {
  return c10::maybe_wrap_dim(dim, x.dim());
}
using c10::maybe_wrap_dim;

// `deleter` is called once the last tensor on that memory has gone.
Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides,
                 const std::function<void(void*)>& deleter, const TensorOptions& options = {});
Tensor from_blob(void* data, IntArrayRef sizes, const std::function<void(void*)>& deleter,
                 const TensorOptions& options = {});
inline Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides,
                        const TensorOptions& options = {}) {
  return from_blob(data, sizes, strides, nullptr, options);
}
inline Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options = {}) {
  return from_blob(data, sizes, std::function<void(void*)>(), options);
}

}  // namespace at

namespace keel::compat {

// What torch::tensor takes: a number, a vector, or lists in braces.
class Literal {
 public:
  Literal() : values_(at::empty({0})) {}
  Literal(std::initializer_list<Literal> rows);
  template <class T, class = decltype(c10::CppTypeToScalarType<T>::value)>
  Literal(T value) : values_(Literal(c10::ArrayRef<T>(value)).values_.squeeze(0)) {}
  template <class T>
  Literal(const std::vector<T>& values) : Literal(c10::ArrayRef<T>(values)) {}
  template <class T>
  Literal(c10::ArrayRef<T> values)
      : values_(
            at::from_blob(const_cast<T*>(values.data()), int64_t(values.size()), c10::dtype<T>())
                .clone()) {}

  // at::tensor keeps the elements' own type. torch::tensor takes those of Python's literals.
  at::Tensor make(const c10::TensorOptions& options, bool as_in_python) const;

 private:
  at::Tensor values_;
};

}  // namespace keel::compat

namespace at {
inline Tensor tensor(const keel::compat::Literal& values, const TensorOptions& options = {}) {
  return values.make(options, false).flatten();
}
}  // namespace at

namespace torch {
inline Tensor tensor(const keel::compat::Literal& values, const TensorOptions& options = {}) {
  return values.make(options, true);
}
}  // namespace torch

namespace at::indexing {

constexpr std::nullopt_t None = std::nullopt;
constexpr struct EllipsisIndexType {
} Ellipsis;

struct Slice {
  Slice(optional<int64_t> start = {}, optional<int64_t> stop = {}, optional<int64_t> step = {})
      : bounds{start, stop, step} {}
  std::array<optional<int64_t>, 3> bounds;
};

struct TensorIndex {
  TensorIndex(std::nullopt_t) : value(pybind11::none()) {}
  TensorIndex(EllipsisIndexType) : value(Py_Ellipsis) {}
  TensorIndex(const char* dots) : value(Py_Ellipsis) {
    TORCH_CHECK_VALUE(dots == string_view("..."),
                      "Expected \"...\" to represent an ellipsis index");
  }
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  TensorIndex(T number) : value(keel::compat::to_python(number)) {}
  TensorIndex(SymInt number) : TensorIndex(int64_t{number}) {}
  TensorIndex(const Slice& slice);
  TensorIndex(const Tensor& tensor) : value(keel::compat::to_python(tensor)) {}
  pybind11::object value;
};

}  // namespace at::indexing

// Data types, at compile time and at run time.
#pragma once

#include <keel/compat/containers.h>
#include <torch/headeronly/core/AccumulateType.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/MathConstants.h>
#include <torch/headeronly/util/NumericUtils.h>
#include <torch/headeronly/util/TypeCast.h>
#include <torch/headeronly/util/bit_cast.h>

namespace keel::compat {
template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;
}

namespace c10 {

#define KEEL_COMPAT_CONSTANT(_, name) constexpr ScalarType k##name = ScalarType::name;
AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KEEL_COMPAT_CONSTANT)
#undef KEEL_COMPAT_CONSTANT

inline size_t elementSize(ScalarType type) {
  return aoti_torch_dtype_element_size(static_cast<int32_t>(type));
}

constexpr bool isFloat8Type(ScalarType t) {
  return t == kFloat8_e5m2 || t == kFloat8_e4m3fn || t == kFloat8_e5m2fnuz ||
         t == kFloat8_e4m3fnuz || t == kFloat8_e8m0fnu || t == kFloat8_e5m3fnu;
}

constexpr bool isReducedFloatingType(ScalarType t) {
  return t == kHalf || t == kBFloat16 || isFloat8Type(t) || t == kFloat4_e2m1fn_x2;
}

constexpr bool isFloatingType(ScalarType t) {
  return t == kFloat || t == kDouble || isReducedFloatingType(t);
}

constexpr bool isComplexType(ScalarType t) {
  return t == kComplexHalf || t == kComplexFloat || t == kComplexDouble;
}

constexpr bool isIntegralType(ScalarType t, bool include_bool = false) {
  return t == kByte || t == kChar || t == kShort || t == kInt || t == kLong || t == kUInt16 ||
         t == kUInt32 || t == kUInt64 || (include_bool && t == kBool);
}

constexpr ScalarType toRealValueType(ScalarType t) {
  return t == kComplexHalf     ? kHalf
         : t == kComplexFloat  ? kFloat
         : t == kComplexDouble ? kDouble
                               : t;
}

ScalarType promoteTypes(ScalarType a, ScalarType b);
ScalarType get_default_dtype_as_scalartype();

// Symbolic sizes don't cross the stable ABI: torch specialises them first.
class SymInt {
 public:
  SymInt(int64_t value = 0) : value_(value) {}
  operator int64_t() const { return value_; }
  int64_t expect_int() const { return value_; }
  int64_t guard_int(const char*, int64_t) const { return value_; }

 private:
  int64_t value_;
};

class Scalar {
 public:
  Scalar() = default;
  Scalar(SymInt value) : value_(int64_t{value}) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T> || is_complex<T>::value ||
                                          keel::compat::kIsHalf<T> ||
                                          (std::is_enum_v<T> && std::is_convertible_v<T, int>),
                                      int> = 0>
  Scalar(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      value_ = value;
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      value_ = static_cast<int64_t>(value);
    } else if constexpr (is_complex<T>::value) {
      value_ = complex<double>(value.real(), value.imag());
    } else {
      value_ = static_cast<double>(value);
    }
  }

  // Throws if the value doesn't fit.
  template <class T>
  T to() const {
#define KEEL_COMPAT_SPELLING(Type, _) std::is_same_v<T, Type> ? #Type:
    constexpr const char* name =
        AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(KEEL_COMPAT_SPELLING) "";
#undef KEEL_COMPAT_SPELLING
    return std::visit([&](auto value) { return checked_convert<T>(value, name); }, value_);
  }
  bool toBool() const { return to<bool>(); }
  uint8_t toByte() const { return to<uint8_t>(); }
  int8_t toChar() const { return to<int8_t>(); }
  int16_t toShort() const { return to<int16_t>(); }
  int toInt() const { return to<int>(); }
  int64_t toLong() const { return to<int64_t>(); }
  Half toHalf() const { return to<Half>(); }
  BFloat16 toBFloat16() const { return to<BFloat16>(); }
  float toFloat() const { return to<float>(); }
  double toDouble() const { return to<double>(); }
  complex<double> toComplexDouble() const { return to<complex<double>>(); }

  ScalarType type() const {
    return std::array{kLong, kDouble, kBool, kComplexDouble}[value_.index()];
  }
  bool isIntegral(bool include_bool = false) const { return isIntegralType(type(), include_bool); }
  bool isFloatingPoint() const { return type() == kDouble; }
  bool isBoolean() const { return type() == kBool; }
  bool isComplex() const { return type() == kComplexDouble; }
  bool equal(const Scalar& other) const { return toComplexDouble() == other.toComplexDouble(); }
  Scalar operator-() const {
    return std::visit([](auto value) { return Scalar(-value); }, value_);
  }

  const auto& variant() const { return value_; }
  friend std::ostream& operator<<(std::ostream& out, const Scalar& scalar) {
    std::visit([&](auto value) { out << value; }, scalar.value_);
    return out;
  }

 private:
  std::variant<int64_t, double, bool, complex<double>> value_;
};

}  // namespace c10

namespace caffe2 {

class TypeMeta {
 public:
  explicit TypeMeta(ScalarType type = ScalarType::Undefined) : type_(type) {}
  TypeMeta& operator=(ScalarType type) { return type_ = type, *this; }
  static TypeMeta fromScalarType(ScalarType type) { return TypeMeta(type); }
  template <class T>
  static TypeMeta Make() {
    return TypeMeta(CppTypeToScalarType<T>::value);
  }
  template <class T>
  bool Match() const {
    return *this == Make<T>();
  }
  ScalarType toScalarType() const { return type_; }
  bool isScalarType(ScalarType type) const { return type == type_; }
  size_t itemsize() const { return elementSize(type_); }
  // That of the C++ type.
  std::string_view name() const;

  friend bool operator==(TypeMeta a, TypeMeta b) { return a.type_ == b.type_; }
  friend bool operator==(TypeMeta a, ScalarType b) { return a.type_ == b; }
  friend bool operator==(ScalarType a, TypeMeta b) { return b == a; }
  friend bool operator!=(TypeMeta a, TypeMeta b) { return !(a == b); }
  friend bool operator!=(TypeMeta a, ScalarType b) { return !(a == b); }
  friend bool operator!=(ScalarType a, TypeMeta b) { return !(a == b); }
  friend std::ostream& operator<<(std::ostream& out, TypeMeta type) { return out << type.name(); }

 private:
  ScalarType type_;
};

}  // namespace caffe2

namespace c10 {
inline ScalarType typeMetaToScalarType(caffe2::TypeMeta type) { return type.toScalarType(); }
inline caffe2::TypeMeta scalarTypeToTypeMeta(ScalarType type) { return caffe2::TypeMeta(type); }
inline caffe2::TypeMeta get_default_dtype() {
  return caffe2::TypeMeta(get_default_dtype_as_scalartype());
}
}  // namespace c10

namespace at {

using torch::headeronly::_isinf;
using torch::headeronly::_isnan;
using torch::headeronly::acc_type;
using torch::headeronly::acc_type_device;
using torch::headeronly::AccumulateType;

template <class T>
struct OpMathType {
  using type =
      std::conditional_t<isReducedFloatingType(CppTypeToScalarType<std::remove_cv_t<T>>::value),
                         float,
                         std::conditional_t<std::is_same_v<T, complex<Half>>, complex<float>, T>>;
};
template <class T>
using opmath_type = typename OpMathType<T>::type;

constexpr ScalarType toOpMathType(ScalarType t) {
  return isReducedFloatingType(t) ? kFloat : t == kComplexHalf ? kComplexFloat : t;
}

constexpr ScalarType toAccumulateType(ScalarType t, bool is_cuda) {
  if (isIntegralType(t)) return kLong;
  if (!is_cuda && t == kFloat) return kDouble;
  return !is_cuda && t == kComplexFloat ? kComplexDouble : toOpMathType(t);
}

namespace Reduction {
enum Reduction { None, Mean, Sum, END };
}

}  // namespace at

namespace torch {
using Dtype = ScalarType;
constexpr auto kInt8 = kChar, kUInt8 = kByte, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr auto kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr auto kI8 = kChar, kU8 = kByte, kI16 = kShort, kI32 = kInt, kI64 = kLong;
constexpr auto kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
}  // namespace torch

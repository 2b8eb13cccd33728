// c10::IValue, as far as autograd's `saved_data` needs it.
#pragma once

#include <keel/compat/torch_values.h>

namespace c10 {

class IValue {
 public:
  IValue() = default;
  IValue(std::nullopt_t) {}
  IValue(at::Tensor value) : value_(std::move(value)) {}
  IValue(Device value) : value_(value) {}
  IValue(std::string value) : value_(std::move(value)) {}
  IValue(const char* value) : IValue(std::string(value)) {}
  IValue(std::string_view value) : IValue(std::string(value)) {}
  IValue(caffe2::TypeMeta value) : IValue(value.toScalarType()) {}
  template <class T,
            std::enable_if_t<std::is_constructible_v<Scalar, T> || std::is_enum_v<T>, int> = 0>
  IValue(T value) {
    if constexpr (std::is_enum_v<T>) {
      value_ = Scalar(static_cast<int64_t>(value));
    } else {
      value_ = Scalar(value);
    }
  }
  template <class T>
  IValue(const optional<T>& value) : IValue(value ? IValue(*value) : IValue()) {}
  template <class T>
  IValue(ArrayRef<T> values) : value_(Items(values.begin(), values.end())) {}
  template <class T>
  IValue(const std::vector<T>& values) : value_(Items(values.begin(), values.end())) {}
  template <class T>
  IValue(const List<T>& values) : IValue(values.vec()) {}

  template <class T>
  T to() const {
    if constexpr (keel::compat::Is<T, std::optional>::value) {
      return isNone() ? T() : T(to<typename T::value_type>());
    } else if constexpr (keel::compat::Is<T, std::vector>::value ||
                         keel::compat::Is<T, List>::value) {
      T values;
      for (const IValue& item : as<Items>()) values.push_back(item.to<typename T::value_type>());
      return values;
    } else if constexpr (std::is_enum_v<T> || std::is_same_v<T, SymInt>) {
      return T(toInt());
    } else if constexpr (std::is_arithmetic_v<T>) {
      return as<Scalar>().to<T>();
    } else {
      return as<T>();
    }
  }
  template <class T>
  optional<T> toOptional() const {
    return to<optional<T>>();
  }

  bool isNone() const { return value_.index() == 0; }
  bool isTensor() const { return std::holds_alternative<at::Tensor>(value_); }
  bool isString() const { return std::holds_alternative<std::string>(value_); }
  bool isList() const { return std::holds_alternative<Items>(value_); }
  bool isScalar() const { return std::holds_alternative<Scalar>(value_); }
  bool isBool() const { return isScalar() && toScalar().isBoolean(); }
  bool isInt() const { return isScalar() && toScalar().isIntegral(); }
  bool isDouble() const { return isScalar() && toScalar().isFloatingPoint(); }

  const at::Tensor& toTensor() const { return as<at::Tensor>(); }
  const std::string& toStringRef() const { return as<std::string>(); }
  std::string_view toStringView() const { return toStringRef(); }
  Device toDevice() const { return as<Device>(); }
  Scalar toScalar() const { return as<Scalar>(); }
  bool toBool() const { return toScalar().toBool(); }
  int64_t toInt() const { return toScalar().toLong(); }
  double toDouble() const { return toScalar().toDouble(); }
  SymInt toSymInt() const { return toInt(); }
  ScalarType toScalarType() const { return to<ScalarType>(); }
  List<IValue> toList() const { return ArrayRef<IValue>(as<Items>()); }
  List<bool> toBoolList() const { return to<List<bool>>(); }
  List<int64_t> toIntList() const { return to<List<int64_t>>(); }
  List<double> toDoubleList() const { return to<List<double>>(); }
  List<at::Tensor> toTensorList() const { return to<List<at::Tensor>>(); }
  std::vector<int64_t> toIntVector() const { return to<std::vector<int64_t>>(); }
  std::vector<int64_t> toSymIntVector() const { return toIntVector(); }
  std::vector<double> toDoubleVector() const { return to<std::vector<double>>(); }
  std::vector<at::Tensor> toTensorVector() const { return to<std::vector<at::Tensor>>(); }

 private:
  using Items = std::vector<IValue>;

  template <class T>
  const T& as() const {
    TORCH_CHECK(std::holds_alternative<T>(value_),
                "an IValue was read as another type than its own");
    return std::get<T>(value_);
  }

  std::variant<std::monostate, Scalar, at::Tensor, std::string, Device, Items> value_;
};

}  // namespace c10

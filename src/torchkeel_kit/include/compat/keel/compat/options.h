// Devices, and the options of a new tensor.
#pragma once

#include <keel/compat/numbers.h>
#include <torch/headeronly/core/DeviceType.h>
#include <torch/headeronly/core/Layout.h>
#include <torch/headeronly/core/MemoryFormat.h>

namespace c10 {

using DeviceIndex = int8_t;

std::string DeviceTypeName(DeviceType type, bool lower_case = false);
std::ostream& operator<<(std::ostream& out, Layout layout);
std::ostream& operator<<(std::ostream& out, MemoryFormat format);
inline std::ostream& operator<<(std::ostream& out, DeviceType type) {
  return out << DeviceTypeName(type, true);
}

class Device {
 public:
  using Type = DeviceType;
  Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
  Device(const std::string& name);

  DeviceType type() const { return type_; }
  DeviceIndex index() const { return index_; }
  bool has_index() const { return index_ != -1; }
  void set_index(DeviceIndex index) { index_ = index; }
  bool is_cpu() const { return type_ == kCPU; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_hip() const { return type_ == kHIP; }
  bool is_meta() const { return type_ == kMeta; }
  bool is_mps() const { return type_ == kMPS; }
  bool is_xpu() const { return type_ == kXPU; }
  std::string str() const { return has_index() ? c10::str(type_, ":", +index_) : c10::str(type_); }

  bool operator==(const Device& other) const {
    return type_ == other.type_ && index_ == other.index_;
  }
  bool operator!=(const Device& other) const { return !(*this == other); }
  friend std::ostream& operator<<(std::ostream& out, const Device& d) { return out << d.str(); }

 private:
  DeviceType type_;
  DeviceIndex index_;
};

class TensorOptions {
 public:
  TensorOptions() = default;
  TensorOptions(ScalarType dtype) : dtype_(dtype) {}
  TensorOptions(caffe2::TypeMeta dtype) : dtype_(dtype.toScalarType()) {}
  TensorOptions(Layout layout) : layout_(layout) {}
  TensorOptions(MemoryFormat format) : format_(format) {}
  template <class First, class... Rest,
            std::enable_if_t<std::is_constructible_v<Device, First, Rest...>, int> = 0>
  TensorOptions(const First& first, const Rest&... rest) : device_(Device(first, rest...)) {}

  TensorOptions dtype(optional<ScalarType> type) const {
    return with(&TensorOptions::dtype_, type);
  }
  TensorOptions dtype(caffe2::TypeMeta type) const { return dtype(type.toScalarType()); }
  template <class T>
  TensorOptions dtype() const {
    return dtype(CppTypeToScalarType<T>::value);
  }
  TensorOptions device(optional<Device> device) const {
    return with(&TensorOptions::device_, device);
  }
  TensorOptions device(DeviceType type, DeviceIndex index) const { return device({{type, index}}); }
  TensorOptions device_index(DeviceIndex index) const { return device(kCUDA, index); }
  TensorOptions layout(optional<Layout> kind) const { return with(&TensorOptions::layout_, kind); }
  TensorOptions pinned_memory(optional<bool> on) const { return with(&TensorOptions::pinned_, on); }
  TensorOptions requires_grad(optional<bool> on) const { return with(&TensorOptions::grad_, on); }
  TensorOptions memory_format(optional<MemoryFormat> format) const {
    return with(&TensorOptions::format_, format);
  }

  caffe2::TypeMeta dtype() const {
    return dtype_ ? caffe2::TypeMeta(*dtype_) : get_default_dtype();
  }
  Device device() const { return device_.value_or(kCPU); }
  DeviceIndex device_index() const { return device().index(); }
  Layout layout() const { return layout_.value_or(kStrided); }
  bool pinned_memory() const { return pinned_.value_or(false); }
  bool requires_grad() const { return grad_.value_or(false); }
  bool has_dtype() const { return dtype_.has_value(); }
  bool has_device() const { return device_.has_value(); }
  bool type_equal(const TensorOptions& other) const {
    return dtype() == other.dtype() && layout() == other.layout() &&
           device().type() == other.device().type();
  }

  optional<ScalarType> scalar_type_opt() const { return dtype_; }
  optional<Device> device_opt() const { return device_; }
  optional<Layout> layout_opt() const { return layout_; }
  optional<bool> pinned_memory_opt() const { return pinned_; }
  optional<MemoryFormat> memory_format_opt() const { return format_; }

  friend std::ostream& operator<<(std::ostream& out, const TensorOptions& options) {
    return out << "TensorOptions(dtype=" << options.dtype() << ", device=" << options.device()
               << ", layout=" << options.layout() << ")";
  }

 private:
  template <class T>
  TensorOptions with(T TensorOptions::* field, const T& value) const {
    TensorOptions changed = *this;
    changed.*field = value;
    return changed;
  }

  optional<ScalarType> dtype_;
  optional<Device> device_;
  optional<Layout> layout_;
  optional<MemoryFormat> format_;
  optional<bool> pinned_, grad_;
};

inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions dtype(caffe2::TypeMeta type) { return type; }
template <class T>
TensorOptions dtype() {
  return CppTypeToScalarType<T>::value;
}
inline TensorOptions device(Device device) { return device; }
inline TensorOptions layout(Layout layout) { return layout; }
inline TensorOptions memory_format(MemoryFormat format) { return format; }
inline TensorOptions requires_grad(bool on = true) { return TensorOptions().requires_grad(on); }

}  // namespace c10

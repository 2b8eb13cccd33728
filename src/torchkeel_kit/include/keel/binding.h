// What a binding needs beyond torch's stable headers: checks that name the argument, allocation
// with its own error, and the device guard and stream of whichever backend is being compiled.
//
// Before torch 2.13 an error inside a shim loses its text, so these check first.
#pragma once

#include <keel/error.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <string>
#include <vector>

// A ROCm torch calls its device "cuda".
#if defined(KEEL_BACKEND_CUDA) || defined(KEEL_BACKEND_ROCM)
#define KEEL_LIBRARY_IMPL(ns, library) STABLE_TORCH_LIBRARY_IMPL(ns, CUDA, library)
#elif defined(KEEL_BACKEND_XPU)
#define KEEL_LIBRARY_IMPL(ns, library) STABLE_TORCH_LIBRARY_IMPL(ns, XPU, library)
// torch declares it in shim_xpu.h, which includes a header that is not a stable one.
extern "C" AOTI_TORCH_EXPORT AOTITorchError aoti_torch_get_current_sycl_queue(void** queue);
#else
#define KEEL_LIBRARY_IMPL(ns, library) STABLE_TORCH_LIBRARY_IMPL(ns, CPU, library)
#endif

namespace keel {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

inline std::string describe(Sizes sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) text += concat(text.size() > 1 ? ", " : "", size);
  return text + "]";
}

inline std::string describe(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Float8_e4m3fn:
      return "float8_e4m3fn";
    case ScalarType::Float8_e5m2:
      return "float8_e5m2";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    default:
      return torch::headeronly::toString(type);
  }
}

// A tensor's device, as the shims number it.
struct Place {
  int32_t type, index;

  static Place cpu() { return {aoti_torch_device_type_cpu(), -1}; }

  static Place of(const Tensor& tensor) {
    Place place{};
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &place.type));
    place.index = tensor.get_device_index();
    return place;
  }

  bool operator==(const Place& other) const { return type == other.type && index == other.index; }

  std::string name() const {
    if (type == aoti_torch_device_type_cpu()) return "cpu";
    if (type == aoti_torch_device_type_xpu()) return concat("xpu:", index);
    return concat(type == aoti_torch_device_type_cuda() ? "cuda:" : "device ", index);
  }
};

// One call of an operator. Its first tensor sets the device, and its errors open with its name.
class Call {
 public:
  Call(const char* op, const char* first_name, const Tensor& first)
      : op_(op), first_name_(first_name), first_(first), place_(Place::of(first)) {}

  const char* op() const { return op_; }
  Place place() const { return place_; }

  void check_device(const char* name, const Tensor& tensor) const {
    const Place found = Place::of(tensor);
    KEEL_CHECK(found == place_, op_, ": ", name, " is on ", found.name(), " but ", first_name_,
               " is on ", place_.name(), ". Move them to one device.");
  }

  // Checks that `tensor` has the first tensor's device and type.
  void check_alike(const char* name, const Tensor& tensor) const {
    check_device(name, tensor);
    KEEL_CHECK(tensor.scalar_type() == first_.scalar_type(), op_, ": ", name, " is ",
               describe(tensor.scalar_type()), " but ", first_name_, " is ",
               describe(first_.scalar_type()), ". Convert them to one dtype.");
  }

  // `meaning` spells the dimensions out, as in "[rows, k]".
  void check_rank(const char* name, const Tensor& tensor, int64_t rank, const char* meaning) const {
    KEEL_CHECK(tensor.dim() == rank, op_, ": ", name, " must be ", meaning, ", found shape ",
               describe(tensor.sizes()), ".");
  }

  // A new contiguous tensor; by default of the first tensor's type, on the call's device.
  Tensor empty(Sizes sizes) const { return empty(sizes, first_.scalar_type()); }
  Tensor empty(Sizes sizes, ScalarType type) const { return empty(sizes, type, place_); }

  // As `empty`, but each matrix of the last two dimensions is stored column by column.
  Tensor empty_by_columns(Sizes sizes) const {
    return sizes.size() >= 2 ? empty_transposed(sizes, sizes.size() - 2) : empty(sizes);
  }

  // As `empty`, but dimension `dim` and the next trade places in memory.
  Tensor empty_transposed(Sizes sizes, int64_t dim) const {
    return empty(sizes, first_.scalar_type(), place_, dim);
  }

  Tensor empty(Sizes sizes, ScalarType type, Place place, int64_t traded = -2) const {
    int64_t few[8];
    std::vector<int64_t> many(sizes.size() > std::size(few) ? sizes.size() : 0);
    int64_t* const strides = many.empty() ? few : many.data();
    int64_t count = 1;
    bool overflows = false;
    for (int64_t at = sizes.size(); at-- > 0;) {
      const int64_t i = at == traded ? at + 1 : at == traded + 1 ? traded : at;
      strides[i] = count;
      overflows |= __builtin_mul_overflow(count, sizes[i] > 0 ? sizes[i] : 1, &count);
    }
    const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
    AtenTensorHandle handle = nullptr;
    KEEL_CHECK(!overflows &&
                   aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, code, place.type,
                                            place.index, &handle) == AOTI_TORCH_SUCCESS,
               kOutOfMemory, op_, " could not allocate ", describe(sizes), " of ", describe(type),
               " on ", place.name(), ". Free some memory, or split the call.");
    return Tensor(handle);
  }

  // A contiguous copy of `tensor`. Copying from a GPU to the CPU waits for the GPU.
  Tensor copy(const Tensor& tensor, Place place) const {
    Tensor result = empty(tensor.sizes(), tensor.scalar_type(), place);
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(result.get(), tensor.get(), /*non_blocking=*/0));
    return result;
  }

  // `tensor` if its dimension `dim` has stride 1, else a contiguous copy.
  Tensor with_unit_stride(const Tensor& tensor, int64_t dim) const {
    return has_unit_stride(tensor, dim) ? tensor : copy(tensor, place_);
  }

  static bool has_unit_stride(const Tensor& tensor, int64_t dim) {
    return tensor.stride(dim) == 1 || tensor.size(dim) <= 1;
  }

 private:
  const char* op_;
  const char* first_name_;
  const Tensor& first_;
  Place place_;
};

#if defined(KEEL_BACKEND_CUDA) || defined(KEEL_BACKEND_ROCM) || defined(KEEL_BACKEND_XPU)
// Makes a GPU the current one for its lifetime, and gives torch's current stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(Place place) : guard_(place.index) {
#if defined(KEEL_BACKEND_XPU)
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_sycl_queue(&stream_));
#else
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(place.index, &stream_));
#endif
  }

  // A cudaStream_t, a hipStream_t, or a pointer to a sycl::queue.
  void* stream() const { return stream_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};
#endif

}  // namespace keel

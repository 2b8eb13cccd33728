// A tensor's layout as a kernel's argument: TensorInfo and IndexToOffset.
#pragma once

#include <keel/compat/aten.h>

#define MAX_TENSORINFO_DIMS 25

namespace at::cuda::detail {

template <class T, class Index>
struct TensorInfo {
  C10_HOST_DEVICE bool isContiguous() const { return dims == 1 && strides[0] == 1; }
  void reduceDim(int dim) { sizes[dim] = 1; }

  T* data = nullptr;
  Index sizes[MAX_TENSORINFO_DIMS], strides[MAX_TENSORINFO_DIMS];
  int dims = 0;
};

// `kDims` is -1 where the number of dimensions is known only at run time.
template <class T, class Index, int kDims>
struct IndexToOffset {
  static C10_HOST_DEVICE Index get(Index place, const TensorInfo<T, Index>& info) {
    Index offset = 0;
    for (int d = (kDims < 0 ? info.dims : kDims) - 1; d > 0; --d) {
      offset += place % info.sizes[d] * info.strides[d];
      place /= info.sizes[d];
    }
    return offset + place * info.strides[0];
  }
};

template <class T, class Index>
TensorInfo<T, Index> getTensorInfo(const Tensor& tensor) {
  TORCH_CHECK(tensor.dim() < MAX_TENSORINFO_DIMS,
              "CUDA Tensors cannot have more than 25 dimensions");
  TensorInfo<T, Index> info;
  info.data = tensor.data_ptr<T>();
  info.dims = tensor.dim();
  std::copy_n(tensor.sizes().begin(), info.dims, info.sizes);
  std::copy_n(tensor.strides().begin(), info.dims, info.strides);
  return info;
}

inline bool canUse32BitIndexMath(const Tensor& tensor, int64_t limit = INT32_MAX) {
  if (tensor.numel() == 0) return limit > 0;
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return tensor.numel() < limit && last < limit;
}

}  // namespace at::cuda::detail

namespace at::native {
using cuda::detail::canUse32BitIndexMath;
}

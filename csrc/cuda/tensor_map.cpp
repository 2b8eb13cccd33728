#include "cuda/tensor_map.h"

#include "gpu/runtime.h"

namespace torchkeel::cuda {
namespace {

constexpr int kElementBytes = 2, kMostAxes = 5;

auto encoder() {
  static const auto function =
      gpu::driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return function;
}

CUtensorMap encode(uintptr_t address, int64_t width, int box_rows, std::initializer_list<Axis> rows,
                   std::initializer_list<Axis> outer, CUtensorMapL2promotion promotion) {
  cuuint64_t sizes[kMostAxes] = {cuuint64_t(width)}, strides[kMostAxes] = {};
  const cuuint32_t box[kMostAxes] = {64, cuuint32_t(box_rows), 1, 1, 1};
  const cuuint32_t steps[kMostAxes] = {1, 1, 1, 1, 1};
  int rank = 1;
  for (const auto& axes : {rows, outer}) {
    for (const Axis& axis : axes) {
      // The stride of an axis with one index is never used, but must still be a legal one.
      strides[rank - 1] = axis.size == 1 ? 16 : axis.stride * kElementBytes;
      sizes[rank++] = axis.size;
    }
  }
  CUtensorMap map;
  const CUresult status =
      encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, reinterpret_cast<void*>(address), sizes,
                strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  KEEL_CHECK(status == CUDA_SUCCESS, "torchkeel: the driver refused a tensor map, with error ",
             static_cast<int>(status), ". TORCHKEEL_CUDA=sm80 does without them.");
  return map;
}

}  // namespace

CUtensorMap tensor_map(const void* data, int64_t width, Axis rows, int box_rows,
                       std::initializer_list<Axis> outer) {
  return encode(reinterpret_cast<uintptr_t>(data), width, box_rows, {rows}, outer,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

CUtensorMap ragged_tensor_map(const void* data, int64_t width, Axis rows, int box_rows,
                              std::initializer_list<Axis> outer, Clips clips) {
  if (rows.size == 1) rows.stride = 16 / kElementBytes;  // it may be 0, which no axis may have
  // Row r is reached as skip + end = r + before.
  const int before = clips == Clips::kLast ? box_rows : 0;
  const uintptr_t origin = reinterpret_cast<uintptr_t>(data) - before * rows.stride * kElementBytes;
  // Fetching more than a box's 128 bytes slows down the reading of a cache.
  return encode(origin, width, box_rows,
                {{box_rows, rows.stride}, {rows.size + before, rows.stride}}, outer,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace torchkeel::cuda

// The gradient of q in the one pass of backward in float32. Each tile of keys adds its share to the
// result itself, in whatever order they come.
//
// That share sums over the keys of all four warps, which therefore trade their scores' gradients
// through shared memory. Each then takes 16 queries and 32 columns.
#pragma once

#include "cuda/attention/sm80_products.cuh"

namespace torchkeel::cuda::sm80 {

template <int kStep, int kHead>
class QueryGradient {
  static constexpr int kKeys = 64, kChunks = kHead / 32;
  using Stage = SharedTile<float, 16, 32>;
  static_assert(kStep / 16 * kChunks == 4);

 public:
  // It overwrites a step's tiles: the output's gradient in `share`, and the queries in `add`.
  __device__ explicit QueryGradient(SharedTile<float, kStep, kHead> queries)
      : stage_{queries.address + threadIdx.x / 32 * Stage::kBytes},
        scores_{(queries + 1).address} {}

  // Of each 8 keys the even ones come first, which is the order in which `accumulate` takes them.
  __device__ __forceinline__ void share(const float (&score_grads)[kStep / 2]) const {
    const int lane = threadIdx.x % 32, piece = threadIdx.x / 32 * 4 + lane / 4 % 2;
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kStep / 2; ++e) {
      const uint32_t to = scores_.at(first_col() + e % 2, piece + 2 * row_of(e)) + lane / 8 * 4;
      number_at(to + e / 4 * 8 * kChunkBytesPerRow) = score_grads[e];
    }
  }

  __device__ __forceinline__ void add(const AttentionLaunch& launch, const Work& w,
                                      const Block& block,
                                      SharedTile<float, kKeys, kHead> keys) const {
    const int row = threadIdx.x / 32 / kChunks * 16, chunk = threadIdx.x / 32 % kChunks;
    float sums[1][16] = {};
    __syncthreads();
#pragma unroll 2
    for (int key = 0; key < kKeys; key += 16) {
      float x[1][8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t loaded[4];
        scores_.load_left(loaded, row, key / 4 + 2 * half);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[0][4 * half + i % 2 * 2 + i / 2] = __uint_as_float(loaded[i]);
      }
      accumulate(sums, x, SharedTile<float, kKeys, 32>{keys.at(0, 8 * chunk)}, key);
    }
    // Through the stage, each addition takes one whole line.
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto own = [&](int j) { return __float_as_uint(sums[0][i + 4 * j] * launch.scoring.scale); };
      store_piece(stage_.at(lane / 4 + i / 2 * 8, first_col() + i % 2),
                  {own(0), own(1), own(2), own(3)});
    }
    __syncwarp();
    const int first = block.first + row, col = 32 * chunk + lane;
    const int count = col < launch.p.head_size ? w.end - first : 0;
    char* to = row_at(launch.g.q, w.s.q, first, block.head) + 4 * col;
#pragma unroll
    for (int r = 0; r < 16; ++r, to += launch.g.q.row) {
      const float sum = number_at(stage_.at(r, lane / 4) + lane % 4 * 4);
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(to),
          "f"(sum), "r"(int(r < count)));
    }
  }

 private:
  __device__ __forceinline__ static float& number_at(uint32_t address) {
    return *static_cast<float*>(__cvta_shared_to_generic(address));
  }

  const Stage stage_;
  const SharedTile<float, kStep, kKeys> scores_;
};

}  // namespace torchkeel::cuda::sm80

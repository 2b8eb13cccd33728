// The gradient of q in the one pass of backward on sm_90a. Each tile of keys adds its share to sums
// in float32, in whatever order they come or in a SumOrder, and a second kernel rounds those.
//
// The sums are laid out [chunks of 64 columns][as the log-sum-exp is][64], so a warp's 16 rows are
// adjacent. Where they come through a stage, each of four rows has its runs of 8 columns in another
// order, which spreads them over all banks. Otherwise each thread's share of 16 columns lies
// together.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/hopper.cuh"

namespace torchkeel::cuda::sm90 {

constexpr int kSumRowBytes = 64 * sizeof(float), kSumStageBytes = 16 * kSumRowBytes;

// Adds a warp's 16 by 64 sums to `count` rows from `index` on, with kStaged through its own
// `stage`. Products can then read what the warp wrote to shared memory before.
template <bool kStaged>
__device__ __forceinline__ void add_query_sums(const AttentionLaunch& launch, int chunk,
                                               int64_t index, int count, const float (&sums)[32],
                                               uint32_t stage) {
  const int lane = threadIdx.x % 32;
  char* const to = reinterpret_cast<char*>(launch.query_sums) +
                   (chunk * launch.p.lse_count() + index) * kSumRowBytes;
  if constexpr (kStaged) {
    const uint32_t first =
        stage + lane / 4 * kSumRowBytes + (uint32_t(index) + lane / 4) % 4 * 32 + lane % 4 * 8;
    await_stage();
#pragma unroll
    for (int e = 0; e < 32; e += 2) {
      const uint32_t at = (first ^ e / 4 % 4 * 32) + e / 16 * 128 + row_of(e) * 8 * kSumRowBytes;
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(sums[e]), "f"(sums[e + 1])
                   : "memory");
    }
    cute::tma_store_fence();
    __syncwarp();
    asm volatile(
        "{.reg .pred p, q; elect.sync _|q, 0xffffffff; setp.gt.and.s32 p, %2, 0, q;"
        "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        "cp.async.bulk.commit_group;}" ::"l"(to),
        "r"(stage), "r"(lesser(count, 16) * kSumRowBytes)
        : "memory");
  } else {
    cute::tma_store_fence();  // After the additions, it would wait for those.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = lane / 4 + i % 2 * 8, e = i / 2 * 8 + i % 2 * 2;
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, "
          "%4};}" ::"l"(to + row * kSumRowBytes + i / 2 * 64 + lane % 4 * 16),
          "f"(sums[e]), "f"(sums[e + 1]), "f"(sums[e + 4]), "f"(sums[e + 5]), "r"(int(row < count))
          : "memory");
    }
  }
}

// Makes tiles add their shares in the order of their keys. Beside the sums, the first of a warp's
// 16 rows has a count of the tiles that have done so. No fence is needed, since both lie in L2, and
// a count rises only once the copy engine has finished.
class SumOrder {
 public:
  // Before a tile's share of `count` rows from `index` on, as for add_query_sums.
  __device__ __forceinline__ static void await(const AttentionLaunch& launch, int chunk,
                                               uint32_t index, int count, int tile) {
    asm volatile(
        "{.reg .pred p; .reg .b32 n; mov.b32 n, %1; again: setp.gt.s32 p, %2, 0;"
        "@p ld.relaxed.gpu.global.b32 n, [%0]; setp.ne.s32 p, n, %1;"
        "vote.sync.any.pred p, p, 0xffffffff; @p bra.uni again;}" ::"l"(counts(launch, chunk) +
                                                                        index),
        "r"(tile), "r"(count)
        : "memory");
  }

  // Lets the next tile follow the share that was last added, and notes the one that comes now.
  __device__ __forceinline__ void pass(const AttentionLaunch& launch, int chunk, uint32_t index,
                                       int count) {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p red.relaxed.gpu.global.add.u32 [%0], 1;}" ::"l"(
            counts(launch, chunk) + last_),
        "r"(int(last_ != kNone && threadIdx.x % 32 == 0))
        : "memory");
    last_ = count > 0 ? index : kNone;
  }

 private:
  static constexpr uint32_t kNone = ~0u;

  __device__ __forceinline__ static float* counts(const AttentionLaunch& launch, int chunk) {
    return launch.query_sums + (round_up(launch.p.head_size, 64) + chunk) * launch.p.lse_count();
  }

  uint32_t last_ = kNone;
};

constexpr int kRoundThreads = 256, kRoundRows = 64;

// A block takes one chunk of kRoundRows queries of one head.
template <class T, bool kStaged>
__global__ void __launch_bounds__(kRoundThreads)
    round_kernel(const AttentionProblem p, const Heads of_q, const float4* sums, float scale) {
  constexpr int kAtOnce = kRoundThreads / 16, kEach = kRoundRows / kAtOnce;
  const int tiles = ceil_div(p.q_rows, kRoundRows), line = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kRoundRows + threadIdx.x / 16, place = threadIdx.x % 16;
  const int64_t start = int64_t{line} * p.q_rows;
  gpu::await_predecessor();
  float4 found[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t index = start + lesser(first + i * kAtOnce, p.q_rows - 1);
    found[i] = __ldcs(sums + (blockIdx.y * p.lse_count() + index) * 16 +
                      (kStaged ? place ^ index % 4 * 2 : place));
  }
  const bool odd = place % 2;
  const int col =
      64 * blockIdx.y + (kStaged ? 4 * place : place / 4 * 16 + place % 4 / 2 * 4 + odd * 8);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    uint2 four{pack_pair<T>(found[i].x * scale, found[i].y * scale),
               pack_pair<T>(found[i].z * scale, found[i].w * scale)};
    if constexpr (!kStaged) {
      const uint32_t traded = gpu::exchange(odd ? four.x : four.y, 1);
      four = {odd ? traded : four.x, odd ? four.y : traded};
    }
    const int query = first + i * kAtOnce;
    if (query >= p.q_rows || col >= p.head_size) continue;
    *reinterpret_cast<uint2*>(of_q.at(line / p.heads, query, line % p.heads) + 2 * col) = four;
  }
}

inline float* zeroed_query_sums(const AttentionProblem& p, bool is_ordered,
                                const Context& context) {
  return context.zeroed<float>(p.lse_count() * ceil_div(p.head_size, 64) * (64 + is_ordered));
}

template <class T, bool kStaged>
void round_query_sums(const AttentionLaunch& launch, const Context& context) {
  const AttentionProblem& p = launch.p;
  const dim3 grid(gpu::checked_blocks(p.lse_count() / p.q_rows * ceil_div(p.q_rows, kRoundRows)),
                  ceil_div(p.head_size, 64));
  gpu::launch_early(round_kernel<T, kStaged>, grid, kRoundThreads, 0, context, p, launch.g.q,
                    reinterpret_cast<const float4*>(launch.query_sums), launch.scoring.scale);
}

}  // namespace torchkeel::cuda::sm90

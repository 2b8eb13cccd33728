// What the sm_90a kernels take from CUTLASS: the copy engine and its barriers.
//
// Tiles in shared memory are laid out as ampere.cuh says, which is how the copy engine writes them.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/ampere.cuh"
#include "cuda/tensor_map.h"
#include "cuda/wgmma.cuh"

namespace torchkeel::cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Dynamic shared memory, with the alignment that the swizzle needs. Called by whole warps.
//
// The reduction leaves its address in a uniform register. ptxas may otherwise keep it in an
// ordinary one, and then moves each product's descriptors over one by one.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) char swizzled_shared[];
  const uint32_t zero = __reduce_min_sync(~0u, threadIdx.x % 32);
  return *reinterpret_cast<Storage*>(swizzled_shared + 1024 * zero);
}

// A place in a ring of stages, and the parity of the barrier phase that goes with it.
template <int kStages>
struct RingPosition {
  uint32_t stage = 0, phase = 0;

  __device__ __forceinline__ void advance() {
    if (kStages == 1 || ++stage == kStages) stage = 0, phase ^= 1;
  }
};

// The barriers of a ring that one warp fills and `readers` warps drain. One lane arrives for its
// warp, or with kEveryLane, each for itself. racecheck credits an arrival to that thread alone, so
// whoever touches a stage with ordinary loads and stores must be one that arrives.
template <int kStages, bool kEveryLane = false>
struct Ring {
  static constexpr int kArrivals = kEveryLane ? 32 : 1;
  Barrier filled[kStages], drained[kStages];

  __device__ void init(int readers, int writing_threads = kArrivals) {
    for (int i = 0; i < kStages; ++i)
      filled[i].init(writing_threads), drained[i].init(readers * kArrivals);
  }

  __device__ void wait_drained(RingPosition<kStages> at) { drained[at.stage].wait(at.phase ^ 1); }
  __device__ void wait_filled(RingPosition<kStages> at) { filled[at.stage].wait(at.phase); }

  // Called by a whole warp.
  __device__ void release(RingPosition<kStages> at) {
    __syncwarp();
    // A predicate, since after a branch ptxas may take the warp for diverged, and then keeps
    // nothing in uniform registers.
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            shared_address(&drained[at.stage])),
        "r"(int(kEveryLane || threadIdx.x % 32 == 0))
        : "memory");
  }

  // For two blocks of a cluster that fill each other's rings, which count the readers of both.
  __device__ void release_in_pair(RingPosition<kStages> at) {
    release(at);
    asm volatile(
        "{.reg .pred p; .reg .b32 a; setp.eq.u32 p, %2, 0; mapa.shared::cluster.u32 a, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(shared_address(&drained[at.stage])),
        "r"(~blockIdx.x % 2), "r"(threadIdx.x % 32)
        : "memory");
  }
};

// A struct of ints in a ring's stage, read for the whole warp by the lane that arrives. What
// follows its first kBytes is left 0.
template <class T, int kBytes = sizeof(T)>
__device__ __forceinline__ T read_for_warp(const T& shared) {
  int words[sizeof(T) / 4] = {};
  if (threadIdx.x % 32 == 0) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) words[i] = reinterpret_cast<const int*>(&shared)[i];
  }
#pragma unroll
  for (int i = 0; i < kBytes / 4; ++i) words[i] = __shfl_sync(~0u, words[i], 0);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

using CacheHint = cute::TMA::CacheHintSm90;

template <class... Coordinates>
__device__ __forceinline__ void load_box(CacheHint hint, const CUtensorMap& map, Barrier& barrier,
                                         void* to, Coordinates... at) {
  cute::SM90_TMA_LOAD::copy(&map, reinterpret_cast<uint64_t*>(&barrier), uint64_t(hint), to,
                            int32_t(at)...);
}

template <class... Coordinates>
__device__ __forceinline__ void load_box(const CUtensorMap& map, Barrier& barrier, void* to,
                                         Coordinates... at) {
  load_box(CacheHint::EVICT_NORMAL, map, barrier, to, at...);
}

// Loads into both blocks of a pair, and counts on the barrier of each.
template <class... Coordinates>
__device__ __forceinline__ void load_box_for_pair(CacheHint hint, const CUtensorMap& map,
                                                  Barrier& barrier, void* to, Coordinates... at) {
  cute::SM90_TMA_LOAD_MULTICAST::copy(&map, reinterpret_cast<uint64_t*>(&barrier), 0b11,
                                      uint64_t(hint), to, int32_t(at)...);
}

template <class... Coordinates>
__device__ __forceinline__ void store_box(const CUtensorMap& map, const void* from,
                                          Coordinates... at) {
  cute::SM90_TMA_STORE::copy(&map, from, int32_t(at)...);
}

// Waits until the copy engine has read all that this warp gave it to store, as it must before
// the warp ends.
__device__ __forceinline__ void await_stage() {
  cute::tma_store_wait<0>();
  __syncwarp();
}

// Writes 16 rows by 16 columns, packed as mma's A operand, into 16 rows of a chunk.
__device__ __forceinline__ void stage_square(uint32_t rows, int square, const uint32_t* pairs) {
  const int lane = threadIdx.x % 32;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   (rows + swizzled(lane % 16, lane / 16)) ^ 32 * square),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Rounds 16 rows by 64 columns of a warp's sums to T, and writes them as 16 rows of a chunk.
template <class T>
__device__ __forceinline__ void stage_sums(char* rows, const float* sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i, sums += 8) {
    const uint32_t pairs[] = {pack_pair<T>(sums[0], sums[1]), pack_pair<T>(sums[2], sums[3]),
                              pack_pair<T>(sums[4], sums[5]), pack_pair<T>(sums[6], sums[7])};
    stage_square(shared_address(rows), i, pairs);
  }
}

// Two warpgroups take turns to issue products, so that the other work of one meets the products of
// the other. It uses the barriers 1 and 2.
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }

  // Takes up the last pass, so that the block ends with no barrier half reached.
  __device__ ~Turns() {
    if (group_ == 0) await();
  }

  __device__ void await() const { await_group(1 + group_); }
  __device__ void pass() const { signal_group(2 - group_); }

 private:
  const int group_;
};

}  // namespace torchkeel::cuda

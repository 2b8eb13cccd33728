// Grouped GEMM in fp16 and bf16 on sm_90a, from CUTLASS's wgmma, TMA and barrier primitives.
//
// One persistent block runs on each multiprocessor. A producer warp picks tiles of 128 by 128 or
// 256 and loads their slices, 64 deep, into a ring of stages; two warpgroups multiply 64 rows each.
// Ragged tensor maps clip every copy at its group's end. So three descriptors serve all groups,
// and there is no set-up kernel and no descriptor to rewrite, as CUTLASS's own grouped GEMM needs.
#pragma once

#include "cuda/context.h"
#include "cuda/grouped/sm90_schedule.cuh"
#include "cuda/hopper.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::cuda {
namespace sm90 {

using gpu::Layout;
constexpr int kDepth = 64, kConsumerWarps = 8, kThreads = 384;
constexpr int kSquareBytes = 64 * kChunkBytesPerRow;

struct GroupedMaps {
  CUtensorMap a, b, c;
};

template <int kCols>
struct GroupedStorage {
  static constexpr int kStages = kCols == 256 ? 4 : 6;

  struct Stage {
    char a[kTileRows * kDepth * 2], b[kCols * kDepth * 2];
  } stages[kStages];
  // Each warp writes C through two buffers of its own, so no warp waits for another.
  char out[kConsumerWarps][2][16 * kChunkBytesPerRow];
  Ring<kStages> ring;
  // A tile's description travels with its first stage.
  Tile tiles[kStages];
};

template <Layout kLayout, int kCols>
__device__ __forceinline__ void load_slice(const GroupedMaps& maps, const Tile& tile, int term,
                                           int m, int n, typename GroupedStorage<kCols>::Stage& to,
                                           Barrier& filled) {
  filled.arrive_and_expect_tx(sizeof(to));
  if constexpr (kLayout == Layout::kAcrossAcross) {
    const RaggedBox box(tile.term + term, tile.terms - term, kDepth);
    // Squares past the edge feed only sums that are never stored, so any square will do for them.
    auto inside = [](int col, int width) { return col < width ? col : 0; };
    for (int i = 0; i < kTileRows / 64; ++i) {
      load_box(maps.a, filled, to.a + i * kSquareBytes, inside(tile.row + 64 * i, m), box.skip,
               box.end, tile.item);
    }
    for (int j = 0; j < kCols / 64; ++j) {
      load_box(maps.b, filled, to.b + j * kSquareBytes, inside(tile.col + 64 * j, n), box.skip,
               box.end, tile.item);
    }
  } else {
    const RaggedBox box(tile.row, tile.rows, kTileRows);
    load_box(maps.a, filled, to.a, term, box.skip, box.end, tile.item);
    if constexpr (kLayout == Layout::kAlongAlong) {
      load_box(maps.b, filled, to.b, term, tile.col, tile.item, tile.group);
    } else {
      for (int j = 0; j < kCols / 64; ++j) {
        load_box(maps.b, filled, to.b + j * kSquareBytes, tile.col + 64 * j, term, tile.item,
                 tile.group);
      }
    }
  }
}

template <Layout kLayout, int kCols>
__device__ __forceinline__ void produce(const GroupedMaps& maps, const GroupedProblem& p,
                                        unsigned long long* counter,
                                        GroupedStorage<kCols>& shared) {
  std::conditional_t<kLayout == Layout::kAcrossAcross, RaggedSumSchedule<kCols>,
                     RaggedRowSchedule<kCols>>
      schedule(p, counter);
  RingPosition<GroupedStorage<kCols>::kStages> at;
  Tile tile;
  do {
    tile = schedule.next();
    if (threadIdx.x % 32 == 0) {
      shared.ring.wait_drained(at);
      shared.tiles[at.stage] = tile;
      if (tile.terms == 0) {
        shared.ring.filled[at.stage].arrive();
        at.advance();
      }
      for (int term = 0; term < tile.terms; term += kDepth, at.advance()) {
        if (term > 0) shared.ring.wait_drained(at);
        load_slice<kLayout, kCols>(maps, tile, term, p.m, p.n, shared.stages[at.stage],
                                   shared.ring.filled[at.stage]);
      }
    }
    __syncwarp();
  } while (tile.rows > 0);
}

template <class T, Layout kLayout, int kCols>
__device__ __forceinline__ void write_tile(const CUtensorMap& map, const Tile& tile, int cols,
                                           const WarpgroupSums<T, kCols>& sums,
                                           GroupedStorage<kCols>& shared, int warp) {
  const int row = tile.row + 16 * warp, rows = tile.rows - 16 * warp;
  if (rows <= 0) return;
  const bool leader = threadIdx.x % 32 == 0;
#pragma unroll
  for (int j = 0; j < kCols / 64; ++j) {
    char* buffer = shared.out[warp][j % 2];
    const int col = tile.col + 64 * j;
    if (leader) cute::tma_store_wait<1>();
    __syncwarp();
    stage_sums<T>(buffer, sums.at + 32 * j);
    cute::tma_store_fence();
    __syncwarp();
    if (!leader) continue;
    if (col < cols) {
      if constexpr (kLayout == Layout::kAcrossAcross) {
        store_box(map, buffer, col, row, tile.item, tile.group);
      } else {
        const RaggedBox box(row, rows, 16);
        store_box(map, buffer, col, box.skip, box.end, tile.item);
      }
    }
    cute::tma_store_arrive();
  }
}

template <class T, Layout kLayout, int kCols>
__device__ __forceinline__ void consume(const CUtensorMap& c, int cols,
                                        GroupedStorage<kCols>& shared, int warp) {
  using A = SharedOperand<kLayout != Layout::kAcrossAcross, 64>;
  using B = SharedOperand<kLayout == Layout::kAlongAlong, 64>;
  RingPosition<GroupedStorage<kCols>::kStages> at;
  WarpgroupSums<T, kCols> sums;
  while (true) {
    shared.ring.wait_filled(at);
    const Tile tile = read_for_warp(shared.tiles[at.stage]);
    if (tile.rows == 0) break;
    if (tile.terms == 0 || tile.rows <= warp / 4 * 64) {
      for (int term = 0; term < greater(tile.terms, 1); term += kDepth, at.advance()) {
        shared.ring.wait_filled(at);
        shared.ring.release(at);
      }
      // Sums of their own: were the others ever set by hand, ptxas would serialise their wgmmas.
      write_tile<T, kLayout>(c, tile, cols, WarpgroupSums<T, kCols>{}, shared, warp);
    } else {
      auto previous = at;
      sums.fence();
      for (int term = 0; term < tile.terms; term += kDepth, previous = at, at.advance()) {
        shared.ring.wait_filled(at);
        const auto& stage = shared.stages[at.stage];
        cute::warpgroup_arrive();
        sums.template multiply<kDepth>(A(stage.a + warp / 4 * kSquareBytes), B(stage.b), term > 0);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (term > 0) shared.ring.release(previous);
      }
      cute::warpgroup_wait<0>();
      sums.fence();
      shared.ring.release(previous);
      write_tile<T, kLayout>(c, tile, cols, sums, shared, warp);
    }
  }
  cute::tma_store_wait<0>();
}

template <class T, Layout kLayout, int kCols>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_kernel(const __grid_constant__ GroupedMaps maps,
                   const __grid_constant__ GroupedProblem p, unsigned long long* counter) {
  auto& shared = shared_storage<GroupedStorage<kCols>>();
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (warp == kConsumerWarps) produce<kLayout>(maps, p, counter, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    consume<T, kLayout>(maps.c, p.n, shared, warp);
  }
}

template <Layout kLayout, int kCols>
GroupedMaps make_maps(const GroupedProblem& p) {
  const Axis a_batch{p.batch, p.a.batch}, b_batch{p.batch, p.b.batch}, c_batch{p.batch, p.c.batch};
  if constexpr (kLayout == Layout::kAcrossAcross) {
    return {ragged_tensor_map(p.a.data, p.m, {p.k, p.a.col}, kDepth, {a_batch}),
            ragged_tensor_map(p.b.data, p.n, {p.k, p.b.row}, kDepth, {b_batch}),
            tensor_map(p.c.data, p.n, {p.m, p.c.row}, 16, {c_batch, {p.groups, p.c.group}})};
  } else {
    const Axis groups{p.groups, p.b.group};
    return {ragged_tensor_map(p.a.data, p.k, {p.m, p.a.row}, kTileRows, {a_batch}),
            kLayout == Layout::kAlongAlong
                ? tensor_map(p.b.data, p.k, {p.n, p.b.col}, kCols, {b_batch, groups})
                : tensor_map(p.b.data, p.n, {p.k, p.b.row}, kDepth, {b_batch, groups}),
            ragged_tensor_map(p.c.data, p.n, {p.m, p.c.row}, 16, {c_batch})};
  }
}

// The most tiles that the problem can have, whatever its offsets are.
inline int64_t most_tiles(const GroupedProblem& p, int cols) {
  const int64_t down = p.ragged == GroupedProblem::Ragged::kM
                           ? lesser(p.m, p.m / kTileRows + p.parts())
                           : ceil_div(p.m, kTileRows) * p.groups;
  return down * ceil_div(p.n, cols) * p.batch;
}

template <class T, Layout kLayout, int kCols>
void launch(const GroupedProblem& p, const Context& context) {
  const int64_t tiles = most_tiles(p, kCols);
  const int blocks = lesser(tiles, context.multiprocessors);
  const bool draws = kLayout == Layout::kAcrossAcross && tiles > blocks;
  auto* counter = draws ? context.zeroed<unsigned long long>() : nullptr;
  constexpr int kBytes = kSharedBytes<GroupedStorage<kCols>>;
  const auto kernel = grouped_kernel<T, kLayout, kCols>;
  allow_shared_memory(reinterpret_cast<const void*>(kernel), kBytes, context);
  kernel<<<blocks, kThreads, kBytes, context.stream>>>(make_maps<kLayout, kCols>(p), p, counter);
  gpu::check_launch();
}

}  // namespace sm90

template <class T>
void grouped_sm90(const GroupedProblem& p, const Context& context) {
  // The wide tile does more for each byte that it loads. The narrow one wins where the wide one
  // would be much padding, or would leave multiprocessors idle, or where weights merely stream.
  const bool pads = round_up(p.n, 256) * 4 > round_up(p.n, 128) * 5;
  const bool few_tiles = sm90::most_tiles(p, 256) < context.multiprocessors;
  const bool streams = p.ragged == GroupedProblem::Ragged::kM && p.m < 64 * p.groups;
  gpu::with_layout(p, [&](auto layout) {
    constexpr gpu::Layout kLayout = decltype(layout)::value;
    pads || few_tiles || streams ? sm90::launch<T, kLayout, 128>(p, context)
                                 : sm90::launch<T, kLayout, 256>(p, context);
  });
}

}  // namespace torchkeel::cuda

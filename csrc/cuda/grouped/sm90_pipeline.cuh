// How operands reach the grouped GEMMs of sm_90a, and results leave them.
//
// One persistent block runs on each multiprocessor. A producer warp picks tiles of 128 by 128 or
// 256 and loads their slices, 64 deep, into a ring of stages; two warpgroups multiply 64 rows each.
// Ragged tensor maps clip every copy at its group's end. So the same descriptors serve all groups,
// and there is no set-up kernel and no descriptor to rewrite, as CUTLASS's own grouped GEMM needs.
//
// In large groups the GPU's power sets its pace. There blocks work in pairs, on neighbouring rows,
// and each loads half of the weights for both.
#pragma once

#include "cuda/context.h"
#include "cuda/grouped/sm90_schedule.cuh"
#include "cuda/hopper.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::cuda::sm90 {

using gpu::Layout;
constexpr int kDepth = 64, kConsumerWarps = 8, kThreads = 384, kShortRows = 32;
constexpr int kSquareBytes = 64 * kChunkBytesPerRow;

struct GroupedMaps {
  CUtensorMap a, b, c;
  CUtensorMap short_a{};    // where m is ragged
  bool reads_once = false;  // of weights that a single tile needs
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

template <Layout kLayout, int kCols, bool kPaired>
__device__ __forceinline__ void load_slice(const GroupedMaps& maps, const Job& tile, int term,
                                           int m, int n, typename GroupedStorage<kCols>::Stage& to,
                                           Barrier& filled) {
  if constexpr (kLayout == Layout::kAcrossAcross) {
    filled.arrive_and_expect_tx(sizeof(to));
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
    // The engine takes as long over a row of zeros as over a real one, which would starve the
    // weights of small groups. What a short box leaves in the stage feeds sums that nobody stores.
    const bool is_short = tile.rows <= 2 * kShortRows;
    const int box_rows = is_short ? kShortRows : kTileRows;
    filled.arrive_and_expect_tx(sizeof(to.b) + round_up(tile.rows, box_rows) * kChunkBytesPerRow);
    for (int row = 0; row < tile.rows; row += box_rows) {
      const RaggedBox box(tile.row + row, tile.rows - row, box_rows);
      load_box(is_short ? maps.short_a : maps.a, filled, to.a + row * kChunkBytesPerRow, term,
               box.skip, box.end, tile.item);
    }
    const auto hint =
        maps.reads_once && tile.alone ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    constexpr bool kAlong = kLayout == Layout::kAlongAlong;
#pragma unroll
    for (int col = 0; col < kCols; col += kAlong ? 128 : 64) {
      char* const part = to.b + col * kChunkBytesPerRow;
      const int x = kAlong ? term : tile.col + col, y = kAlong ? tile.col + col : term;
      if (!kPaired || !tile.shared) {
        load_box(hint, maps.b, filled, part, x, y, tile.item, tile.group);
      } else if (col / 128 == blockIdx.x % 2) {
        load_box_for_pair(hint, maps.b, filled, part, x, y, tile.item, tile.group);
      }
    }
  }
}

template <Layout kLayout, bool kPaired, int kCols>
__device__ __forceinline__ void produce(const GroupedMaps& maps, const GroupedProblem& p,
                                        unsigned long long* counter,
                                        GroupedStorage<kCols>& shared) {
  std::conditional_t<kLayout == Layout::kAcrossAcross, RaggedSumSchedule<kCols>,
                     RaggedRowSchedule<kCols, kPaired>>
      schedule(p, counter);
  RingPosition<GroupedStorage<kCols>::kStages> at;
  Job tile;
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
        load_slice<kLayout, kCols, kPaired>(maps, tile, term, p.m, p.n, shared.stages[at.stage],
                                            shared.ring.filled[at.stage]);
      }
    }
    __syncwarp();
  } while (tile.rows > 0);
}

// `sum(i)` is the thread's result at place i of its WarpgroupSums.
template <class T, Layout kLayout, int kCols, class Sum>
__device__ __forceinline__ void write_tile(const CUtensorMap& map, const Tile& tile, int cols,
                                           GroupedStorage<kCols>& shared, int warp, Sum sum) {
  const int row = tile.row + 16 * warp, rows = tile.rows - 16 * warp;
  if (rows <= 0) return;
  const bool leader = threadIdx.x % 32 == 0;
#pragma unroll
  for (int j = 0; j < kCols / 64; ++j) {
    char* buffer = shared.out[warp][j % 2];
    const int col = tile.col + 64 * j;
    if (leader) cute::tma_store_wait<1>();
    __syncwarp();
    float sums[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] = sum(32 * j + i);
    stage_sums<T>(buffer, sums);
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

template <bool kPaired, class Storage, class Position>
__device__ __forceinline__ void release(Storage& shared, Position at) {
  kPaired ? shared.ring.release_in_pair(at) : shared.ring.release(at);
}

// Sees to a tile of which the warpgroup has nothing to multiply, and says whether this is one.
template <class T, Layout kLayout, bool kPaired, int kCols, class Position>
__device__ __forceinline__ bool passes_over(const CUtensorMap& map, const Tile& tile, int cols,
                                            GroupedStorage<kCols>& shared, int warp, Position& at) {
  if (tile.terms > 0 && tile.rows > warp / 4 * 64) return false;
  for (int term = 0; term < greater(tile.terms, 1); term += kDepth, at.advance()) {
    shared.ring.wait_filled(at);
    release<kPaired>(shared, at);
  }
  write_tile<T, kLayout>(map, tile, cols, shared, warp, [](int) TK_INLINE_LAMBDA { return 0.f; });
  return true;
}

// The body of a kernel. Each warp that multiplies calls `consume(storage, its number)`.
template <Layout kLayout, int kCols, bool kPaired, class Consume>
__device__ __forceinline__ void run_grouped(const GroupedMaps& maps, const GroupedProblem& p,
                                            unsigned long long* counter, Consume consume) {
  gpu::admit_successor();  // which checks the offsets
  auto& shared = shared_storage<GroupedStorage<kCols>>();
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumerWarps * (kPaired ? 2 : 1));
    cutlass::arch::fence_barrier_init();
  }
  kPaired ? cute::cluster_sync() : __syncthreads();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (warp == kConsumerWarps) produce<kLayout, kPaired>(maps, p, counter, shared);
    if (kPaired) cute::cluster_sync();
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    consume(shared, warp);
    // The other block may yet arrive on this one's barriers.
    if (kPaired) cute::cluster_sync();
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
                ? tensor_map(p.b.data, p.k, {p.n, p.b.col}, 128, {b_batch, groups})
                : tensor_map(p.b.data, p.n, {p.k, p.b.row}, kDepth, {b_batch, groups}),
            ragged_tensor_map(p.c.data, p.n, {p.m, p.c.row}, 16, {c_batch}),
            ragged_tensor_map(p.a.data, p.k, {p.m, p.a.row}, kShortRows, {a_batch})};
  }
}

template <Layout kLayout, int kCols, bool kPaired, class Kernel, class Problem>
void start_grouped(Kernel kernel, const Problem& p, const Context& context) {
  constexpr int kInCluster = kPaired ? 2 : 1, kBytes = sizeof(GroupedStorage<kCols>);
  const int64_t tiles = most_tiles(p, kCols);
  const int blocks =
      lesser(ceil_div(tiles, kInCluster), context.multiprocessors / kInCluster) * kInCluster;
  const bool draws = kLayout == Layout::kAcrossAcross && tiles > blocks;
  auto* counter = draws ? context.zeroed<unsigned long long>() : nullptr;
  GroupedMaps maps = make_maps<kLayout, kCols>(p);
  maps.reads_once = gains_by_evicting_first(2.0 * lesser(p.groups, p.m) * p.batch * p.n * p.k);

  allow_shared_memory(reinterpret_cast<const void*>(kernel), kBytes, context);
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {kInCluster, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks),   dim3(kThreads), kBytes,
                                  context.stream, &cluster,       kPaired};
  gpu::check(cudaLaunchKernelEx(&config, kernel, maps, p, counter), "launching a kernel");
}

// Calls `f` with the columns of the tile that suits a problem, and whether blocks work in pairs.
template <Layout kLayout, class F>
void with_tile(const GroupedProblem& p, const Context& context, F f) {
  if (!gains_by_wide_tiles(p, context))
    return f(std::integral_constant<int, 128>{}, std::false_type{});
  if constexpr (kLayout != Layout::kAcrossAcross) {
    if (p.m >= 1024 * p.groups) return f(std::integral_constant<int, 256>{}, std::true_type{});
  }
  f(std::integral_constant<int, 256>{}, std::false_type{});
}

}  // namespace torchkeel::cuda::sm90

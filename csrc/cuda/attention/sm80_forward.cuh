// Forward attention on sm_80 and later, and for `turing` on sm_75.
//
// A block owns a tile of queries, in which the heads that share a KV head lie side by side, and
// keys and values pass through a Stream. Each row is looked up on its own, so any
// page size works. Shapes stay within 99 KB of shared memory, the most that sm_86, sm_89 and sm_120
// allow, and for sm_75 within its 64.
#pragma once

#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/runs.cuh"
#include "cuda/attention/sm80_stream.cuh"
#include "cuda/attention/visits.cuh"
#include "cuda/bytes.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <class T, int kHead>
struct ForwardShape {
  static constexpr bool kIsNarrow = kHead * sizeof(T) <= 256;
  static constexpr int kStep = sizeof(T) == 2 && kHead <= (kIsTuring<T> ? 64 : 128) ? 64 : 32,
                       kThreads = 128;
  // A warp has kTiles of 16 rows. With two, each fragment of a key is used twice.
  static constexpr int kTiles = kIsNarrow ? 2 : 1, kRows = 64 * kTiles;
  using Own = SharedTile<T, kRows, kHead>;
  using Streamed = Stream<T, kStep, kHead, kThreads>;
  using Bytes = SharedTile<int8_t, kStep, kHead>;
  static constexpr int kSharedBytes = Own::kBytes + Streamed::kBytes;
};

// Each thread widens the pieces that it has loaded, of two tiles.
template <int kThreads, class T, int kRows, int kHead>
__device__ __forceinline__ void widen_pair(SharedTile<T, kRows, kHead> to,
                                           SharedTile<int8_t, kRows, kHead> from, ByteType type) {
  with_stored(type, [&](auto stored) TK_INLINE_LAMBDA {
#pragma unroll 1
    for (int tensor = 0; tensor < 2; ++tensor) {
      from.template for_each_row<kThreads>([&](int r) TK_INLINE_LAMBDA {
        for (int piece = threadIdx.x % 8; piece < kHead / 16; piece += 8) {
          const uint4 given = load_piece((from + tensor).at(r, piece));
          store_piece((to + tensor).at(r, 2 * piece),
                      widened<T, decltype(stored)>(given.x, given.y));
          store_piece((to + tensor).at(r, 2 * piece + 1),
                      widened<T, decltype(stored)>(given.z, given.w));
        }
      });
    }
  });
}

template <class T, int kHead, Form kForm, class Shape = ForwardShape<T, kHead>>
__global__ void __launch_bounds__(Shape::kThreads)
    forward_kernel(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  constexpr int kTiles = Shape::kTiles, kCount = Shape::kStep / 2;
  constexpr bool kPlain = kForm == Form::kPlain,
                 kTakesBytes = kForm == Form::kPairs && sizeof(T) == 2;

  const AttentionProblem& p = launch.p;
  const Tiling& tiling = launch.tiling;
  const Work w = kPlain ? tiling.work(p, blockIdx.x) : launch.split_work(blockIdx.x);
  if (w.rows <= 0) return;
  const typename Shape::Own queries{shared_address(dynamic_shared)};
  typename Shape::Streamed stream((queries + 1).address);
  // Bytes arrive in the second stage, and are widened into the first.
  const bool has_bytes = kTakesBytes && p.has_bytes();
  const typename Shape::Bytes arrived{stream.tiles(1).address};

  auto load_pair = [&](auto tiles, int first) TK_INLINE_LAMBDA {
    if (!p.pages) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        (tiles + t).template load_rows<Shape::kThreads>(side_of(launch, true, t), w.s.k,
                                                        {first, w.end}, w.head, p.width(t));
      }
    } else {
      tiles.template for_each_row<Shape::kThreads>([&](int r) TK_INLINE_LAMBDA {
        const Slot slot = p.slot<Family::kPrefill>(w.s, lesser(first + r, w.end - 1));
        const bool exists = first + r < w.end;
        tiles.load_row(r, p.k.at(slot.item, slot.row, w.head), exists, p.head_size);
        (tiles + 1).load_row(r, p.v.at(slot.item, slot.row, w.head), exists, p.value_size);
      });
    }
    commit_copies();
  };
  auto load_step = [&](const Block& block, int stage) TK_INLINE_LAMBDA {
    if constexpr (kPlain) {
      stream.fetch(launch, w, true, block, stage);
    } else {
      has_bytes ? load_pair(arrived, block.first) : load_pair(stream.tiles(stage), block.first);
    }
  };
  Visits<Owns::kQueries, kForm == Form::kPairs> blocks(launch, w, Shape::kStep);
  if (blocks.more()) {
    queries.template for_each_row<Shape::kThreads>([&](int r) {
      const char* from = row_at(p.q, w.s.q, tiling.position(w.row + r), tiling.head(w, w.row + r));
      queries.load_row(r, from, r < w.rows, p.head_size);
    });
    load_step(*blocks, 0);
  }

  const int row = threadIdx.x / 32 * 16 * kTiles;
  ForwardRows<T> rows[2] = {{tiling, w, row}, {tiling, w, row + 16}};
  for (int t = 0; t < kTiles && has_bytes; ++t) rows[t].descale(launch, w, w.head);
  float sums[kTiles][kHead / 2] = {};
  using Runs = cuda::Runs<T, kHead / 2, Shape::kStep>;
  typename Runs::Totals totals[kTiles];
  Runs runs[2] = {totals[0], totals[kTiles - 1]};
  for (int stage = 0; blocks.more(); stage ^= !has_bytes) {
    stream.await();
    const auto streamed = stream.tiles(stage);
    if constexpr (kTakesBytes) {
      if (has_bytes) widen_pair<Shape::kThreads>(streamed, arrived, p.bytes), __syncthreads();
    }
    const Block block = *blocks;
    const bool is_cut = blocks.is_cut();
    blocks.next();
    if (blocks.more()) load_step(*blocks, stage ^ 1);
    if (!kPlain && row >= w.rows) continue;
    float x[kTiles][kCount] = {};
    multiply<Owns::kQueries>(x, queries, row, streamed, 0);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      rows[t].weigh(launch, w, block,
                    PairsOf<kForm, T, Owns::kQueries, kCount>(p, rows[t], w, block, is_cut), x[t]);
      rows[t].correct(sums[t]);
    }
    accumulate(sums, x, streamed + 1, 0);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) runs[t].follow(sums[t], rows[t].corrections());
  }

#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    runs[t].finish(sums[t]);
    rows[t].template finish<!kPlain>(launch, w, {0, p.value_size}, sums[t]);
  }
}

}  // namespace sm80

template <Form kForm, class T, int kHead>
void attention_sm80(const AttentionProblem& p, const Context& context) {
  using Shape = sm80::ForwardShape<T, kHead>;
  const int resident = clamped(context.shared_bytes / (Shape::kSharedBytes + 1024), 1, 2);
  const Splits splits(
      p, {Shape::kRows, p.group(), Shape::kStep, resident * context.multiprocessors, 128},
      kForm == Form::kPlain ? 1 : wanted_splits(p), context);
  launch_blocks(sm80::forward_kernel<T, kHead, kForm>, splits.works, Shape::kThreads,
                Shape::kSharedBytes, context, AttentionLaunch(p, splits));
  splits.merge(p, context);
}

template <int kHead>
void attention_sm75(const AttentionProblem& p, const Context& context) {
  static_assert(sm80::ForwardShape<turing, kHead>::kSharedBytes <= 64 << 10);
  attention_sm80<Form::kPlain, turing, kHead>(p, context);
}

}  // namespace torchkeel::cuda

// Backward attention on sm_80 and later, and for `turing` on sm_75.
//
// A block owns some rows of one side's two tensors (q and the output's gradient, or k and v), and
// the other side's two pass through a Stream. Scores have the owned side as their rows, so they
// feed the next product straight from registers. Where a warp could then keep few rows there, or
// none, sm80_paired_backward.cuh takes the pass.
//
// In 16 bits, one pass of five products is no faster than these two: within 99 KB it leaves a
// multiprocessor one block, whose warps wait for shared memory. In float32 it is.
#pragma once

#include "cuda/attention/key_splits.cuh"
#include "cuda/attention/runs.cuh"
#include "cuda/attention/sm80_paired_backward.cuh"
#include "cuda/attention/sm80_query_gradient.cuh"

namespace torchkeel::cuda {
namespace sm80 {

template <class T, int kHead, Owns kOwns>
struct BackwardShape {
  // With one set of sums, registers have room for the owned rows.
  static constexpr bool kHolds = sizeof(T) == 2 && !kIsTuring<T> && kOwns == Owns::kQueries;
  static constexpr int kThreads = kHolds && kHead > 64 ? 256 : 128, kRows = kThreads / 2;
  static constexpr int kStep = sizeof(T) == 4 && kHead > 64     ? 16
                               : sizeof(T) == 4 || kIsTuring<T> ? 32
                                                                : 64;
  using Own = SharedTile<T, kRows, kHead>;
  using Streamed = Stream<T, kStep, kHead, kThreads>;
  static constexpr int kTileBytes = Streamed::kBytes + (kHolds ? 0 : 2 * Own::kBytes);
  static constexpr int kSharedBytes = kTileBytes + 2 * kStep * sizeof(Statistics);
};

template <class T, int kHead, Form kForm, class Rows,
          class Shape = BackwardShape<T, kHead, Rows::kOwns>>
__device__ __forceinline__ void differentiate(const AttentionLaunch& launch) {
  extern __shared__ __align__(128) char dynamic_shared[];
  constexpr bool kKeys = Rows::kOwnsKeys;
  // With two sets of sums, a warp has registers for the scores of only half a step at a time.
  constexpr int kStep = Shape::kStep, kCols = kKeys && kHead == 128 ? lesser(kStep, 32) : kStep;
  const AttentionProblem& p = launch.p;
  const Work w = launch.tiling.work(p, blockIdx.x);
  if (w.rows <= 0) return;
  typename Shape::Streamed stream(shared_address(dynamic_shared));
  const typename Shape::Own own{shared_address(dynamic_shared) + Shape::Streamed::kBytes};
  auto* statistics =
      reinterpret_cast<ColumnStatistics(*)[kStep / 16]>(dynamic_shared + Shape::kTileBytes);

  auto load_step = [&](const Block& block, int stage) TK_INLINE_LAMBDA {
    if (kKeys) load_statistics<!kIsTuring<T>>(statistics[stage], launch, w, block, kStep);
    stream.fetch(launch, w, !kKeys, block, stage);
  };
  Visits<Rows::kOwns, kForm == Form::kPairs> blocks(launch, w, kStep);
  if (!Shape::kHolds && blocks.more()) {
    own.template for_each_row<Shape::kThreads>([&](int r) {
      const int position = launch.tiling.position(w.row + r),
                head = launch.tiling.head(w, w.row + r);
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        (own + t).load_row(r, side_row(launch, w, kKeys, t, position, head), r < w.rows,
                           p.width(t));
      }
    });
  }
  if (blocks.more()) load_step(*blocks, 0);

  const int row = threadIdx.x / 32 * 16;
  const Rows rows(launch, launch.tiling, w, row);
  uint32_t held[2][1][kHead / 4];
#pragma unroll
  for (int t = 0; t < 2 && Shape::kHolds; ++t)
    rows.hold(held[t][0], side_of(launch, false, t), w.s.q, p.width(t));
  float sums[1][kHead / 2] = {}, value_sums[1][kHead / 2] = {};
  using Runs = cuda::Runs<T, kHead / 2, kStep>;
  typename Runs::Totals totals, value_totals;
  Runs runs(totals), value_runs(value_totals);
  for (int stage = 0; blocks.more(); stage ^= 1) {
    stream.await();
    const Block block = *blocks;
    const bool is_cut = blocks.is_cut();
    blocks.next();
    if (blocks.more()) load_step(*blocks, stage ^ 1);
    const auto streamed = stream.tiles(stage);
#pragma unroll 1
    for (int col = 0; col < kStep; col += kCols) {
      const typename Rows::Step step{block.part(col, kCols), statistics[stage] + col / 16};
      PairsOf<kForm, T, Rows::kOwns, kCols / 2> pairs(p, rows, w, step.block, is_cut);
      float x[1][kCols / 2] = {}, grads[1][kCols / 2] = {};
      if constexpr (Shape::kHolds) {
        multiply(x, held[0], streamed, col), multiply(grads, held[1], streamed + 1, col);
      } else {
        multiply<Rows::kOwns>(x, own, row, streamed, col);
        multiply<Rows::kOwns>(grads, own + 1, row, streamed + 1, col);
      }
      rows.begin(launch, w, step, pairs, x[0]);
      rows.finish(launch, w, step, pairs, x[0], grads[0]);
      if constexpr (Rows::kValues) accumulate(value_sums, x, streamed + 1, col);
      if constexpr (Rows::kAll) {
        const QueryGradient of_queries(streamed);
        of_queries.share(grads[0]);
        accumulate(sums, grads, streamed, col);
        of_queries.add(launch, w, block, own);
      } else {
        accumulate(sums, grads, streamed, col);
      }
    }
    if constexpr (Rows::kValues) value_runs.follow(value_sums[0]);
    runs.follow(sums[0]);
  }
  runs.finish(sums[0]), value_runs.finish(value_sums[0]);
  rows.write(launch, w, sums[0], value_sums[0]);
}

template <class T, int kHead, Form kForm, Pass kPass>
__global__ void __launch_bounds__(BackwardShape<T, kHead, kOwnsIn<kPass>>::kThreads)
    backward_kernel(const __grid_constant__ AttentionLaunch launch) {
  with_few_scores<T, kHead, kForm>(launch, [&](auto scores) TK_INLINE_LAMBDA {
    differentiate<T, kHead, kForm, BackwardRows<T, kPass, decltype(scores)::value>>(launch);
  });
}

template <class T, int kHead, Owns kOwns>
constexpr bool kIsPaired =
    sizeof(T) == 2 && !kIsTuring<T> && kHead >= (kOwns == Owns::kKeys ? 128 : 256);

template <class T, int kHead, Owns kOwns>
using ShapeOf = std::conditional_t<kIsPaired<T, kHead, kOwns>, PairedShape<T, kHead>,
                                   BackwardShape<T, kHead, kOwns>>;

}  // namespace sm80

template <Form kForm, class T, int kHead>
void attention_backward_sm80(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  using namespace sm80;
  constexpr int kKeys = ShapeOf<T, kHead, Owns::kKeys>::kRows;
  const KeySplits<std::conditional_t<kIsTuring<T>, fp16, T>> splits(p, g, kKeys, 0, context);
  auto run = [&](auto pass) {
    constexpr Pass kPass = decltype(pass)::value;
    constexpr Owns kOwns = kOwnsIn<kPass>;
    using Shape = ShapeOf<T, kHead, kOwns>;
    static_assert(Shape::kSharedBytes <= (kIsTuring<T> ? 64 : 99) << 10);
    const AttentionLaunch launch = splits.launch(kOwns, Shape::kRows, p.group(), Shape::kStep);
    void (*kernel)(AttentionLaunch);
    if constexpr (kIsPaired<T, kHead, kOwns>) {
      kernel = paired_backward_kernel<T, kHead, kForm, kOwns>;
    } else {
      kernel = backward_kernel<T, kHead, kForm, kPass>;
    }
    launch_blocks(kernel, launch.tiling.count(), Shape::kThreads, Shape::kSharedBytes, context,
                  launch);
  };
  if constexpr (sizeof(T) == 4) {
    // Unless the keys are so few that they leave most of the GPU idle, where the queries would not.
    const int64_t works = splits.launch(Owns::kKeys, kKeys, 1, 1).tiling.count();
    if (!g.is_deterministic && 2 * works > lesser(p.lse_count() / kKeys, context.multiprocessors)) {
      gpu::fill_with_zeros(g.q.data, p.lse_count() * p.head_size * sizeof(T), context.stream);
      return for_each_pass<Pass::kAll>(run), splits.add(context);
    }
  }
  for_each_pass<Pass::kQueries, Pass::kKeysAndValues>(run);
  splits.add(context);
}

template <int kHead>
void attention_backward_sm75(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  attention_backward_sm80<Form::kPlain, turing, kHead>(p, g, context);
}

}  // namespace torchkeel::cuda

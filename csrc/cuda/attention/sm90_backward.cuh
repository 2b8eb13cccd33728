// Backward attention in fp16 and bf16 on sm_90a.
//
// Scores have the owned side as their rows, so they feed the next products straight from registers,
// and nothing but the inputs passes through shared memory. A step is as wide as registers allow.
#pragma once

#include "cuda/attention/backward_rows.cuh"
#include "cuda/attention/key_splits.cuh"
#include "cuda/attention/sm90_pipeline.cuh"

namespace torchkeel::cuda {
namespace sm90 {

constexpr int step_of(int head, Pass pass) {
  return head == 256 ? 32 : head == 64 || (head == 128 && pass == Pass::kQueries) ? 128 : 64;
}

template <class Sizes, Pass kPass>
using BackwardPipeline =
    Pipeline<Sizes, 2, step_of(Sizes::kHead, kPass), 2, kPass != Pass::kQueries>;

template <class T, class Rows, class Pipeline>
__device__ __forceinline__ void consume_backward(const AttentionLaunch& launch, Pipeline& shared,
                                                 int warp) {
  constexpr int kHead = Pipeline::kHead, kValue = Pipeline::kValue, kStep = Pipeline::kStep;
  typename Pipeline::Position next;
  for (typename Pipeline::OwnPosition own_at;; own_at.advance()) {
    const Work w = shared.take_work(own_at);
    if (w.rows == 0) break;
    const Rows rows(launch, Unfolded{}, w, 16 * warp);
    WarpgroupSums<T, kHead> sums;
    WarpgroupSums<T, kValue> value_sums;
    sums.clear(), value_sums.clear();

    Blocks<Rows::kOwns> blocks(w, kStep, launch.p.group());
    if (!blocks.more()) shared.own_ring.release(own_at);
    while (blocks.more()) {
      WarpgroupSums<T, kStep> scores, grads;
      const auto a = shared.take(next), b = shared.take(next);
      cute::warpgroup_arrive();
      scores.template multiply<kHead>(shared.own_rows(own_at, 0, warp / 4), shared.as_columns(a),
                                      false);
      cute::warpgroup_commit_batch();
      if constexpr (Rows::kScores) {
        grads.template multiply<kValue>(shared.own_rows(own_at, 1, warp / 4), shared.as_columns(b),
                                        false);
        cute::warpgroup_commit_batch();
      }
      const typename Rows::Step step{*blocks, shared.statistics[a.stage]};
      blocks.next();
      cute::warpgroup_wait<Rows::kScores>();
      scores.fence();
      rows.begin(launch, w, step, scores.at);
      scores.fence();
      cute::warpgroup_wait<0>();
      if constexpr (Rows::kScores) grads.fence();
      if (!blocks.more()) shared.own_ring.release(own_at);
      if constexpr (!Rows::kValues) shared.ring.release(b);
      rows.finish(launch, w, step, scores.at, grads.at);

      uint32_t weights[kStep / 4], score_grads[kStep / 4];
      if constexpr (Rows::kValues) pack<T>(weights, scores.at), fence(weights), value_sums.fence();
      if constexpr (Rows::kScores) pack<T>(score_grads, grads.at), fence(score_grads), sums.fence();
      cute::warpgroup_arrive();
      if constexpr (Rows::kValues) value_sums.template multiply<kStep>(weights, shared.as_terms(b));
      if constexpr (Rows::kScores) sums.template multiply<kStep>(score_grads, shared.as_terms(a));
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      if constexpr (Rows::kValues) value_sums.fence(), shared.ring.release(b);
      if constexpr (Rows::kScores) sums.fence();
      shared.ring.release(a);
    }
    rows.template write<T>(launch, w, sums.at, value_sums.at);
  }
}

template <class T, Pass kPass, class Pipeline>
__global__ void __launch_bounds__(Pipeline::kThreads, 1)
    backward_kernel(const __grid_constant__ AttentionLaunch launch,
                    const __grid_constant__ AttentionMaps maps) {
  auto& shared = shared_storage<Pipeline>();
  shared.template run<false>(launch, maps, [&](int warp) TK_INLINE_LAMBDA {
    with_plainness(launch, [&](auto plain) TK_INLINE_LAMBDA {
      consume_backward<T, BackwardRows<kPass, decltype(plain)::value>>(launch, shared, warp);
    });
  });
}

template <class T, class Sizes>
void backward(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  const KeySplits splits(p, BackwardPipeline<Sizes, Pass::kKeys>::kRows, context);
  AttentionGradients parts = g;
  parts.k = splits.parts_of(g.k, p.head_size, p, context);
  parts.v = splits.parts_of(g.v, p.value_size, p, context);
  for_each_pass<Sizes::kHead>([&](auto pass) {
    constexpr Pass kPass = decltype(pass)::value;
    using Pipeline = BackwardPipeline<Sizes, kPass>;
    launch<Pipeline>(backward_kernel<T, kPass, Pipeline>, p, parts,
                     kPass == Pass::kQueries ? 1 : splits.count(), context);
  });
  if (splits.count() > 1) add_splits<T>(p, parts, g, splits.count(), context);
}

}  // namespace sm90

template <class T, int kHead>
void attention_backward_sm90(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  sm90::with_widths<kHead>(p,
                           [&](auto sizes) { sm90::backward<T, decltype(sizes)>(p, g, context); });
}

}  // namespace torchkeel::cuda

// Forward attention in fp16 and bf16 on sm_90a, over adjacent rows or pages.
//
// Exponentials take about half as long as the products, so the two must overlap. A warpgroup issues
// the scores of one step together with the output of the step before, and computes the softmax
// while the latter runs. Warpgroups also take turns to issue, so that one's softmax meets another's
// products.
#pragma once

#include "cuda/attention/sm90_pipeline.cuh"

namespace torchkeel::cuda {
namespace sm90 {

template <int kHead>
using ForwardPipeline = Pipeline<kHead, 2, kHead <= 128 ? 128 : 64, 1, false>;

template <int kGroups>
class Turns {
 public:
  __device__ explicit Turns(int group) : mine_(1 + group), next_(1 + (group + 1) % kGroups) {
    if (group == kGroups - 1) pass();
  }

  __device__ void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(mine_) : "memory"); }
  __device__ void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(next_) : "memory"); }

  // Takes up the last pass, so that the block ends with no barrier half reached.
  __device__ ~Turns() {
    if (mine_ == 1) wait();
  }

 private:
  int mine_, next_;
};

template <class T, class Pipeline>
__device__ __forceinline__ void consume_forward(const AttentionLaunch& launch, Pipeline& shared,
                                                int warp) {
  constexpr int kHead = Pipeline::kHead, kStep = Pipeline::kStep;
  const Turns<Pipeline::kGroups> turns(warp / 4);
  const auto queries = shared.own_rows(0, warp / 4);
  typename Pipeline::Position next;
  for (RingPosition<1> own_at;; own_at.advance()) {
    shared.own_ring.wait_filled(own_at);
    const Work w = read_for_warp(shared.work);
    if (w.rows == 0) break;
    ForwardRows rows(launch.tiling, w, 16 * warp);
    WarpgroupSums<T, kHead> sums;
    sums.clear();

    if (w.begin < w.end) {
      WarpgroupSums<T, kStep> scores;
      uint32_t weights[kStep / 4];
      auto issue_scores = [&](auto keys) TK_INLINE_LAMBDA {
        cute::warpgroup_arrive();
        scores.template multiply<kHead>(queries, shared.as_columns(keys), false);
        cute::warpgroup_commit_batch();
      };
      auto issue_sums = [&](auto values) TK_INLINE_LAMBDA {
        fence(weights), sums.fence();
        cute::warpgroup_arrive();
        sums.template multiply<kStep>(weights, shared.as_terms(values));
        cute::warpgroup_commit_batch();
      };
      auto weigh = [&](auto keys, int first) TK_INLINE_LAMBDA {
        scores.fence();
        shared.ring.release(keys);
        if (first + kStep >= w.end) shared.own_ring.release(own_at);
        rows.weigh(launch, w, first, scores.at);
      };

      auto keys = shared.take(next);
      issue_scores(keys);
      cute::warpgroup_wait<0>();
      weigh(keys, w.begin);
      pack<T>(weights, scores.at);
      for (int first = w.begin + kStep; first < w.end; first += kStep) {
        const auto values = shared.take(next);
        keys = shared.take(next);
        turns.wait();
        issue_scores(keys);
        issue_sums(values);
        turns.pass();
        cute::warpgroup_wait<1>();
        weigh(keys, first);
        scores.fence();
        cute::warpgroup_wait<0>();
        fence(weights), sums.fence();
        shared.ring.release(values);
        pack<T>(weights, scores.at);
        rows.correct(sums.at);
      }
      const auto values = shared.take(next);
      issue_sums(values);
      cute::warpgroup_wait<0>();
      sums.fence();
      shared.ring.release(values);
    } else {
      shared.own_ring.release(own_at);
    }
    rows.template finish<T, false>(launch, w, sums.at);
  }
}

template <class T, int kHead, Family kFamily>
__global__ void __launch_bounds__(ForwardPipeline<kHead>::kThreads, 1)
    forward_kernel(const __grid_constant__ AttentionLaunch launch,
                   const __grid_constant__ AttentionMaps maps) {
  auto& shared = shared_storage<ForwardPipeline<kHead>>();
  shared.template run<kFamily == Family::kPrefill>(
      launch, maps, [&](int warp) { consume_forward<T>(launch, shared, warp); });
}

}  // namespace sm90

template <Family kFamily, class T, int kHead>
void attention_sm90(const AttentionProblem& p, const Context& context) {
  sm90::launch<sm90::ForwardPipeline<kHead>>(sm90::forward_kernel<T, kHead, kFamily>, p, {},
                                             nullptr, context);
}

}  // namespace torchkeel::cuda

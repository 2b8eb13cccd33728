// Forward attention in fp16 and bf16 on sm_90a, over adjacent rows or pages.
//
// Exponentials and products run on different units, and must overlap. From head size 128 on, the
// products take longer, and two warpgroups keep the tensor cores busy by an exact order of work. At
// 64 the exponentials take as long, and a tile's start and end weigh twice as much. There it is
// faster to have more warpgroups, each doing one thing at a time, and to let them drift apart.
#pragma once

#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm90_pipeline.cuh"

namespace torchkeel::cuda {
namespace sm90 {

// One warpgroup's part in one tile: the rows from 64 * group on.
template <class T, class Pipeline>
struct ForwardTile {
  static constexpr int kHead = Pipeline::kHead, kStep = Pipeline::kStep;
  using Position = typename Pipeline::Position;

  const AttentionLaunch& launch;
  Pipeline& shared;
  const Work& w;
  const typename Pipeline::OwnPosition own_at;
  const int group, warp;  // the latter within its warpgroup
  ForwardRows rows{Unfolded{}, w, 64 * group + 16 * warp};
  WarpgroupSums<T, Pipeline::kValue> sums{};

  __device__ __forceinline__ void issue_scores(WarpgroupSums<T, kStep>& scores, Position keys) {
    cute::warpgroup_arrive();
    scores.template multiply<kHead>(shared.own_rows(own_at, 0, group), shared.as_columns(keys),
                                    false);
    cute::warpgroup_commit_batch();
  }

  // Once the scores of a block are there. `last` if no more will be asked for.
  __device__ __forceinline__ void weigh(WarpgroupSums<T, kStep>& scores, Position keys,
                                        const Block& block, bool last) {
    scores.fence();
    shared.ring.release(keys);
    if (last) shared.own_ring.release(own_at);
    rows.weigh(launch, w, block, scores.at);
  }

  __device__ __forceinline__ void issue_sums(uint32_t (&weights)[kStep / 4], Position values) {
    fence(weights), sums.fence();
    cute::warpgroup_arrive();
    sums.template multiply<kStep>(weights, shared.as_terms(values));
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void await_sums(uint32_t (&weights)[kStep / 4], Position values) {
    cute::warpgroup_wait<0>();
    fence(weights), sums.fence();
    shared.ring.release(values);
  }

  __device__ __forceinline__ void finish() { rows.template finish<T>(launch, w, sums.at); }
};

// A warpgroup issues the scores of one step together with the output of the step before, and
// computes the softmax while the latter runs. The two also take turns to issue, so that one's
// softmax meets the other's products.
template <class T, class Pipeline>
class InTurns {
  static_assert(Pipeline::kGroups == 2);
  static constexpr int kStep = Pipeline::kStep;

 public:
  __device__ explicit InTurns(int group) : group_(group) {
    if (group == 1) pass_turn();
  }

  // Takes up the last pass, so that the block ends with no barrier half reached.
  __device__ ~InTurns() {
    if (group_ == 0) await_turn();
  }

  __device__ int next_group() const { return group_; }

  __device__ __forceinline__ void run(ForwardTile<T, Pipeline>& tile) {
    Pipeline& shared = tile.shared;
    Blocks blocks(tile.w, kStep);
    auto is_last = [&] { return blocks.first_after(1) >= tile.w.end; };
    if (blocks.more()) {
      WarpgroupSums<T, kStep> scores;
      uint32_t weights[kStep / 4];
      auto keys = shared.take(next_);
      tile.issue_scores(scores, keys);
      cute::warpgroup_wait<0>();
      tile.weigh(scores, keys, *blocks, is_last());
      pack<T>(weights, scores.at);
      for (blocks.next(); blocks.more(); blocks.next()) {
        const auto values = shared.take(next_);
        keys = shared.take(next_);
        await_turn();
        tile.issue_scores(scores, keys);
        tile.issue_sums(weights, values);
        pass_turn();
        cute::warpgroup_wait<1>();
        tile.weigh(scores, keys, *blocks, is_last());
        scores.fence();
        tile.await_sums(weights, values);
        pack<T>(weights, scores.at);
        tile.rows.correct(tile.sums.at);
      }
      const auto values = shared.take(next_);
      tile.issue_sums(weights, values);
      tile.await_sums(weights, values);
    } else {
      shared.own_ring.release(tile.own_at);
    }
    tile.finish();
  }

 private:
  __device__ void await_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory"); }
  __device__ void pass_turn() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group_) : "memory"); }

  const int group_;
  typename Pipeline::Position next_;
};

// A warpgroup passes over the keys that its own rows don't see. Under a causal mask that leaves a
// tile's first rows least to do, so it takes other rows in each tile.
template <class T, class Pipeline>
class Drifting {
  static constexpr int kStep = Pipeline::kStep;

 public:
  __device__ explicit Drifting(int group) : group_(group) {}

  __device__ int next_group() { return group_ = group_ + 1 == Pipeline::kGroups ? 0 : group_ + 1; }

  __device__ __forceinline__ void run(ForwardTile<T, Pipeline>& tile) {
    const Work& w = tile.w;
    const int row = 64 * group_, last = lesser(row + 64, w.rows) - 1;
    const Range seen = row < w.rows ? w.seen_by_any(w.row + row, w.row + last) : Range{0, 0};
    Blocks blocks(w, kStep);
    const int begin = lesser(seen.begin, seen.end);
    for (; blocks->first + kStep <= begin; blocks.next()) skip(tile.shared);
    if (blocks->first < seen.end) {
#pragma unroll 1
      for (; blocks->first < seen.end; blocks.next()) {
        step(tile, *blocks, blocks.first_after(1) >= seen.end);
      }
    } else {
      tile.shared.own_ring.release(tile.own_at);
    }
    tile.finish();
    for (; blocks.more(); blocks.next()) skip(tile.shared);
  }

 private:
  __device__ __forceinline__ void skip(Pipeline& shared) {
    shared.ring.release(shared.take(next_));
    shared.ring.release(shared.take(next_));
  }

  __device__ __forceinline__ void step(ForwardTile<T, Pipeline>& tile, const Block& block,
                                       bool is_last) {
    WarpgroupSums<T, kStep> scores;
    uint32_t weights[kStep / 4];
    const auto keys = tile.shared.take(next_);
    tile.issue_scores(scores, keys);
    const auto values = tile.shared.take(next_);
    cute::warpgroup_wait<0>();
    tile.weigh(scores, keys, block, is_last);
    pack<T>(weights, scores.at);
    tile.rows.correct(tile.sums.at);
    tile.issue_sums(weights, values);
    tile.await_sums(weights, values);
  }

  int group_;
  typename Pipeline::Position next_;
};

template <class T, class Pipeline, Family kFamily>
__global__ void __launch_bounds__(Pipeline::kThreads, Pipeline::kResident)
    forward_kernel(const __grid_constant__ AttentionLaunch launch,
                   const __grid_constant__ AttentionMaps maps) {
  auto& shared = shared_storage<Pipeline>();
  shared.template run<kFamily == Family::kPrefill>(launch, maps, [&](int warp) TK_INLINE_LAMBDA {
    std::conditional_t<Pipeline::kHead == 64, Drifting<T, Pipeline>, InTurns<T, Pipeline>> order(
        warp / 4);
    for (typename Pipeline::OwnPosition own_at;; own_at.advance()) {
      const Work w = shared.take_work(own_at);
      if (w.rows == 0) break;
      ForwardTile<T, Pipeline> tile{launch, shared, w, own_at, order.next_group(), warp % 4};
      order.run(tile);
    }
  });
}

template <class T, Family kFamily, class Sizes, int kGroups, int kStep, int kResident = 1>
void forward(const AttentionProblem& p, const Context& context) {
  using P = Pipeline<Sizes, kGroups, kStep, 1, false, kResident>;
  launch<P>(forward_kernel<T, P, kFamily>, p, {}, 1, context);
}

}  // namespace sm90

template <Family kFamily, class T, int kHead>
void attention_sm90(const AttentionProblem& p, const Context& context) {
  if constexpr (kHead > 64) {
    sm90::with_widths<kHead>(p, [&](auto sizes) {
      using Sizes = decltype(sizes);
      sm90::forward<T, kFamily, Sizes, 2, Sizes::kValue == 128 ? 128 : 64>(p, context);
    });
  } else if (mean_queries(p) > 384 && p.lse_count() >= 256 * context.multiprocessors) {
    // Where tiles of 256 rows are mostly full, and enough to go round.
    sm90::forward<T, kFamily, sm90::Widths<kHead>, 4, 64>(p, context);
  } else {
    sm90::forward<T, kFamily, sm90::Widths<kHead>, 2, 64, 2>(p, context);
  }
}

}  // namespace torchkeel::cuda

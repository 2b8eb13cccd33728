// Forward attention in fp16 and bf16 on sm_90a.
//
// Exponentials and products run on different units, and must overlap. Past head size 64, the
// products take longer, and two warpgroups keep the tensor cores busy by an exact order of work. At
// 64 the exponentials take as long, and a tile's start and end weigh twice as much. There it is
// faster to have more warpgroups, each doing one thing at a time, and to let them drift apart.
#pragma once

#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm90_launch.cuh"

namespace torchkeel::cuda {
namespace sm90 {

template <class Sizes, Form kForm_, int kGroups_, int kStep_, int kResident_ = 1, int kVariant = 0>
struct ForwardShape : Sizes {
  static constexpr Form kForm = kForm_;
  static constexpr Owns kOwns = Owns::kQueries;
  static constexpr int kGroups = kGroups_, kStep = kStep_, kResident = kResident_;
  static constexpr int kOwnTensors = 1, kScratchBytes = 0;
  static constexpr bool kIsTight = false;
  // Small heads leave room to load the next tile's rows early.
  static constexpr int kOwnStages = Sizes::kHead == 64 ? 2 : 1;
  // Queries in registers leave that room too, and spare a third of their product's reads.
  static constexpr bool kHoldsQueries =
      Sizes::kHead == 128 && kForm != Form::kPairs && kVariant == 0;
};

// One warpgroup's part in one tile.
template <class T, class P>
struct ForwardTile {
  static constexpr int kStep = P::kStep, kColumns = P::kColumns / P::kSlices;
  static constexpr bool kCached = P::kForm == Form::kCache;
  using Position = typename P::Position;
  using Scores = WarpgroupSums<T, kStep>;
  using Pairs = PairsOf<P::kForm, T, Owns::kQueries, kStep / 2, true>;

  const AttentionLaunch& launch;
  P& shared;
  const Work& w;
  const typename P::OwnPosition own_at;
  const int group, warp;  // the latter within its warpgroup
  ForwardRows<T> rows{tiling(), w, first_row() + 16 * warp};
  WarpgroupSums<T, kColumns> sums{};
  uint32_t queries[P::kHoldsQueries ? P::kTerms / 4 : 1];

  __device__ __forceinline__ std::conditional_t<kCached, const Tiling&, Unfolded> tiling() const {
    if constexpr (kCached) {
      return launch.tiling;
    } else {
      return Unfolded{};
    }
  }

  __device__ __forceinline__ int first_row() const { return 64 * (group / P::kSlices); }
  __device__ __forceinline__ int first_column() const { return group % P::kSlices * kColumns; }

  __device__ __forceinline__ void begin() {
    if constexpr (P::kHoldsQueries) {
      const sm80::SharedTile<T, P::kRows, P::kHead> tile{
          shared_address(shared.own_tensor(own_at, 0))};
#pragma unroll
      for (int i = 0; i < P::kTerms / 4; i += 4) {
        tile.load_left(reinterpret_cast<uint32_t (&)[4]>(queries[i]), first_row() + 16 * warp,
                       i / 2);
      }
      fence(queries);
      shared.own_ring.release(own_at);
    }
  }

  __device__ __forceinline__ void issue_scores(Scores& scores, Position keys) {
    begin_batch();
    if constexpr (P::kHoldsQueries) {
      scores.template multiply<P::kTerms>(queries, shared.as_columns(keys), false);
    } else {
      scores.template multiply<P::kTerms>(shared.own_rows(own_at, 0, group / P::kSlices),
                                          shared.as_columns(keys), false);
    }
    end_batch();
  }

  __device__ __forceinline__ Pairs fetch_pairs(const typename P::Blocks& blocks) const {
    return Pairs(launch.p, rows, w, *blocks, blocks.is_cut());
  }

  // Once the scores of a block are there. `last` if no more will be asked for.
  __device__ __forceinline__ void weigh(Scores& scores, Position keys, const Block& block,
                                        Pairs& pairs, bool last) {
    scores.fence();
    shared.ring.release(keys);
    if (last && !P::kHoldsQueries) shared.own_ring.release(own_at);
    rows.weigh(launch, w, block, pairs, scores.at);
  }

  __device__ __forceinline__ void issue_sums(uint32_t (&weights)[kStep / 4], Position values) {
    fence(weights), sums.fence();
    begin_batch();
    sums.template multiply<kStep>(weights, shared.as_terms(values, first_column()));
    end_batch();
  }

  __device__ __forceinline__ void await_sums(uint32_t (&weights)[kStep / 4], Position values) {
    await_batches<0>();
    fence(weights), sums.fence();
    shared.ring.release(values);
  }

  __device__ __forceinline__ void finish() {
    rows.template finish<kCached>(launch, w, {first_column(), launch.p.value_size}, sums.at);
  }
};

// A warpgroup issues the scores of one step together with the output of the step before, and
// computes the softmax while the latter runs.
template <class T, class P>
class InTurns {
  static_assert(P::kGroups == 2);
  static constexpr int kStep = P::kStep;

 public:
  __device__ explicit InTurns(int group) : group_(group), turns_(group) {}

  __device__ int next_group() const { return group_; }

  __device__ __forceinline__ void run(ForwardTile<T, P>& tile) {
    P& shared = tile.shared;
    typename P::Blocks blocks(tile.launch, tile.w, kStep);
    auto is_last = [&] { return blocks.first_after(1) >= tile.w.end; };
    if (blocks.more()) {
      WarpgroupSums<T, kStep> scores;
      uint32_t weights[kStep / 4];
      tile.begin();
      auto keys = shared.take(next_);
      tile.issue_scores(scores, keys);
      auto first_pairs = tile.fetch_pairs(blocks);
      await_batches<0>();
      tile.weigh(scores, keys, *blocks, first_pairs, is_last());
      pack<T>(weights, scores.at);
      for (blocks.next(); blocks.more(); blocks.next()) {
        auto pairs = tile.fetch_pairs(blocks);
        const auto values = shared.take(next_);
        keys = shared.take(next_);
        turns_.await();
        tile.issue_scores(scores, keys);
        tile.issue_sums(weights, values);
        turns_.pass();
        await_batches<1>();
        tile.weigh(scores, keys, *blocks, pairs, is_last());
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
  const int group_;
  const Turns turns_;
  typename P::Position next_;
};

// A warpgroup passes over the keys that its own rows don't see. Under a causal mask that leaves a
// tile's first rows least to do, so it takes other rows in each tile.
template <class T, class P>
class Drifting {
  static constexpr int kStep = P::kStep;

 public:
  __device__ explicit Drifting(int group) : group_(group) {}

  __device__ int next_group() { return group_ = group_ + 1 == P::kGroups ? 0 : group_ + 1; }

  __device__ __forceinline__ void run(ForwardTile<T, P>& tile) {
    const Work& w = tile.w;
    auto position = [&](int row) { return tile.tiling().position(w.row + row); };
    const int row = 64 * group_, last = lesser(row + 64, w.rows) - 1;
    const Range seen = row < w.rows ? w.seen_by_any(position(row), position(last)) : Range{0, 0};
    typename P::Blocks blocks(tile.launch, w, kStep);
    const int begin = lesser(seen.begin, seen.end);
    for (; blocks->first + kStep <= begin; blocks.next()) skip(tile.shared);
    bool was_last = false;
#pragma unroll 1
    for (; blocks->first < seen.end; blocks.next()) {
      step(tile, blocks, was_last = blocks.first_after(1) >= seen.end);
    }
    if (!was_last) tile.shared.own_ring.release(tile.own_at);
    tile.finish();
    for (; blocks.more(); blocks.next()) skip(tile.shared);
  }

 private:
  __device__ __forceinline__ void skip(P& shared) {
    shared.ring.release(shared.take(next_));
    shared.ring.release(shared.take(next_));
  }

  __device__ __forceinline__ void step(ForwardTile<T, P>& tile, const typename P::Blocks& blocks,
                                       bool is_last) {
    WarpgroupSums<T, kStep> scores;
    uint32_t weights[kStep / 4];
    auto pairs = tile.fetch_pairs(blocks);
    const auto keys = tile.shared.take(next_);
    tile.issue_scores(scores, keys);
    const auto values = tile.shared.take(next_);
    await_batches<0>();
    tile.weigh(scores, keys, *blocks, pairs, is_last);
    pack<T>(weights, scores.at);
    tile.rows.correct(tile.sums.at);
    tile.issue_sums(weights, values);
    tile.await_sums(weights, values);
  }

  int group_;
  typename P::Position next_;
};

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, P::kResident)
    forward_kernel(const __grid_constant__ AttentionLaunch launch,
                   const __grid_constant__ AttentionMaps maps) {
  run<P>(launch, maps, [&](P& shared, int warp) TK_INLINE_LAMBDA {
    std::conditional_t<P::kHead == 64 && P::kStep == 64, Drifting<T, P>, InTurns<T, P>> order(warp /
                                                                                              4);
    for (typename P::OwnPosition own_at;; own_at.advance()) {
      const Work w = shared.take_work(own_at);
      if (w.rows == 0) break;
      ForwardTile<T, P> tile{launch, shared, w, own_at, order.next_group(), warp % 4};
      order.run(tile);
    }
  });
}

template <class T, class Shape>
void forward(const AttentionProblem& p, const Context& context) {
  using P = Pipeline<Shape>;
  const bool folds = P::kForm == Form::kCache && reads_a_cache(p);
  const Splits splits(
      p, {P::kRows, folds ? p.group() : 1, P::kStep, P::kResident * context.multiprocessors, 128},
      folds ? p.splits : 1, context);
  start<P>(forward_kernel<T, P>, AttentionLaunch(p, splits), splits.works, context);
  splits.merge(p, context);
}

}  // namespace sm90

template <Form kForm, class T, int kHead>
void attention_sm90(const AttentionProblem& p, const Context& context) {
  using namespace sm90;
  if constexpr (kHead == 128 && kForm == Form::kPlain) {
    if (variant("NOHOLD"))
      return forward<T, ForwardShape<Widths<128>, kForm, 2, 128, 1, 1>>(p, context);
    if (p.widest() <= 80) return forward<T, ForwardShape<Widths<80>, kForm, 2, 128>>(p, context);
    if (p.widest() <= 96) return forward<T, ForwardShape<Widths<96>, kForm, 2, 128>>(p, context);
  }
  if constexpr (kHead > 64 || kForm == Form::kPairs) {
    with_widths<kHead, kForm>(p, [&](auto sizes) {
      using Sizes = decltype(sizes);
      forward<T, ForwardShape<Sizes, kForm, 2, Sizes::kValue <= 128 ? 128 : 64 / Sizes::kSlices>>(
          p, context);
    });
  } else if (mean_queries(p) > 384 && p.lse_count() >= 256 * context.multiprocessors) {
    // Where tiles of 256 rows are mostly full, and enough to go round.
    forward<T, ForwardShape<Widths<kHead>, kForm, 4, 64>>(p, context);
  } else {
    forward<T, ForwardShape<Widths<kHead>, kForm, 2, 64, 2>>(p, context);
  }
}

}  // namespace torchkeel::cuda

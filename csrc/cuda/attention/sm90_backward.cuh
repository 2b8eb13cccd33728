// Backward attention in fp16 and bf16 on sm_90a.
//
// Scores have the owned side as their rows, so they feed the next products straight from registers.
// A step is as wide as registers allow. In the one pass that makes all gradients, the gradient of q
// sums over the keys of both warpgroups, which therefore share their scores' in shared memory.
#pragma once

#include "cuda/attention/key_splits.cuh"
#include "cuda/attention/sm90_paired_backward.cuh"
#include "cuda/attention/sm90_query_sums.cuh"

namespace torchkeel::cuda {
namespace sm90 {

template <class Sizes, Form kForm_, Pass kPass_, bool kIsOrdered_ = false>
struct BackwardShape : Sizes {
  static constexpr Form kForm = kForm_;
  static constexpr Operands kOperands = Operands::kStored;
  static constexpr Pass kPass = kPass_;
  static constexpr Owns kOwns = kOwnsIn<kPass>;
  static constexpr bool kAll = kPass == Pass::kAll, kIsPlain = kForm == Form::kPlain;
  static constexpr int kGroups = 2, kResident = 1, kOwnTensors = 2;
  static constexpr bool kHoldsOwn = false, kStagesOutput = false, kIsOrdered = kIsOrdered_;
  // With fewer registers than all that the loaders can spare, ptxas would serialise the products.
  static constexpr bool kIsTight = kAll;
  static constexpr bool kHasLongSteps =
      Sizes::kHead == 64 ? kIsPlain || kAll
                         : kIsPlain && Sizes::kHead == 128 && kPass == Pass::kQueries;
  static constexpr int kStep = Sizes::kHead == 256 ? 32 : kHasLongSteps ? 128 : 64;
  // These two are as measured on Hopper.
  static constexpr bool kTurns = kAll || Sizes::kHead == 128,
                        kStagesSums = kAll && Sizes::kHead == 128;
  static constexpr int kOwnStages = Sizes::kHead == 64 && (kIsPlain || !kAll) ? 2 : 1;
  // The gradients of two steps' scores, and a stage for each warp's share of q's.
  static constexpr int kStepBytes = 128 * kStep * 2;
  static constexpr int kScratchBytes = (kAll ? 2 * kStepBytes : 0) +
                                       (kStagesSums ? 8 * kSumStageBytes : 0) +
                                       kBiasBytes<kForm, kOwns, kStep>;
};

// A step's gradient of q has two squares of 64, side by side or one above the other. Each warpgroup
// finds one, a step late. Then the other has long shared its scores, and the square can be added to
// its sums while the step's own products run.
//
// Turns order all this. A warpgroup passes its turn only once its square is finished, so the other
// may then overwrite those scores. The fence of an `add` also serves the scores that were shared
// before it, and a whole round of turns lies between that and their product.
template <class T, class P>
class QueryGradient {
  static constexpr int kChunkBytes = P::kRows * kChunkBytesPerRow;
  static constexpr bool kSideBySide = P::kHead == 128;

 public:
  __device__ QueryGradient(P& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void share(const uint32_t (&score_grads)[P::kStep / 4]) {
    const uint32_t rows = shared_address(scores(parity_ ^ 1)) + 16 * warp_ * kChunkBytesPerRow;
#pragma unroll
    for (int i = 0; i < P::kStep / 16; ++i)
      stage_square(rows + i / 4 * kChunkBytes, i % 4, score_grads + 4 * i);
  }

  // These two are for the step that `follow` was last told of. With none, nothing is added.
  __device__ __forceinline__ void issue(WarpgroupSums<T, 64>& sums,
                                        typename P::OwnPosition own_at) const {
    using Operand = SharedOperand<false, P::kRows>;
    begin_batch();
    sums.template multiply<P::kRows>(
        Operand(scores(parity_) + (kSideBySide ? 0 : group()) * kChunkBytes),
        Operand(shared_.own_tensor(own_at, 0) + (kSideBySide ? group() : 0) * kChunkBytes), false);
    end_batch();
  }

  __device__ __forceinline__ void add(const AttentionLaunch& launch, WarpgroupSums<T, 64>& sums) {
    sums.fence();
    add_query_sums<P::kStagesSums>(
        launch, chunk(), index_, count_, sums.at,
        shared_address(shared_.scratch()) + 2 * P::kStepBytes + warp_ * kSumStageBytes);
    count_ = 0;
  }

  // Before `add` come `pass_order` and then this. The former also follows a tile's last.
  __device__ __forceinline__ void await_order(const AttentionLaunch& launch, const Work& w) const {
    if constexpr (P::kIsOrdered) order_.await(launch, chunk(), index_, count_, w.row / P::kRows);
  }

  __device__ __forceinline__ void pass_order(const AttentionLaunch& launch) {
    if constexpr (P::kIsOrdered) order_.pass(launch, chunk(), index_, count_);
  }

  __device__ __forceinline__ void follow(const AttentionProblem& p, const Work& w,
                                         const Block& block) {
    const int first = block.first + 16 * (kSideBySide ? warp_ % 4 : warp_);
    index_ = p.lse_index(w.s, first, block.head), count_ = w.end - first, parity_ ^= 1;
  }

 private:
  __device__ int group() const { return warp_ / 4; }
  __device__ int chunk() const { return kSideBySide ? group() : 0; }
  __device__ char* scores(int parity) const { return shared_.scratch() + parity * P::kStepBytes; }

  P& shared_;
  const int warp_;
  int parity_ = 0, count_ = 0;
  uint32_t index_ = 0;  // the sums of more rows would not fit in memory
  SumOrder order_;
};

struct NoTurns {
  __device__ explicit NoTurns(int) {}
  __device__ void await() const {}
  __device__ void pass() const {}
};

template <class T, class Rows, class P>
__device__ __forceinline__ void consume_backward(const AttentionLaunch& launch, P& shared,
                                                 int warp) {
  constexpr int kStep = P::kStep;
  const std::conditional_t<P::kTurns, Turns, NoTurns> turns(warp / 4);
  QueryGradient<T, P> of_queries(shared, warp);
  typename P::Position next;
  for (typename P::OwnPosition own_at;; own_at.advance()) {
    const Work w = shared.take_work(own_at);
    if (w.rows == 0) break;
    const Rows rows(launch, Unfolded{}, w, 16 * warp);
    WarpgroupSums<T, P::kTerms> sums;
    WarpgroupSums<T, P::kColumns> value_sums;
    sums.clear(), value_sums.clear();

    Steps<T, P> steps(launch, shared, w, warp);
    const auto& blocks = steps.blocks;
    if (!blocks.more()) shared.own_ring.release(own_at);
    while (blocks.more()) {
      const Block block = *blocks;
      WarpgroupSums<T, kStep> scores, grads;
      const auto a = shared.take(next), b = shared.take(next);
      const Subtraction subtraction;
      turns.await();
      begin_batch();
      scores.template multiply<P::kTerms>(shared.own_rows(own_at, 0, warp / 4),
                                          shared.as_columns(a), false);
      if constexpr (Rows::kIsReduced) subtraction.issue(scores.at, shared.subtrahends[a.stage]);
      end_batch();
      grads.template multiply<P::kColumns>(shared.own_rows(own_at, 1, warp / 4),
                                           shared.as_columns(b), false);
      if constexpr (Rows::kIsReduced) subtraction.issue(grads.at, shared.subtrahends[b.stage]);
      end_batch();
      turns.pass();
      const auto pairs = steps.take(rows);
      const typename Rows::Step step{block, shared.statistics[P::kOwnsKeys ? a.stage : 0]};
      await_batches<1>();
      scores.fence();
      rows.begin(launch, w, step, pairs, scores.at);
      scores.fence();
      await_batches<0>();
      grads.fence();
      if (!P::kAll && !blocks.more()) shared.own_ring.release(own_at);
      if constexpr (!Rows::kValues) shared.ring.release(b);
      rows.finish(launch, w, step, pairs, scores.at, grads.at);

      uint32_t weights[kStep / 4], score_grads[kStep / 4];
      if constexpr (Rows::kValues) pack<T>(weights, scores.at), fence(weights), value_sums.fence();
      pack<T>(score_grads, grads.at), fence(score_grads), sums.fence();
      if constexpr (P::kAll) of_queries.share(score_grads), of_queries.pass_order(launch);
      turns.await();
      WarpgroupSums<T, 64> query_sums;
      if constexpr (P::kAll) of_queries.issue(query_sums, own_at);
      begin_batch();
      if constexpr (Rows::kValues) value_sums.template multiply<kStep>(weights, shared.as_terms(b));
      sums.template multiply<kStep>(score_grads, shared.as_terms(a));
      end_batch();
      if constexpr (P::kAll) of_queries.await_order(launch, w), await_batches<1>();
      turns.pass();
      if constexpr (P::kAll)
        of_queries.add(launch, query_sums), of_queries.follow(launch.p, w, block);
      await_batches<0>();
      if constexpr (Rows::kValues) value_sums.fence(), shared.ring.release(b);
      sums.fence();
      shared.ring.release(a);
    }
    if (P::kAll && w.streams()) {
      WarpgroupSums<T, 64> query_sums;
      turns.await(), turns.pass();
      turns.await();
      of_queries.issue(query_sums, own_at);
      await_batches<0>();
      turns.pass();
      shared.own_ring.release(own_at);
      of_queries.pass_order(launch), of_queries.await_order(launch, w);
      of_queries.add(launch, query_sums);
    }
    rows.write(launch, w, sums.at, value_sums.at);
    of_queries.pass_order(launch);
  }
  if constexpr (P::kStagesSums) await_stage();
}

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    backward_kernel(const __grid_constant__ AttentionLaunch launch,
                    const __grid_constant__ AttentionMaps maps) {
  run<T, P>(launch, maps, [&](P& shared, int warp) TK_INLINE_LAMBDA {
    with_scores<T, P::kHead, P::kForm, P::kOwnsKeys>(launch, [&](auto scores) TK_INLINE_LAMBDA {
      consume_backward<T, BackwardRows<T, P::kPass, decltype(scores)::value>>(launch, shared, warp);
    });
  });
}

template <class T, class Shape>
void run_pass(const KeySplits<T>& splits, const Context& context) {
  using P = Pipeline<Shape>;
  AttentionLaunch launch = splits.launch(P::kOwns, P::kRows, 1, P::kStep);
  if constexpr (P::kAll) launch.query_sums = zeroed_query_sums(launch.p, P::kIsOrdered, context);
  if constexpr (P::kIsOrdered) launch.tiling.align_blocks();
  start<P>(backward_kernel<T, P>, launch, launch.tiling.count(), context);
  if constexpr (P::kAll) round_query_sums<T, P::kStagesSums>(launch, context);
}

// Gives false where two passes are better.
template <class T, class Sizes, Form kForm>
bool in_one_pass(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  constexpr bool kOrders = kForm == Form::kPlain && Sizes::kHead == 128;
  // Clearing and rounding the sums of q's gradient takes as long as two products with several
  // hundred keys, and waiting for one's turn with more.
  const double seen = mean_seen(p);
  if (g.is_deterministic ? !kOrders || p.left < kMostRows || seen < 2000 : seen < 400) return false;
  // Under a mask, tiles drift apart among the heads of a group, whose sums then leave L2. Small
  // heads are shared out sooner instead.
  if (p.mask && Sizes::kHead == 128 && p.group() > 1) return false;
  // Too few tiles would share out their queries, and one's first would wait for another's last.
  if (g.is_deterministic && KeySplits<T>::wanted(p, 128, context) > 1) return false;
  const KeySplits<T> splits(p, g, 128, (p.mask ? 32 : 8) * Sizes::kHead, context);
  if (!g.is_deterministic) {
    run_pass<T, BackwardShape<Sizes, kForm, Pass::kAll>>(splits, context);
  } else if constexpr (kOrders) {
    run_pass<T, BackwardShape<Sizes, kForm, Pass::kAll, true>>(splits, context);
  }
  return splits.add(context), true;
}

template <class T, class Sizes, Form kForm>
void backward(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  // Wider heads leave no registers for it.
  if constexpr (Sizes::kHead <= 128) {
    if (in_one_pass<T, Sizes, kForm>(p, g, context)) return;
  }
  constexpr bool kIsPaired = Sizes::kHead > 128;
  // A mask makes tiles unequal, and the longest may come last.
  const KeySplits<T> splits(p, g, kIsPaired ? 64 : 128, p.mask && !kIsPaired ? 1024 : 0, context);
  run_pass<T, BackwardShape<Sizes, kForm, Pass::kQueries>>(splits, context);
  if constexpr (kIsPaired) {
    using P = Pipeline<PairedShape<Sizes, kForm>>;
    const AttentionLaunch launch = splits.launch(Owns::kKeys, P::kRows, 1, P::kStep);
    start<P>(paired_backward_kernel<T, P>, launch, launch.tiling.count(), context);
  } else {
    run_pass<T, BackwardShape<Sizes, kForm, Pass::kKeysAndValues>>(splits, context);
  }
  splits.add(context);
}

}  // namespace sm90

template <Form kForm, class T, int kHead>
void attention_backward_sm90(const AttentionProblem& p, const AttentionGradients& g,
                             const Context& context) {
  sm90::with_widths<kHead, kForm>(
      p, [&](auto sizes) { sm90::backward<T, decltype(sizes), kForm>(p, g, context); });
}

}  // namespace torchkeel::cuda

// The gradients of k and v on sm_90a, past head size 128. One warpgroup weighs a tile's keys and
// sums the gradient of v, and the other sums that of k, half a step behind. See handover.cuh.
#pragma once

#include "cuda/attention/handover.cuh"
#include "cuda/attention/sm90_launch.cuh"

namespace torchkeel::cuda::sm90 {

constexpr int kPairedStep = 64;

// It starts the scratch memory.
struct alignas(128) GuardedHandover : Handover<kPairedStep / 2> {
  Ring<1, true> ring;
};

template <class Sizes, Form kForm_>
struct PairedShape : Sizes {
  static constexpr Form kForm = kForm_;
  static constexpr Operands kOperands = Operands::kStored;
  static constexpr Owns kOwns = Owns::kKeys;
  static constexpr int kGroups = 2, kSlices = 2, kStep = kPairedStep, kResident = 1;
  static constexpr int kOwnTensors = 2, kOwnStages = 1;
  // With both sides in shared memory, a product this narrow takes all of its bandwidth.
  static constexpr bool kHoldsOwn = Sizes::kValue <= 128;
  static constexpr bool kStagesOutput = false, kIsTight = false, kIsOrdered = false;
  static constexpr int kScratchBytes =
      sizeof(GuardedHandover) + kBiasBytes<kForm, kOwns, kStep> / 2;
};

template <class T, Role kRole, Scores kCase, class P>
__device__ __forceinline__ void consume_paired(const AttentionLaunch& launch, P& shared, int warp) {
  constexpr bool kWeighs = kRole == Role::kWeighs;
  constexpr int kStep = P::kStep, kTensor = kWeighs ? 0 : 1;
  constexpr int kTerms = kWeighs ? P::kTerms : P::kColumns,
                kColumns = kWeighs ? P::kColumns : P::kTerms;
  using Rows = BackwardRows<T, kWeighs ? Pass::kValues : Pass::kKeys, kCase>;
  auto& handover = *reinterpret_cast<GuardedHandover*>(shared.scratch());
  RingPosition<1> handed;
  typename P::Position next;
  for (typename P::OwnPosition own_at;; own_at.advance()) {
    const Work w = shared.take_work(own_at);
    if (w.rows == 0) break;
    const Rows rows(launch, Unfolded{}, w, 16 * warp);
    uint32_t held[P::kHoldsOwn ? kTerms / 4 : 1];
    if constexpr (P::kHoldsOwn) shared.hold(held, own_at, kTensor, 16 * warp);
    WarpgroupSums<T, kColumns> sums;
    sums.clear();

    Steps<T, P, kWeighs> steps(launch, shared, w, warp);
    const auto& blocks = steps.blocks;
    if (P::kHoldsOwn || !blocks.more()) shared.own_ring.release(own_at);
    while (blocks.more()) {
      typename P::Position slots[2] = {next};
      next.advance(), slots[1] = next, next.advance();
      const typename Rows::Step step{*blocks, shared.statistics[slots[0].stage]};
      WarpgroupSums<T, kStep> x;
      const Subtraction subtraction;
      shared.ring.wait_filled(slots[kTensor]);
      begin_batch();
      if constexpr (P::kHoldsOwn) {
        x.template multiply<kTerms>(held, shared.as_columns(slots[kTensor]), false);
      } else {
        x.template multiply<kTerms>(shared.own_rows(own_at, kTensor, 0),
                                    shared.as_columns(slots[kTensor]), false);
      }
      if constexpr (Rows::kIsReduced)
        subtraction.issue(x.at, shared.subtrahends[slots[kTensor].stage]);
      end_batch();
      const auto pairs = steps.take(rows);
      shared.ring.wait_filled(slots[1 - kTensor]);
      await_batches<0>();
      x.fence();
      if (!P::kHoldsOwn && !blocks.more()) shared.own_ring.release(own_at);

      float factors[kStep / 2];
      if constexpr (kWeighs) {
        rows.weigh_for_pair(launch, w, step, pairs, x.at, factors);
        handover.ring.wait_drained(handed), handover.put(factors), handover.ring.filled[0].arrive();
        shared.ring.release(slots[0]);
      } else {
        shared.ring.release(slots[1]);
        handover.ring.wait_filled(handed), handover.get(factors), handover.ring.release(handed);
        rows.derive(launch, w, step, factors, x.at);
      }
      handed.advance();
      uint32_t left[kStep / 4];
      pack<T>(left, x.at), fence(left), sums.fence();
      begin_batch();
      sums.template multiply<kStep>(left, shared.as_terms(slots[1 - kTensor]));
      end_batch();
      await_batches<0>();
      sums.fence(), shared.ring.release(slots[1 - kTensor]);
    }
    rows.write(launch, w, sums.at, sums.at);
  }
}

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    paired_backward_kernel(const __grid_constant__ AttentionLaunch launch,
                           const __grid_constant__ AttentionMaps maps) {
  char* const scratch = shared_storage<P>().scratch();
  if (threadIdx.x == 0) reinterpret_cast<GuardedHandover*>(scratch)->ring.init(4, 128);
  run<T, P>(launch, maps, [&](P& shared, int warp) TK_INLINE_LAMBDA {
    with_scores<T, P::kHead, P::kForm, true>(launch, [&](auto scores) TK_INLINE_LAMBDA {
      constexpr Scores kCase = decltype(scores)::value;
      warp < 4 ? consume_paired<T, Role::kWeighs, kCase>(launch, shared, warp)
               : consume_paired<T, Role::kDerives, kCase>(launch, shared, warp - 4);
    });
  });
}

}  // namespace torchkeel::cuda::sm90

// From scores in the registers of the tensor cores to weights, and to the gradients of the scores.
#pragma once

#include "cuda/attention/pairs.cuh"

namespace torchkeel::cuda {

// The gradients that a backward kernel makes, or one warp of a pair.
enum class Pass { kQueries, kKeysAndValues, kKeys, kValues, kAll, kBias, kBiasByQueries };

template <Pass kPass>
constexpr Owns kOwnsIn =
    kPass == Pass::kQueries || kPass == Pass::kBiasByQueries ? Owns::kQueries : Owns::kKeys;

template <Pass... kPasses, class F>
void for_each_pass(F&& f) {
  (f(std::integral_constant<Pass, kPasses>{}), ...);
}

// Each of these gets a loop of its own, so that the common ones need no registers for the last.
// kReduced ones are plain, but the kernel has subtracted the statistics from their products.
enum class Scores { kPlain, kReduced, kDropped, kBiased, kAny };

// Calls `f` with the call's Scores, as a constant. Models that train with dropout have small heads.
template <class T, int kHead, Form kForm, bool kReduces = false, class F>
__device__ __forceinline__ void with_scores(const AttentionLaunch& launch, F f) {
  if constexpr (sizeof(T) == 2) {
    const bool has_peaks = __shfl_sync(~0u, __ldg(launch.g.has_peaks), 0) != 0;
    if (launch.scoring.is_plain() && !has_peaks)
      return f(std::integral_constant<Scores, (kReduces ? Scores::kReduced : Scores::kPlain)>{});
    if constexpr (kForm == Form::kPairs && kHead <= 128) {
      if (launch.scoring.changes == (feature::kGain | feature::kBias) && !has_peaks)
        return f(std::integral_constant<Scores, Scores::kBiased>{});
    } else if constexpr (kHead == 64) {
      if (launch.scoring.changes == feature::kDropout && !has_peaks)
        return f(std::integral_constant<Scores, Scores::kDropped>{});
    }
  }
  f(std::integral_constant<Scores, Scores::kAny>{});
}

// The same for kernels that are built for many GPUs, where a mask or a bias has only the last loop.
template <class T, int kHead, Form kForm, class F>
__device__ __forceinline__ void with_few_scores(const AttentionLaunch& launch, F f) {
  if constexpr (kForm == Form::kPairs) {
    f(std::integral_constant<Scores, Scores::kAny>{});
  } else {
    with_scores<T, kHead, kForm>(launch, f);
  }
}

// A backward pass's state for a thread's two queries, or two keys.
template <class T, Pass kPass, Scores kCase = Scores::kAny>
struct BackwardRows : OwnRows {
  static constexpr Owns kOwns = kOwnsIn<kPass>;
  static constexpr bool kOwnsKeys = kOwns == Owns::kKeys;
  // Whether the pass makes the gradient of the scores, and of v.
  static constexpr bool kScores = kPass != Pass::kValues;
  static constexpr bool kBias = kPass == Pass::kBias || kPass == Pass::kBiasByQueries;
  static constexpr bool kValues = kOwnsKeys && kPass != Pass::kKeys && !kBias;
  // Whether it sums over its rows, so that those past the end must give zeros.
  static constexpr bool kAll = kPass == Pass::kAll, kSumsRows = kAll || kBias;
  static constexpr bool kIsReduced = kCase == Scores::kReduced;

  Statistics own[2];
  bool has_peaks;

  template <class Rows>
  __device__ __forceinline__ BackwardRows(const AttentionLaunch& launch, const Rows& tiling,
                                          const Work& w, int first)
      : OwnRows(tiling, w, first),
        has_peaks(sizeof(T) == 4 || (kCase == Scores::kAny && __ldg(launch.g.has_peaks) != 0)) {
    if (kSumsRows && first + 16 > w.rows) common = {0, 0};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      own[r] = !kOwnsKeys && exists[r]
                   ? launch.statistics()[launch.p.lse_index(w.s, position[r], head[r])]
                   : Statistics{kInfinity<float>, 0};
    }
  }

  // One step's columns. Where they are queries, also their statistics.
  struct Step {
    Block block;
    const ColumnStatistics* statistics;
  };

  // These two turn products into weights, and the weights' gradients into those of the scores. The
  // first doesn't touch the gradients, so it can run while they are being computed. Weights still
  // lack dropout's boost.
  template <int kCount, class Pairs>
  __device__ __forceinline__ void begin(const AttentionLaunch& launch, const Work& w, Step step,
                                        const Pairs& pairs, float (&x)[kCount]) const {
    if constexpr (kCase == Scores::kBiased) pairs.add_bias(x, launch.scoring.gain);
    if constexpr (kCase != Scores::kAny) weigh(launch, w, step, pairs, x);
    if constexpr (kCase == Scores::kDropped) {
      // A weight's sign says whether it is kept.
      for_each_draw<kOwns, kCount>(launch.scoring, w, step.block,
                                   [&](int e, bool keeps)
                                       TK_INLINE_LAMBDA { x[e] = keeps ? x[e] : -x[e]; });
    }
  }

  template <int kCount, class Pairs>
  __device__ __forceinline__ void finish(const AttentionLaunch& launch, const Work& w, Step step,
                                         const Pairs& pairs, float (&x)[kCount],
                                         float (&grads)[kCount]) const {
    if constexpr (kCase == Scores::kAny) {
      with_changes(launch, w, step, pairs, x, grads);
    } else if constexpr (kCase == Scores::kDropped) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        const float kept = x[e] < 0 ? 0 : x[e];
        grads[e] = kept * launch.scoring.boost * grads[e] - fabsf(x[e]) * known(step, e).delta;
        x[e] = kept;
      }
    } else {
#pragma unroll
      for (int e = 0; e < kCount && kScores; ++e)
        grads[e] = x[e] * (grads[e] - known(step, e).delta);
    }
  }

  // These two do the same in a pair of warps, whose first gives the second `factors`.
  template <int kCount, class Pairs>
  __device__ __forceinline__ void weigh_for_pair(const AttentionLaunch& launch, const Work& w,
                                                 Step step, const Pairs& pairs, float (&x)[kCount],
                                                 float (&factors)[kCount]) const {
    static_assert(kCase != Scores::kDropped);
    begin(launch, w, step, pairs, x);
#pragma unroll
    for (int e = 0; e < kCount; ++e) factors[e] = kCase == Scores::kAny ? 1 : x[e];
    if constexpr (kCase == Scores::kAny) {
      weigh_changed<true>(launch, w, step, pairs, x, factors);
      if (kValues && launch.scoring.has(feature::kDropout)) drop(launch, w, step, x, 1);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void derive(const AttentionLaunch& launch, const Work& w, Step step,
                                         const float (&factors)[kCount],
                                         float (&grads)[kCount]) const {
    if (kCase == Scores::kAny && launch.scoring.has(feature::kDropout))
      drop(launch, w, step, grads, launch.scoring.boost);
#pragma unroll
    for (int e = 0; e < kCount; ++e) grads[e] = factors[e] * (grads[e] - known(step, e).delta);
  }

  // Writes the gradients that the pass has summed, as far as they lie in `columns`.
  template <int kCount, int kValueCount>
  __device__ __forceinline__ void write(const AttentionLaunch& launch, const Work& w,
                                        const float (&sums)[kCount],
                                        const float (&value_sums)[kValueCount],
                                        Range columns = {0, kMostHeadSize}) const {
    const AttentionProblem& p = launch.p;
    const float scale = launch.scoring.scale, boost = launch.scoring.boost;
    auto up_to = [&](int width) { return Range{columns.begin, lesser(columns.end, width)}; };
    Extent extent = kOwnsKeys ? w.s.k : w.s.q;
    if (kOwnsKeys) extent.item += w.split * p.k_items;  // see key_splits.cuh
    if constexpr (kScores) {
      store<T>(kOwnsKeys ? launch.g.k : launch.g.q, extent, up_to(p.head_size), sums,
               {scale, scale});
    }
    if constexpr (kValues)
      store<T>(launch.g.v, extent, up_to(p.value_size), value_sums, {boost, boost});
  }

 private:
  __device__ __forceinline__ Statistics known(Step step, int e) const {
    if constexpr (kIsReduced) return {0, 0};
    return kOwnsKeys ? ColumnStatistics::of(step.statistics, e) : own[row_of(e)];
  }

  // Seldom needed in 16 bits, so read from where it lies.
  __device__ __forceinline__ float peak(const AttentionLaunch& launch, const Work& w,
                                        const Block& block, int e) const {
    const float* peaks = static_cast<const float*>(launch.g.peaks);
    if constexpr (kOwnsKeys) {
      return peaks[launch.p.lse_index(w.s, block.first + first_col(), block.head) + col_of(e)];
    } else {
      const int r = row_of(e);
      return exists[r] ? peaks[launch.p.lse_index(w.s, position[r], head[r])] : 0;
    }
  }

  template <int kCount, class Pairs>
  __device__ __forceinline__ void weigh(const AttentionLaunch& launch, const Work& w, Step step,
                                        const Pairs& pairs, float (&x)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      x[e] = FastMath::exp2(x[e] * launch.scoring.factor - known(step, e).lse);
    }
    pairs.hide(x, 0);
    mask<kSumsRows>(w, step.block, x, 0);
  }

  template <int kCount>
  __device__ __forceinline__ void drop(const AttentionLaunch& launch, const Work& w, Step step,
                                       float (&x)[kCount], float boost) const {
    for_each_draw<kOwns, kCount>(launch.scoring, w, step.block,
                                 [&](int e, bool keeps)
                                     TK_INLINE_LAMBDA { x[e] = keeps ? x[e] * boost : 0; });
  }

  // With kDerives, it multiplies `grads` by the weights and by the changes' derivatives.
  template <bool kDerives, int kCount, class Pairs>
  __device__ __forceinline__ void weigh_changed(const AttentionLaunch& launch, const Work& w,
                                                Step step, const Pairs& pairs, float (&x)[kCount],
                                                float (&grads)[kCount]) const {
    // A bias is added after the changes, so its gradient has none of their derivatives.
    change<MathOf<T>, kOwns, kDerives && !kBias>(launch.scoring, w, step.block, pairs, x, grads);
    if (has_peaks) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] -= peak(launch, w, step.block, e);
    }
    weigh(launch, w, step, pairs, x);
#pragma unroll
    for (int e = 0; e < kCount && kDerives; ++e) grads[e] *= x[e];
  }

  // Each option has a loop of its own, so that a call pays only for those that it has.
  template <int kCount, class Pairs>
  __device__ __forceinline__ void with_changes(const AttentionLaunch& launch, const Work& w,
                                               Step step, const Pairs& pairs, float (&x)[kCount],
                                               float (&grads)[kCount]) const {
    const Scoring<float>& scoring = launch.scoring;
    uint32_t kept[ceil_div(kCount, 32)] = {};
    if (scoring.has(feature::kDropout)) {
      for_each_draw<kOwns, kCount>(scoring, w, step.block, [&](int e, bool keeps) TK_INLINE_LAMBDA {
        if (kValues && keeps) kept[e / 32] |= 1u << e % 32;
        if constexpr (kScores) grads[e] *= keeps ? scoring.boost : 0;
      });
    }
#pragma unroll
    for (int e = 0; e < kCount && kScores; ++e) grads[e] -= known(step, e).delta;
    weigh_changed<kScores>(launch, w, step, pairs, x, grads);
    if (kValues && scoring.has(feature::kDropout)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] = kept[e / 32] & 1u << e % 32 ? x[e] : 0;
    }
  }
};

}  // namespace torchkeel::cuda

// From scores in the registers of the tensor cores to weights, and to the gradients of the scores.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda {

// The gradients that a backward kernel makes. At head size 256, registers hold only one at a time.
enum class Pass { kQueries, kKeysAndValues, kKeys, kValues };

template <int kHead, class F>
void for_each_pass(F&& f) {
  f(std::integral_constant<Pass, Pass::kQueries>{});
  if constexpr (kHead <= 128) {
    f(std::integral_constant<Pass, Pass::kKeysAndValues>{});
  } else {
    f(std::integral_constant<Pass, Pass::kKeys>{});
    f(std::integral_constant<Pass, Pass::kValues>{});
  }
}

// Calls `f` with whether the call has plain scores and no large peaks, as a constant. Each case
// gets a loop of its own, so that the common one needs no registers for the other.
template <class F>
__device__ __forceinline__ void with_plainness(const AttentionLaunch& launch, F f) {
  const bool has_peaks = __shfl_sync(~0u, __ldg(launch.g.has_peaks), 0) != 0;
  if (launch.scoring.is_plain() && !has_peaks) {
    f(std::true_type{});
  } else {
    f(std::false_type{});
  }
}

// A backward pass's state for a thread's two queries, or two keys.
template <Pass kPass, bool kPlain>
struct BackwardRows : OwnRows {
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  static constexpr Owns kOwns = kOwnsKeys ? Owns::kKeys : Owns::kQueries;
  // Whether the pass makes the gradient of q or k, and of v.
  static constexpr bool kScores = kPass != Pass::kValues;
  static constexpr bool kValues = kOwnsKeys && kPass != Pass::kKeys;

  Statistics own[2];
  bool has_peaks;

  template <class Rows>
  __device__ __forceinline__ BackwardRows(const AttentionLaunch& launch, const Rows& tiling,
                                          const Work& w, int first)
      : OwnRows(tiling, w, first), has_peaks(!kPlain && __ldg(launch.g.has_peaks) != 0) {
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
    const Statistics* statistics;
  };

  // These two turn products into weights, and the weights' gradients into those of the scores. The
  // first doesn't touch the gradients, so it can run while they are being computed.
  template <int kCount>
  __device__ __forceinline__ void begin(const AttentionLaunch& launch, const Work& w, Step step,
                                        float (&x)[kCount]) const {
    if constexpr (kPlain) weigh(launch, w, step, x);
  }

  template <int kCount>
  __device__ __forceinline__ void finish(const AttentionLaunch& launch, const Work& w, Step step,
                                         float (&x)[kCount], float (&grads)[kCount]) const {
    if constexpr (kPlain) {
#pragma unroll
      for (int e = 0; e < kCount && kScores; ++e)
        grads[e] = x[e] * (grads[e] - known(step, e).delta);
    } else {
      with_changes(launch, w, step, x, grads);
    }
  }

  template <class T, int kCount, int kValueCount>
  __device__ __forceinline__ void write(const AttentionLaunch& launch, const Work& w,
                                        const float (&sums)[kCount],
                                        const float (&value_sums)[kValueCount]) const {
    const AttentionProblem& p = launch.p;
    const float scale = launch.scoring.scale;
    Extent extent = kOwnsKeys ? w.s.k : w.s.q;
    if (kOwnsKeys) extent.item += w.split * p.k_items;  // see key_splits.cuh
    if constexpr (kScores) {
      store<T>(kOwnsKeys ? launch.g.k : launch.g.q, extent, p.head_size, sums, {scale, scale});
    }
    if constexpr (kValues) store<T>(launch.g.v, extent, p.value_size, value_sums, {1, 1});
  }

 private:
  __device__ __forceinline__ Statistics known(Step step, int e) const {
    return kOwnsKeys ? step.statistics[first_col() + col_of(e)] : own[row_of(e)];
  }

  // Seldom needed, so read from where it lies.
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

  template <int kCount>
  __device__ __forceinline__ void weigh(const AttentionLaunch& launch, const Work& w, Step step,
                                        float (&x)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      x[e] = FastMath::exp2(x[e] * launch.scoring.factor - known(step, e).lse);
    }
    mask(w, step.block, x, 0);
  }

  // Each option has a loop of its own, so that a call pays only for those that it has.
  template <int kCount>
  __device__ __forceinline__ void with_changes(const AttentionLaunch& launch, const Work& w,
                                               Step step, float (&x)[kCount],
                                               float (&grads)[kCount]) const {
    const Scoring<float>& scoring = launch.scoring;
    auto each = [&](auto f)
                    TK_INLINE_LAMBDA { for_each_score<kOwns, kCount>(scoring, w, step.block, f); };
    uint32_t keeps[ceil_div(kCount, 32)] = {};
    if (scoring.has(feature::kDropout)) {
      each([&](int e, const Scorer& scorer, Scorer::Pair pair) TK_INLINE_LAMBDA {
        const bool is_kept = scorer.keeps(scoring, pair);
        if (kValues && is_kept) keeps[e / 32] |= 1u << e % 32;
        if constexpr (kScores) grads[e] *= is_kept ? scoring.boost : 0;
      });
    }
#pragma unroll
    for (int e = 0; e < kCount && kScores; ++e) grads[e] -= known(step, e).delta;
    Scorer::for_each_change(scoring, [&](auto change) TK_INLINE_LAMBDA {
      each([&](int e, const Scorer& scorer, Scorer::Pair pair) TK_INLINE_LAMBDA {
        float unused = 0;
        x[e] = change(scorer, x[e], pair, kScores ? grads[e] : unused);
      });
    });
    if (has_peaks) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] -= peak(launch, w, step.block, e);
    }
    weigh(launch, w, step, x);
#pragma unroll
    for (int e = 0; e < kCount && kScores; ++e) grads[e] *= x[e];
    if (kValues && scoring.has(feature::kDropout)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] *= keeps[e / 32] & 1u << e % 32 ? scoring.boost : 0;
    }
  }
};

}  // namespace torchkeel::cuda

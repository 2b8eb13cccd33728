// The online softmax of the forward pass, on scores in the registers of the tensor cores.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda {

// The forward pass's state for a thread's two queries.
struct ForwardRows : OwnRows {
  gpu::OnlineSoftmax<float, FastMath> softmax[2];

  using OwnRows::OwnRows;

  // Turns products with a block of keys into weights. Earlier sums then need `correct`.
  template <int kCount>
  __device__ __forceinline__ void weigh(const AttentionLaunch& launch, const Work& w,
                                        const Block& block, float (&x)[kCount]) {
    const Scoring<float>& scoring = launch.scoring;
    auto each = [&](auto f) TK_INLINE_LAMBDA {
      for_each_score<Owns::kQueries, kCount>(scoring, w, block, f);
    };
    Scorer::for_each_change(scoring, [&](auto change) TK_INLINE_LAMBDA {
      each([&](int e, const Scorer& scorer, Scorer::Pair pair) TK_INLINE_LAMBDA {
        float unused = 0;
        x[e] = change(scorer, x[e], pair, unused);
      });
    });
    mask(w, block, x, -kInfinity<float>);
    follow_peaks(scoring, x);
    const float base[2] = {offset_[0] == -kInfinity<float> ? 0 : offset_[0],
                           offset_[1] == -kInfinity<float> ? 0 : offset_[1]};
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      x[e] = FastMath::exp2(x[e] * scoring.factor - base[row_of(e)]);
      softmax[row_of(e)].sum += x[e];
    }
    if (!scoring.has(feature::kDropout)) return;
    each([&](int e, const Scorer& scorer, Scorer::Pair pair)
             TK_INLINE_LAMBDA { x[e] *= scorer.kept(scoring, pair); });
  }

  template <int kCount>
  __device__ __forceinline__ void correct(float (&sums)[kCount]) const {
    if (!raised_) return;
#pragma unroll
    for (int e = 0; e < kCount; ++e) sums[e] *= correction_[row_of(e)];
  }

  struct Totals {
    float normaliser;
    RowSoftmax<float> softmax;
  };

  // Of row r, once all keys have been weighed. Called by the whole warp.
  __device__ __forceinline__ Totals totals(int r) const {
    float sum = softmax[r].sum;
    sum += gpu::exchange(sum, 1);
    sum += gpu::exchange(sum, 2);
    // The sum is 0, or else about 1 or more, which the quick forms take without loss.
    return {sum == 0 ? 0 : __fdividef(1, sum), {softmax[r].peak, __log2f(sum)}};
  }

  // Writes the output and the log-sum-exp.
  template <class T, int kCount>
  __device__ __forceinline__ void finish(const AttentionLaunch& launch, const Work& w,
                                         const float (&sums)[kCount]) const {
    const AttentionProblem& p = launch.p;
    const Totals rows[2] = {totals(0), totals(1)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!exists[r] || first_col() != 0) continue;
      write_softmax(p, launch.scoring.factor, p.lse_index(w.s, position[r], head[r]),
                    rows[r].softmax);
    }
    store<T>(p.out, w.s.q, p.value_size, sums, {rows[0].normaliser, rows[1].normaliser});
  }

 private:
  // Most steps raise no peak, and are spared the correction, because a weight may pass 1. It may
  // not pass the thread's sum so far: one that dominates its row must be exactly 1, or its rounding
  // shows. Nor 256, for fp16's range, all of which dropout needs to scale weights up. Each row
  // decides for itself, so that its bits don't depend on the rest of its warp. A large peak is
  // subtracted from the scores here.
  template <int kCount>
  __device__ __forceinline__ void follow_peaks(const Scoring<float>& scoring, float (&x)[kCount]) {
    constexpr float kMostSlack = 8;
    const float allowed = scoring.has(feature::kDropout) ? 0 : kMostSlack;
    float peaks[4] = {x[0], x[1], x[2], x[3]}, highest[2];
    float slack[2];
    bool may_outgrow = false;
#pragma unroll
    for (int e = 4; e < kCount; ++e) peaks[e % 4] = fmaxf(peaks[e % 4], x[e]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      slack[r] = allowed * __saturatef(FastMath::log2(softmax[r].sum) / kMostSlack);
      highest[r] = fmaxf(peaks[2 * r], peaks[2 * r + 1]);
      may_outgrow |= highest[r] * scoring.factor > offset_[r] + slack[r];
    }
    raised_ = __any_sync(~0u, may_outgrow);
    if (!raised_) return;
    float large[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool outgrows = (highest[r] - softmax[r].peak) * scoring.factor > slack[r];
      float peak = outgrows ? highest[r] : -kInfinity<float>;
      peak = fmaxf(peak, gpu::exchange(peak, 1));
      peak = fmaxf(peak, gpu::exchange(peak, 2));
      correction_[r] = softmax[r].raise(peak, scoring.factor);
      const float offset = softmax[r].peak * scoring.factor;
      const bool is_large = fabsf(offset) > kLargePeak;
      offset_[r] = is_large ? -kInfinity<float> : offset;
      large[r] = is_large ? softmax[r].base() : 0;
    }
    if (!__any_sync(~0u, large[0] != 0 || large[1] != 0)) return;
#pragma unroll
    for (int e = 0; e < kCount; ++e) x[e] -= large[row_of(e)];
  }

  // A peak times the factor, for the multiply-add that makes weights. It is -inf where the row has
  // no peak or a large one, so that each of its steps looks closer.
  float offset_[2] = {-kInfinity<float>, -kInfinity<float>};
  bool raised_;  // in any of the warp's rows, by the last step
  float correction_[2];
};

}  // namespace torchkeel::cuda

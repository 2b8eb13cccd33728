// What attention does to scores while they are in the registers of the tensor cores.
//
// mma and wgmma lay sums out alike. A warp has 16 rows, of which a thread has two, 8 apart. Element
// e of its array is in row e / 2 % 2 of those, and in column 8 (e / 4) + 2 (lane % 4) + e % 2.
#pragma once

#include "cuda/ampere.cuh"
#include "gpu/attention/scores.cuh"

namespace torchkeel::cuda {

// The errors of these are below the rounding of a 16-bit type.
struct FastMath {
  __device__ __forceinline__ static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ __forceinline__ static float log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  __device__ __forceinline__ static float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

using Scorer = gpu::HeadScorer<float, FastMath>;
using Statistics = RowStatistics<float>;

// What every tuned attention kernel is given.
struct AttentionLaunch {
  AttentionProblem p;
  Scoring<float> scoring;
  Tiling tiling;
  Partials<float> partials;  // decode
  AttentionGradients g;      // backward

  __device__ const Statistics* statistics() const {
    return static_cast<const Statistics*>(g.statistics);
  }
};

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

__device__ __forceinline__ constexpr int row_of(int e) { return e / 2 % 2; }
__device__ __forceinline__ constexpr int col_of(int e) { return e / 4 * 8 + e % 2; }
__device__ __forceinline__ int first_col() { return threadIdx.x % 4 * 2; }

// Rounds sums to T, as the A operand of the next product.
template <class T, int kCount>
__device__ __forceinline__ void pack(uint32_t (&to)[kCount / 2], const float (&from)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) to[i] = pack_pair<T>(from[2 * i], from[2 * i + 1]);
}

// Stands in for a Tiling that folds no heads, and spares its divisions.
struct Unfolded {
  __device__ static int position(int row) { return row; }
  __device__ static int head(const Work& w, int) { return w.head; }
};

// A thread's two rows among the 16 of a warp that start at `first` in the work's tile.
struct OwnRows {
  int position[2], head[2];
  bool exists[2];
  // Each of the warp's rows sees at least these.
  int common_begin, common_end;

  template <class Rows>
  __device__ __forceinline__ OwnRows(const Rows& tiling, const Work& w, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + threadIdx.x % 32 / 4 + 8 * r;
      position[r] = tiling.position(w.row + row), head[r] = tiling.head(w, w.row + row);
      exists[r] = row < w.rows;
    }
    common_begin = w.band.first(tiling.position(w.row + first + 15));
    common_end = lesser(w.end, w.band.end(tiling.position(w.row + first)));
  }

  // A bit for each of the thread's columns that lie before `col`. Bits become predicates eight at a
  // time, where comparing takes two instructions for each score.
  __device__ __forceinline__ static uint32_t before(int col) {
    const unsigned rest = greater(col - first_col(), 0);
    return __funnelshift_lc(~0u, 0, rest / 8 * 2 + lesser(rest % 8, 2u));
  }

  // Sets to `value` what the rows don't see, of the columns from `first` on.
  template <int kCount>
  __device__ __forceinline__ void mask(const Work& w, int first, float (&x)[kCount],
                                       float value) const {
    if (first >= common_begin && first + 2 * kCount <= common_end) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int begin = w.band.first(position[r]), end = lesser(w.end, w.band.end(position[r]));
      const uint32_t seen = before(end - first) & ~before(begin - first);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        if ((seen & 1u << i) == 0) x[i / 2 * 4 + 2 * r + i % 2] = value;
      }
    }
  }

  // Writes the rows of `sums` times `factor` to a tensor. Neighbours trade halves first, so that
  // four threads fill a whole 32-byte sector.
  template <class T, int kCount>
  __device__ __forceinline__ void store(const Heads& tensor, const Extent& extent, int head_size,
                                        const float (&sums)[kCount],
                                        const float (&factor)[2]) const {
    const bool odd = threadIdx.x % 2;
    const int col = threadIdx.x % 4 / 2 * 4 + odd * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* to = reinterpret_cast<T*>(row_at(tensor, extent, position[r], head[r])) + col;
#pragma unroll
      for (int e = 2 * r; e < kCount; e += 8) {
        const uint32_t left = pack_pair<T>(sums[e] * factor[r], sums[e + 1] * factor[r]);
        const uint32_t right = pack_pair<T>(sums[e + 4] * factor[r], sums[e + 5] * factor[r]);
        const uint32_t traded = gpu::exchange(odd ? left : right, 1);
        if (exists[r] && col + col_of(e) < head_size) {
          *reinterpret_cast<uint2*>(to + col_of(e)) = {odd ? traded : left, odd ? right : traded};
        }
      }
    }
  }
};

// The forward pass's state for a thread's two queries.
struct ForwardRows : OwnRows {
  gpu::OnlineSoftmax<float, FastMath> softmax[2];

  using OwnRows::OwnRows;

  // Turns products with the keys from `first` on into weights. Earlier sums then need `correct`.
  template <int kCount>
  __device__ __forceinline__ void weigh(const AttentionLaunch& launch, const Work& w, int first,
                                        float (&x)[kCount]) {
    const Scoring<float>& scoring = launch.scoring;
    if (scoring.adjusts) adjust(launch, w, first, x);
    mask(w, first, x, -kInfinity<float>);
    follow_peaks(scoring, x);
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      base[r] = is_large(scoring, r) ? 0 : softmax[r].peak * scoring.factor;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      x[e] = FastMath::exp2(x[e] * scoring.factor - base[row_of(e)]);
      softmax[row_of(e)].sum += x[e];
    }
    if (scoring.threshold == 0) return;
    each(launch, w, first, x, [](float weight, const Scorer& scorer, int query, int key) {
      return weight * scorer.kept(query, key);
    });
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
    store<T>(p.out, w.s.q, p.head_size, sums, {rows[0].normaliser, rows[1].normaliser});
  }

 private:
  // Whether row r's peak can't be the offset of a multiply-add. Nor can that of a row with no key.
  __device__ __forceinline__ bool is_large(const Scoring<float>& scoring, int r) const {
    return fabsf(softmax[r].peak * scoring.factor) > kLargePeak;
  }

  // Most steps raise no peak, and are spared the correction, because a weight may pass 1. It may
  // not pass the thread's sum so far: one that dominates its row must be exactly 1, or its rounding
  // shows. Nor 256, for fp16's range, all of which dropout needs to scale weights up. Each row
  // decides for itself, so that its bits don't depend on the rest of its warp. A large peak is
  // subtracted from the scores here.
  template <int kCount>
  __device__ __forceinline__ void follow_peaks(const Scoring<float>& scoring, float (&x)[kCount]) {
    constexpr float kMostSlack = 8;
    const float allowed = scoring.threshold == 0 ? kMostSlack : 0;
    float peaks[4] = {x[0], x[1], x[2], x[3]}, highest[2];
    bool outgrows[2];
#pragma unroll
    for (int e = 4; e < kCount; ++e) peaks[e % 4] = fmaxf(peaks[e % 4], x[e]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float slack = allowed * __saturatef(FastMath::log2(softmax[r].sum) / kMostSlack);
      highest[r] = fmaxf(peaks[2 * r], peaks[2 * r + 1]);
      outgrows[r] = (highest[r] - softmax[r].peak) * scoring.factor > slack;
    }
    raised_ = __any_sync(~0u, outgrows[0] | outgrows[1] | subtracts_);
    if (!raised_) return;
    float large[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = outgrows[r] ? highest[r] : -kInfinity<float>;
      peak = fmaxf(peak, gpu::exchange(peak, 1));
      peak = fmaxf(peak, gpu::exchange(peak, 2));
      correction_[r] = softmax[r].raise(peak, scoring.factor);
      large[r] = is_large(scoring, r) ? softmax[r].base() : 0;
    }
    subtracts_ = __any_sync(~0u, large[0] != 0 || large[1] != 0);
    if (!subtracts_) return;
#pragma unroll
    for (int e = 0; e < kCount; ++e) x[e] -= large[row_of(e)];
  }

  template <int kCount, class F>
  __device__ __forceinline__ void each(const AttentionLaunch& launch, const Work& w, int first,
                                       float (&x)[kCount], F f) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Scorer scorer(launch.p, launch.scoring, w.s, head[r]);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (row_of(e) == r) x[e] = f(x[e], scorer, position[r], first + first_col() + col_of(e));
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void adjust(const AttentionLaunch& launch, const Work& w, int first,
                                         float (&x)[kCount]) const {
    const Scoring<float>& scoring = launch.scoring;
#pragma unroll
    for (int e = 0; e < kCount; ++e) x[e] *= scoring.gain;
    if (scoring.cap > 0) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] = FastMath::tanh(x[e]) * scoring.cap;
    }
    if (launch.p.slopes == nullptr) return;
    each(launch, w, first, x, [](float score, const Scorer& scorer, int query, int key) {
      return scorer.penalised(score, query, key);
    });
  }

  // In any of the warp's rows, by the last step.
  bool raised_, subtracts_ = false;
  float correction_[2];
};

// A backward pass's state for a thread's two queries, or two keys.
template <Pass kPass>
struct BackwardRows : OwnRows {
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  // Whether the pass makes the gradient of q or k, and of v.
  static constexpr bool kScores = kPass != Pass::kValues;
  static constexpr bool kValues = kOwnsKeys && kPass != Pass::kKeys;

  Statistics own[2];
  bool has_peaks;

  template <class Rows>
  __device__ __forceinline__ BackwardRows(const AttentionLaunch& launch, const Rows& tiling,
                                          const Work& w, int first)
      : OwnRows(tiling, w, first), has_peaks(__ldg(launch.g.has_peaks) != 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      own[r] = !kOwnsKeys && exists[r]
                   ? launch.statistics()[launch.p.lse_index(w.s, position[r], head[r])]
                   : Statistics{kInfinity<float>, 0};
    }
  }

  // One step's columns: those from `first` on. Where they are queries, also their head and
  // statistics.
  struct Step {
    int first, head;
    const Statistics* statistics;
  };

  // These two turn products into weights, and the weights' gradients into those of the scores. The
  // first doesn't touch the gradients, so it can run while they are being computed.
  template <int kCount>
  __device__ __forceinline__ void begin(const AttentionLaunch& launch, const Work& w, Step step,
                                        float (&x)[kCount]) const {
    if (!launch.scoring.is_plain()) return;
    if (has_peaks) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] -= peak(launch, w, step, e);
    }
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      x[e] = FastMath::exp2(x[e] * launch.scoring.factor - known(step, e).lse);
    }
    mask(w, step.first, x, 0);
  }

  template <int kCount>
  __device__ __forceinline__ void finish(const AttentionLaunch& launch, const Work& w, Step step,
                                         float (&x)[kCount], float (&grads)[kCount]) const {
    const Scoring<float>& scoring = launch.scoring;
    if (scoring.is_plain()) {
#pragma unroll
      for (int e = 0; e < kCount && kScores; ++e)
        grads[e] = x[e] * (grads[e] - known(step, e).delta);
      return;
    }
    if (!has_peaks && scoring.threshold == 0 && launch.p.slopes == nullptr && scoring.cap > 0) {
      adjusted<Options::kSoftcap>(launch, w, step, x, grads);
    } else if (!has_peaks && !scoring.adjusts) {
      adjusted<Options::kDropout>(launch, w, step, x, grads);
    } else {
      adjusted<Options::kAny>(launch, w, step, x, grads);
    }
    if constexpr (kValues) mask(w, step.first, x, 0);
    if constexpr (kScores) mask(w, step.first, grads, 0);
  }

  template <class T, int kCount>
  __device__ __forceinline__ void write(const AttentionLaunch& launch, const Work& w,
                                        const float (&sums)[kCount],
                                        const float (&value_sums)[kCount]) const {
    const float scale = launch.scoring.scale;
    Extent extent = kOwnsKeys ? w.s.k : w.s.q;
    if (kOwnsKeys) extent.item += w.split * launch.p.k_items;  // see key_splits.cuh
    if constexpr (kScores) {
      store<T>(kOwnsKeys ? launch.g.k : launch.g.q, extent, launch.p.head_size, sums,
               {scale, scale});
    }
    if constexpr (kValues) store<T>(launch.g.v, extent, launch.p.head_size, value_sums, {1, 1});
  }

 private:
  __device__ __forceinline__ Statistics known(Step step, int e) const {
    return kOwnsKeys ? step.statistics[first_col() + col_of(e)] : own[row_of(e)];
  }

  // Seldom needed, so read from where it lies.
  __device__ __forceinline__ float peak(const AttentionLaunch& launch, const Work& w, Step step,
                                        int e) const {
    const float* peaks = static_cast<const float*>(launch.g.peaks);
    if constexpr (kOwnsKeys) {
      return peaks[launch.p.lse_index(w.s, step.first + first_col(), step.head) + col_of(e)];
    } else {
      const int r = row_of(e);
      return exists[r] ? peaks[launch.p.lse_index(w.s, position[r], head[r])] : 0;
    }
  }

  // Softcap alone and dropout alone are common enough to have loops without the rest.
  enum class Options { kSoftcap, kDropout, kAny };

  template <Options kOptions, int kCount>
  __device__ __forceinline__ void adjusted(const AttentionLaunch& launch, const Work& w, Step step,
                                           float (&x)[kCount], float (&grads)[kCount]) const {
    const Scoring<float>& scoring = launch.scoring;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Scorer scorer(launch.p, scoring, w.s, kOwnsKeys ? step.head : head[r]);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (row_of(e) != r) continue;
        const int other = step.first + first_col() + col_of(e);
        const int query = kOwnsKeys ? other : position[r], key = kOwnsKeys ? position[r] : other;
        float derivative = 1, score;
        if constexpr (kOptions == Options::kSoftcap) {
          score = scorer.capped(x[e], true, derivative);
        } else if constexpr (kOptions == Options::kDropout) {
          score = x[e] * scoring.factor;
        } else {
          score = scorer.score(x[e], query, key, derivative);
          if (has_peaks) score -= peak(launch, w, step, e);
          score *= scoring.factor;
        }
        const float weight = FastMath::exp2(score - known(step, e).lse);
        const float kept = kOptions == Options::kSoftcap ? 1 : scorer.kept(query, key);
        x[e] = weight * kept;
        if constexpr (kScores)
          grads[e] = weight * (grads[e] * kept - known(step, e).delta) * derivative;
      }
    }
  }
};

}  // namespace torchkeel::cuda

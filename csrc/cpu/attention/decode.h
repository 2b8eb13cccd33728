// Decoding on the CPU, which is bound by memory.
//
// A task is one token and one split of its keys, for all heads. It takes kStep keys of each KV head
// in turn, and reads each row once for its whole group of query heads. Rows are used where they
// lie, and beside each a row of the next step is fetched, in the order of memory, so the bus never
// idles.
#pragma once

#include <cmath>

#include "cpu/attention/append.h"
#include "cpu/attention/scores.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
class DecodeTask {
  using Io = Rows<Isa, Real>;
  using S = Simd<Isa, Real>;
  using Math = VectorScores<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  static constexpr int kLanes = S::kLanes, kTileHeads = 4, kTileVectors = Isa::kTileVectors;

 public:
  static constexpr int kStep = 32;

  DecodeTask(Arena& arena, const AttentionProblem& p, const Tiling&, const Scoring<Real>& scoring,
             const Partials<Real>& partials)
      : p_(p),
        scoring_(scoring),
        partials_(partials),
        stride_(Io::stride(p.head_size)),
        queries_(arena.take<Real>(int64_t{p.heads} * stride_)),
        sums_(arena.take<Real>(int64_t{p.heads} * stride_)),
        softmax_(arena.take<Softmax>(p.heads)),
        scores_(arena.take<Real>(kTileHeads * kStep)) {}

  // The tiling folds all heads into one token's rows.
  void run(const Work& w) const {
    const int query = w.row / p_.heads;
    for (int head = 0; head < p_.heads; ++head) {
      Io::load(queries_ + head * stride_, p_.dtype, row_at(p_.q, w.s.q, query, head), p_.head_size);
      softmax_[head] = {Vec{}, -kInfinity<Real>};
    }
    std::memset(sums_, 0, sizeof(Real) * p_.heads * stride_);

    Io::typed(p_.dtype, [&](auto type) { stream<decltype(type)>(w, query); });

    for (int head = 0; head < p_.heads; ++head) {
      Real sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += softmax_[head].sums[lane];
      Real* row = sums_ + head * stride_;
      scale(row, sum == 0 ? 0 : 1 / sum);
      const int64_t index = w.split * p_.lse_count() + p_.lse_index(w.s, query, head);
      std::memcpy(partials_.out + index * p_.head_size, row, p_.head_size * sizeof(Real));
      partials_.lse[index] = softmax_[head].peak + std::log2(sum);
    }
  }

 private:
  struct Softmax {
    Vec sums;
    Real peak;
  };

  // The rows of one tensor in one step, at head 0; and a walk over those of the next.
  class Step {
   public:
    const char* rows[2 * kStep];

    TK_INLINE Step(const AttentionProblem& p, const Heads& tensor, const Slot* slots)
        : head_stride_(tensor.head),
          heads_(p.kv_heads),
          bytes_(p.head_size * size_of(p.dtype)),
          heads_first_(tensor.head < tensor.row) {
      for (int i = 0; i < 2 * kStep; ++i) rows[i] = tensor.at(slots[i].item, slots[i].row, 0);
    }

    TK_INLINE void fetch_one() {
      if (row_ == kStep || head_ == heads_) return;
      Io::prefetch(rows[kStep + row_] + head_ * head_stride_, bytes_);
      if (heads_first_) {
        if (++head_ == heads_) head_ = 0, ++row_;
      } else if (++row_ == kStep) {
        row_ = 0, ++head_;
      }
    }

   private:
    const int64_t head_stride_;
    const int heads_, bytes_;
    const bool heads_first_;
    int row_ = 0, head_ = 0;
  };

  template <class T>
  void stream(const Work& w, int query) const {
    const int group = p_.group();
    for (int first = w.begin; first < w.end; first += kStep) {
      const int count = lesser(kStep, w.end - first);
      Slot slots[2 * kStep];
      for (int i = 0; i < 2 * kStep; ++i)
        slots[i] = p_.slot<Family::kDecode>(w.s, lesser(first + i, w.end - 1));
      Step keys(p_, p_.k, slots), values(p_, p_.v, slots);
      for (int head = 0; head < p_.heads;) {
        const int kv_head = head / group, left = group - head % group;
        auto tile = [&](auto heads) {
          constexpr int kHeads = decltype(heads)::value;
          multiply<T, kHeads>(keys, kv_head * p_.k.head, count, queries_ + head * stride_);
          for (int h = 0; h < kHeads; ++h)
            weigh(w, query, head + h, first, count, scores_ + h * kStep);
          accumulate<T, kHeads>(values, kv_head * p_.v.head, count, sums_ + head * stride_);
          head += kHeads;
        };
        left >= kTileHeads ? tile(std::integral_constant<int, kTileHeads>{})
                           : tile(std::integral_constant<int, 1>{});
      }
    }
  }

  // Each key's products are summed lane by lane. A transpose then adds up those of kLanes keys at
  // once.
  template <class T, int kHeads>
  void multiply(Step& keys, int64_t offset, int count, const Real* queries) const {
    const int size = p_.head_size, stride = stride_;
    for (int first = 0; first < count; first += kLanes) {
      Vec products[kHeads][kLanes];
      for (int i = 0; i < kLanes; ++i) {
        keys.fetch_one();
        const T* key = reinterpret_cast<const T*>(keys.rows[first + i] + offset);
        Vec sums[kHeads] = {};
        auto add = [&](Vec part, int d) TK_INLINE_LAMBDA {
#pragma GCC unroll 4
          for (int h = 0; h < kHeads; ++h) sums[h] += part * S::load(queries + h * stride + d);
        };
        int d = 0;
        for (; d + kLanes <= size; d += kLanes) add(S::load(key + d), d);
        if (d < size) add(S::load(key + d, size - d), d);
#pragma GCC unroll 4
        for (int h = 0; h < kHeads; ++h) products[h][i] = sums[h];
      }
      for (int h = 0; h < kHeads; ++h)
        S::store(scores_ + h * kStep + first, S::sum_each(products[h]));
    }
  }

  template <class T, int kHeads>
  void accumulate(Step& values, int64_t offset, int count, Real* sums) const {
    constexpr int kWide = kTileVectors * kLanes;
    const int size = p_.head_size, passes = size / kWide + ceil_div(size % kWide, kLanes);
    int d = 0, due = 0;
    auto pass = [&](auto vectors, auto load) TK_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      Vec tile[kHeads * kVectors];
#pragma GCC unroll 16
      for (int t = 0; t < kHeads * kVectors; ++t)
        tile[t] = S::load(sums + t / kVectors * stride_ + d + t % kVectors * kLanes);
      for (int i = 0; i < count; ++i) {
        if (++due == passes) values.fetch_one(), due = 0;
        const T* value = reinterpret_cast<const T*>(values.rows[i] + offset) + d;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec part = load(value + v * kLanes);
#pragma GCC unroll 4
          for (int h = 0; h < kHeads; ++h) tile[h * kVectors + v] += part * scores_[h * kStep + i];
        }
      }
#pragma GCC unroll 16
      for (int t = 0; t < kHeads * kVectors; ++t)
        S::store(sums + t / kVectors * stride_ + d + t % kVectors * kLanes, tile[t]);
      d += kVectors * kLanes;
    };
    while (d + kWide <= size)
      pass(std::integral_constant<int, kTileVectors>{},
           [](const T* from) { return S::load(from); });
    while (d < size)
      pass(std::integral_constant<int, 1>{},
           [&](const T* from) { return S::load(from, size - d); });
  }

  void weigh(const Work& w, int query, int head, int first, int count, Real* x) const {
    const Vec unseen = S::all(-kInfinity<Real>);
    Vec highest = unseen, unused;
    for (int j = 0; j < count; j += kLanes) {
      const Ints key = S::lane_numbers() + (first + j);
      Vec score = S::load(x + j) * scoring_.gain;
      if (scoring_.adjusts) {
        const typename Math::Pairs pairs{Ints{} + query, key,
                                         S::all(slope_of<Real>(p_, w.s, head))};
        score = Math::adjust(scoring_, w.s.shift(), pairs, S::load(x + j), unused);
      }
      S::store(x + j, score = key < first + count ? score : unseen);
      highest = Math::max(score, highest);
    }
    Softmax& softmax = softmax_[head];
    if (const Ints higher = highest > softmax.peak, none = {};
        std::memcmp(&higher, &none, sizeof(none)) != 0) {
      Real raised = softmax.peak;
      for (int lane = 0; lane < kLanes; ++lane) raised = greater(raised, highest[lane]);
      const Real correction = std::exp2(softmax.peak - raised);
      scale(sums_ + head * stride_, correction);
      softmax = {softmax.sums * correction, raised};
    }
    const Real peak = softmax.peak;
    for (int j = 0; j < count; j += kLanes) {
      const Vec weights = Math::exp2(S::load(x + j) - (peak == -kInfinity<Real> ? 0 : peak));
      S::store(x + j, weights);
      softmax.sums += weights;
    }
  }

  TK_INLINE void scale(Real* row, Real factor) const {
    for (int d = 0; d < p_.head_size; d += kLanes) S::store(row + d, S::load(row + d) * factor);
  }

  const AttentionProblem& p_;
  const Scoring<Real>& scoring_;
  const Partials<Real>& partials_;
  const int stride_;
  Real *const queries_, *const sums_;
  Softmax* const softmax_;
  Real* const scores_;
};

template <class Isa, class Real>
void merge_splits(const AttentionProblem& p, const Partials<Real>& partials, int splits,
                  int64_t row) {
  using S = Simd<Isa, Real>;
  const int64_t rows = p.lse_count();
  Real peak = -kInfinity<Real>, sum = 0, shares[kMostSplits], out[kMostHeadSize];
  for (int i = 0; i < splits; ++i) peak = greater(peak, partials.lse[i * rows + row]);
  for (int i = 0; i < splits; ++i) {
    sum += shares[i] =
        std::exp2(partials.lse[i * rows + row] - (peak == -kInfinity<Real> ? 0 : peak));
  }
  for (int d = 0; d < p.head_size; d += S::kLanes) {
    typename S::Vec total = {};
    for (int i = 0; i < splits; ++i) {
      total +=
          shares[i] * S::load(partials.out + (i * rows + row) * p.head_size + d, p.head_size - d);
    }
    S::store(out + d, total * (sum == 0 ? 0 : 1 / sum));
  }
  Rows<Isa, Real>::store(p.row_of(p.out, row), p.dtype, out, p.head_size);
  static_cast<Real*>(p.lse)[row] = peak * Real(kLn2) + std::log(sum);
}

template <class Isa, class Real>
void attention_decode(const AttentionProblem& p, const Context& context) {
  using Task = DecodeTask<Isa, Real>;
  const int64_t rows = p.lse_count();
  const int splits = choose_splits(p, rows / p.heads, context.threads, 2 * Task::kStep);
  const Scratch memory = allocate(splits * rows * (p.head_size + 1) * sizeof(Real));
  Real* const out = reinterpret_cast<Real*>(memory.get());
  const Partials<Real> partials{out, out + splits * rows * p.head_size};
  run_tiles<Task>(context, p, Tiling(p, Owns::kQueries, p.heads, p.heads, splits, Task::kStep),
                  Scoring<Real>(p), partials);
  for_each_task(context, splits * rows / 1024, rows, 0,
                [&](int64_t row, char*) { merge_splits<Isa>(p, partials, splits, row); });
}

}  // namespace torchkeel::cpu

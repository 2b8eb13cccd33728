// Decoding on the CPU, which is bound by memory.
//
// A task is one token and one split of its keys, for all heads. It takes kStep keys of each KV head
// in turn, so it reads the cache in the order of memory, and each row once for its whole group of
// query heads. With so few queries, it is the keys that lie along the lanes.
#pragma once

#include <cmath>

#include "cpu/attention/append.h"
#include "cpu/attention/scores.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
class DecodeTask {
  using Ops = MatrixOps<Isa, Real>;
  using Io = Rows<Isa, Real>;
  using S = Simd<Isa, Real>;
  using Math = VectorScores<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  static constexpr int kLanes = S::kLanes;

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
        rows_(arena.take<Real>(kStep * stride_)),
        keys_(arena.take<Real>(p.head_size * kStep)),
        scores_(arena.take<Real>(int64_t{p.group()} * kStep)) {}

  // The tiling folds all heads into one token's rows.
  void run(const Work& w) const {
    const int query = w.row / p_.heads, group = p_.group();
    for (int head = 0; head < p_.heads; ++head) {
      Io::load(queries_ + head * stride_, p_.dtype, row_at(p_.q, w.s.q, query, head), p_.head_size);
      softmax_[head] = {Vec{}, -kInfinity<Real>};
    }
    std::memset(sums_, 0, sizeof(Real) * p_.heads * stride_);

    Slot slots[2 * kStep];
    for (int first = w.begin; first < w.end; first += kStep) {
      const int count = lesser(kStep, w.end - first);
      for (int i = 0; i < 2 * kStep; ++i)
        slots[i] = p_.slot<Family::kDecode>(w.s, lesser(first + i, w.end - 1));
      for (int kv_head = 0; kv_head < p_.kv_heads; ++kv_head) {
        const int head = kv_head * group;
        load(p_.k, slots, count, kv_head);
        Ops::template transpose<true>(keys_, kStep, rows_, stride_, count, p_.head_size);
        product({queries_ + head * stride_, stride_, 1, keys_, kStep, scores_, kStep, p_.head_size,
                 false},
                count);
        for (int i = 0; i < group; ++i)
          weigh(w, query, head + i, first, count, scores_ + i * kStep);
        load(p_.v, slots, count, kv_head);
        product({scores_, kStep, 1, rows_, stride_, sums_ + head * stride_, stride_, count, true},
                p_.head_size);
      }
    }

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

  // Converts one head's rows, and fetches those that come after them: the next head's, or the first
  // head's of the next step.
  void load(const Heads& tensor, const Slot* slots, int count, int head) const {
    const bool last = head + 1 == p_.kv_heads;
    for (int i = 0; i < count; ++i) {
      const Slot next = slots[last ? kStep + i : i];
      Io::prefetch(tensor.at(next.item, next.row, last ? 0 : head + 1),
                   p_.head_size * size_of(p_.dtype));
      Io::load(rows_ + i * stride_, p_.dtype, tensor.at(slots[i].item, slots[i].row, head),
               p_.head_size);
    }
  }

  void product(const typename Ops::Operands& whole, int cols) const {
    Prefetcher<Isa> nothing;
    for (int i = 0; i < p_.group(); i += Ops::kTileRows) {
      for (int j = 0; j < cols; j += Ops::kTileCols) {
        auto o = whole;
        o.a += i * o.a_row, o.b += j, o.c += i * o.c_row + j;
        Ops::multiply(o, lesser(Ops::kTileRows, p_.group() - i), lesser(Ops::kTileCols, cols - j),
                      nothing);
      }
    }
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
    Real peak = softmax.peak;
    for (int lane = 0; lane < kLanes; ++lane) peak = greater(peak, highest[lane]);
    if (peak > softmax.peak) {
      const Real correction = std::exp2(softmax.peak - peak);
      scale(sums_ + head * stride_, correction);
      softmax = {softmax.sums * correction, peak};
    }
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
  Real *const rows_, *const keys_, *const scores_;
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

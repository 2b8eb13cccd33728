// Decoding on the CPU, which is bound by memory.
//
// A task is one token and one split of its keys, for all heads. It takes a step of keys of each KV
// head in turn, and reads each row once for a tile of its query heads. Rows are used where they
// lie, and beside each line the same one of the next KV head is fetched. That reads many pages at
// once, each in order, which the hardware's prefetcher follows further than a core's own can go.
//
// A tile's scores lie key by key, with its heads side by side: lane i is of head i % kHeads.
#pragma once

#include <cmath>

#include "cpu/attention/append.h"
#include "cpu/attention/merge.h"
#include "cpu/attention/pairs.h"
#include "cpu/attention/scores.h"

namespace torchkeel::cpu {

template <class Isa, class Real, bool kBytes>
class DecodeTask {
  using Io = Rows<Isa, Real>;
  using S = Simd<Isa, Real>;
  using Math = VectorMath<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  static constexpr int kLanes = S::kLanes, kTileHeads = lesser(4, kLanes);
  // Rows are read two vectors at a time.
  static constexpr int kPair = 2 * kLanes;

 public:
  // Bytes leave it bound by its arithmetic, where a longer step spreads the fixed costs.
  static constexpr int kStep = kBytes ? 32 : 16;
  // The error of a running sum grows with the number of its terms. So after this many keys the sums
  // are added to settled ones, and start again.
  static constexpr int kSettleAfter = 2048;

  DecodeTask(Arena& arena, const AttentionProblem& p, const Tiling&, const Scoring<Real>& scoring,
             const Partials<Real>& partials, bool fetches_to_l1)
      : p_(p),
        scoring_(scoring),
        partials_(partials),
        fetches_to_l1_(fetches_to_l1),
        stride_(Io::stride(p.widest())),
        queries_(arena.take<Real>(int64_t{p.heads} * stride_)),
        sums_(arena.take<Real>(int64_t{p.heads} * stride_)),
        settled_(arena.take<Real>(p.k_rows > kSettleAfter ? int64_t{p.heads} * stride_ : 0)),
        softmax_(arena.take<Softmax>(p.heads)),
        scores_(arena.take<Real>(kTileHeads * kStep)) {}

  // The tiling folds all heads into one token's rows.
  void run(const Work& w) const {
    auto run = [&](auto type) { run_as<decltype(type)>(w, w.row / p_.heads); };
    if constexpr (kBytes) {
      with_byte_type(p_.bytes, run);
    } else {
      Io::typed(p_.dtype, run);
    }
  }

 private:
  struct Softmax {
    Vec sums, peaks, settled_sums, settled_peaks;
    Scorer<Math> scorer;
  };

  // One KV head's rows in a step.
  struct HeadRows {
    const char* const* at_head_0;
    int64_t offset;

    template <class T>
    TK_INLINE const T* row(int i) const {
      return reinterpret_cast<const T*>(at_head_0[i] + offset);
    }
  };

  // T is the type of the keys and values.
  template <class T>
  void load_query(const Work& w, int query, int head) const {
    Real* const to = queries_ + head * stride_;
    const char* const row = row_at(p_.q, w.s.q, query, head);
    if constexpr (kBytes) {
      Io::load(to, p_.dtype, row, p_.head_size);
      const Real descale =
          p_.product_descale(w.s.index, head / p_.group()) * S::template kShortfall<T>;
      for (int d = 0; d < p_.head_size; ++d) to[d] *= descale;
    } else {
      const T* from = reinterpret_cast<const T*>(row);
      for (int d = 0; d < p_.head_size; d += kLanes) {
        S::store(to + d, d < paired(p_.head_size)
                             ? load_half(from + d / kPair * kPair, d % kPair != 0)
                             : S::load(from + d, p_.head_size - d));
      }
    }
  }

  template <class T>
  void run_as(const Work& w, int query) const {
    for (int head = 0; head < p_.heads; ++head) load_query<T>(w, query, head);
    const bool settles = w.end - w.begin > kSettleAfter;
    clear(sums_);
    if (settles) clear(settled_);
    for_each_tile([&](auto heads, int head, int) {
      Softmax& softmax = softmax_[head];
      softmax.sums = softmax.settled_sums = Vec{};
      softmax.peaks = softmax.settled_peaks = S::all(-kInfinity<Real>);
      for (int i = 0; i < kLanes && p_.scores.sinks; ++i) {
        softmax.peaks[i] = scoring_.sink(w, head + i % heads);
        softmax.sums[i] = i < heads && softmax.peaks[i] != -kInfinity<Real>;
      }
      for (int i = 0; i < kLanes && !scoring_.is_plain(); ++i) {
        softmax.scorer.set(scoring_, w.s, head + i % heads, i);
      }
    });

    // The rows of this step and then of the next. Past the end, the last one stands in.
    const char *keys[2 * kStep] = {}, *values[2 * kStep] = {};
    const int step = step_of<T>();
    auto advance = [&](int first) {
      for (int i = 0; i < step; ++i) {
        const Slot slot = p_.slot<Family::kDecode>(w.s, lesser(first + i, w.end - 1));
        keys[i] = std::exchange(keys[step + i], p_.k.at(slot.item, slot.row, 0));
        values[i] = std::exchange(values[step + i], p_.v.at(slot.item, slot.row, 0));
      }
    };
    Blocks blocks(w, step);
    if (blocks.more()) advance(blocks->first);
    for (int done = 0; blocks.more(); blocks.next(), done += step) {
      const int first = blocks->first, count = blocks.count();
      if (done > 0 && done % kSettleAfter == 0) settle();
      advance(blocks.ahead(1).first);
      for_each_tile([&](auto heads, int head, int kv_head) {
        uint32_t seen[heads], any = 0;
        for (int h = 0; h < heads; ++h) {
          any |= seen[h] = p_.mask ? p_.mask.bits(w.s.index, head + h, query, first, count) : ~0u;
        }
        if (any == 0) return;
        // After the last head comes the first of the next step.
        const int next = kv_head + 1 < p_.kv_heads ? kv_head + 1 : 0, skip = next == 0 ? step : 0;
        with_cache_level<T>([&](auto level) TK_INLINE_LAMBDA {
          multiply<T, heads, level>({keys, kv_head * p_.k.head}, {keys + skip, next * p_.k.head},
                                    count, queries_ + head * stride_);
        });
        const bool has_pairs = p_.mask || p_.scores.bias;
        if (has_pairs) apply_pairs<heads>(w, query, head, first, count, seen);
        weigh<heads>(query, head, first, count, !has_pairs && !scoring_.is_plain());
        with_cache_level<T>([&](auto level) TK_INLINE_LAMBDA {
          accumulate<T, heads, level>({values, kv_head * p_.v.head},
                                      {values + skip, next * p_.v.head}, count,
                                      sums_ + head * stride_);
        });
      });
    }

    if (settles) settle();
    for_each_tile([&](auto heads, int head, int kv_head) {
      const Softmax& softmax = softmax_[head];
      const Real gain = p_.v_descale.at(w.s.index, kv_head) * S::template kShortfall<T>;
      for (int h = 0; h < heads; ++h) {
        Real sum = 0;
        for (int i = h; i < kLanes; i += heads) sum += softmax.settled_sums[i] + softmax.sums[i];
        const int64_t index = w.split * p_.lse_count() + p_.lse_index(w.s, query, head + h);
        write<T>(partials_.out + index * p_.value_size,
                 (settles ? settled_ : sums_) + (head + h) * stride_, sum == 0 ? 0 : gain / sum);
        partials_.softmax[index] = {softmax.peaks[h], std::log2(sum)};
      }
    });
  }

  void clear(Real* sums) const { std::memset(sums, 0, sizeof(Real) * p_.heads * stride_); }

  void settle() const {
    for_each_tile([&](auto heads, int head, int) {
      Softmax& softmax = softmax_[head];
      const Vec correction =
          Math::exp2((softmax.settled_peaks - Math::base(softmax.peaks)) * scoring_.factor);
      softmax.settled_sums = softmax.settled_sums * correction + std::exchange(softmax.sums, Vec{});
      softmax.settled_peaks = softmax.peaks;
      for (int h = 0; h < heads; ++h) {
        for (int d = 0, at = (head + h) * stride_; d < p_.value_size; d += kLanes, at += kLanes) {
          S::store(settled_ + at, S::load(settled_ + at) * correction[h] + S::load(sums_ + at));
        }
      }
    });
    clear(sums_);
  }

  // Where each token has about a page of memory to itself, some cores read 8 pages at a time
  // faster than a whole step's. The shape decides, so that a view gives the bits of its copy.
  template <class T>
  TK_INLINE int step_of() const {
    const bool is_wide = int64_t{p_.kv_heads} * p_.head_size * sizeof(T) > 2048;
    return Isa::kPrefersFewPages && is_wide ? 8 : kStep;
  }

  // Calls `f(heads, first head, KV head)`, where `heads` is a constant.
  template <class F>
  TK_INLINE void for_each_tile(F f) const {
    const int group = p_.group();
    for (int kv_head = 0, head = 0; kv_head < p_.kv_heads; ++kv_head) {
      auto take = [&](auto heads) TK_INLINE_LAMBDA {
        for (; head + heads <= (kv_head + 1) * group; head += heads) f(heads, head, kv_head);
      };
      take(std::integral_constant<int, kTileHeads>{});
      if constexpr (kTileHeads > 2) take(std::integral_constant<int, 2>{});
      take(std::integral_constant<int, 1>{});
    }
  }

  // Calls `f` with the cache to fetch into, as a constant.
  template <class T, class F>
  TK_INLINE void with_cache_level(F f) const {
    if constexpr (Isa::kBytes == 64 && sizeof(T) <= 2) {
      if (fetches_to_l1_) return f(std::integral_constant<int, 1>{});
    }
    f(std::integral_constant<int, 2>{});
  }

  template <int kLevel, int kCount, class T>
  TK_INLINE static void fetch(const T* from) {
#pragma GCC unroll 4
    for (int at = 0; at < kCount; at += 64 / sizeof(T))
      __builtin_prefetch(from + at, 0, 4 - kLevel);
  }

  // The elements of a row that make whole pairs of vectors.
  TK_INLINE static int paired(int width) { return width / kPair * kPair; }

  // One vector of a pair. A pair of bf16 splits into its even and odd elements, which takes half
  // the instructions, so queries and sums are kept in that order too.
  template <class T>
  TK_INLINE static Vec load_half(const T* pair, bool second) {
    if constexpr (std::is_same_v<T, bf16>) {
      const auto bits = (typename S::Bits)S::load(reinterpret_cast<const float*>(pair));
      return (Vec)(second ? bits & 0xffff0000 : bits << 16);
    } else {
      Vec two[2];
      S::load_two(pair, two);
      return two[second];
    }
  }

  template <class T>
  void write(Real* to, const Real* sums, Real factor) const {
    int d = 0;
    for (; std::is_same_v<T, bf16> && d < paired(p_.value_size); d += kPair) {
      for (int i = 0; i < kLanes; ++i) {
        to[d + 2 * i] = sums[d + i] * factor, to[d + 2 * i + 1] = sums[d + kLanes + i] * factor;
      }
    }
    for (; d < p_.value_size; ++d) to[d] = sums[d] * factor;
  }

  // Products are summed lane by lane, for a few keys at once, and a transpose then adds lanes up.
  template <class T, int kHeads, int kLevel>
  void multiply(HeadRows keys, HeadRows ahead, int count, const Real* queries) const {
    constexpr int kVectors = ceil_div(8, kLanes), kKeys = kVectors * kLanes / kHeads;
    const int64_t size = p_.head_size, pairs_end = paired(size), stride = stride_;
    for (int first = 0; first < count; first += kKeys) {
      const T *rows[kKeys], *next[kKeys];
#pragma GCC unroll 16
      for (int i = 0; i < kKeys; ++i) {
        rows[i] = keys.template row<T>(first + i), next[i] = ahead.template row<T>(first + i);
      }
      Vec sums[kVectors][kLanes] = {};
      auto add = [&](int64_t d, bool starts_line, auto load) TK_INLINE_LAMBDA {
        Vec query[kHeads];
#pragma GCC unroll 4
        for (int h = 0; h < kHeads; ++h) query[h] = S::load(queries + h * stride + d);
#pragma GCC unroll 16
        for (int i = 0; i < kKeys; ++i) {
          if (starts_line) fetch<kLevel, 1>(next[i] + d);
          const Vec part = load(rows[i]);
#pragma GCC unroll 4
          for (int h = 0; h < kHeads; ++h) {
            sums[(i * kHeads + h) / kLanes][(i * kHeads + h) % kLanes] += part * query[h];
          }
        }
      };
      int64_t d = 0;
      for (; d < pairs_end; d += kPair) {
        add(d, true, [&](const T* row) TK_INLINE_LAMBDA { return load_half(row + d, false); });
        add(d + kLanes, kLanes * sizeof(T) == 64,
            [&](const T* row) TK_INLINE_LAMBDA { return load_half(row + d, true); });
      }
      for (; d < size; d += kLanes) {
        add(d, true,
            [&](const T* row) TK_INLINE_LAMBDA { return S::load_rest(row + d, size - d); });
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        S::store(scores_ + first * kHeads + v * kLanes, S::sum_each(sums[v]));
      }
    }
  }

  template <class T, int kHeads, int kLevel>
  void accumulate(HeadRows values, HeadRows ahead, int count, Real* sums) const {
    const int64_t size = p_.value_size, stride = stride_;
    int d = 0;
    auto pass = [&](auto vectors, auto load) TK_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      Vec tile[kHeads * kVectors] = {};
      const Real* weights = scores_;
      for (int i = 0; i < count; ++i, weights += kHeads) {
        fetch<kLevel, kVectors * kLanes>(ahead.template row<T>(i) + d);
        const T* value = values.template row<T>(i) + d;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec part = load(value, v);
#pragma GCC unroll 4
          for (int h = 0; h < kHeads; ++h) tile[h * kVectors + v] += part * weights[h];
        }
      }
#pragma GCC unroll 16
      for (int t = 0; t < kHeads * kVectors; ++t) {
        Real* const to = sums + t / kVectors * stride + d + t % kVectors * kLanes;
        S::store(to, S::load(to) + tile[t]);
      }
      d += kVectors * kLanes;
    };
    auto whole = [](const T* from, int v)
                     TK_INLINE_LAMBDA { return load_half(from + v / 2 * kPair, v % 2); };
    if constexpr (kHeads < 4 || Isa::kTileVectors == 4) {
      while (d + 4 * kLanes <= size) pass(std::integral_constant<int, 4>{}, whole);
    }
    while (d + kPair <= size) pass(std::integral_constant<int, 2>{}, whole);
    while (d < size)
      pass(std::integral_constant<int, 1>{},
           [&](const T* from, int) TK_INLINE_LAMBDA { return S::load_rest(from, size - d); });
  }

  // Makes scores of products, with the bias and the mask. `seen` has each head's bits of the
  // latter.
  template <int kHeads>
  void apply_pairs(const Work& w, int query, int head, int first, int count,
                   const uint32_t* seen) const {
    Vec unused = {};
    for (int j = 0; j < count * kHeads && !scoring_.is_plain(); j += kLanes) {
      S::store(scores_ + j,
               softmax_[head].scorer.score(scoring_, S::load(scores_ + j),
                                           {Ints{} + query, keys_at<kHeads>(first, j)}, unused));
    }
    const Pairs& bias = p_.scores.bias;
    for (int h = 0; h < kHeads; ++h) {
      Real* const x = scores_ + h;
      for (int i = 0; i < count && bias; i += kLanes) {
        BiasRows<Isa, Real>::with_loader(p_.scores, [&](auto fetch) TK_INLINE_LAMBDA {
          const Vec added = fetch(bias.at(w.s.index, head + h, query, first + i), count - i);
          for (int j = 0; j < lesser(kLanes, count - i); ++j) x[(i + j) * kHeads] += added[j];
        });
      }
      for (uint32_t hidden = ~seen[h] & ~0u >> (32 - count); hidden != 0; hidden &= hidden - 1) {
        x[__builtin_ctz(hidden) * kHeads] = -kInfinity<Real>;
      }
    }
  }

  // The keys of the vector at `j` of a step's scores.
  template <int kHeads>
  TK_INLINE static Ints keys_at(int first, int j) {
    return S::lane_numbers() / kHeads + (first + j / kHeads);
  }

  // `changes` says whether the scores have yet to go through the scorer.
  template <int kHeads>
  void weigh(int query, int head, int first, int count, bool changes) const {
    Softmax& softmax = softmax_[head];
    Real* const x = scores_;
    const Real factor = scoring_.factor;
    const Vec unseen = S::all(-kInfinity<Real>);
    Vec highest = unseen, unused = {};
    for (int j = 0; j < count * kHeads; j += kLanes) {
      Vec score = S::load(x + j);
      if (changes || j + kLanes > count * kHeads) {
        const Ints key = keys_at<kHeads>(first, j);
        if (changes) score = softmax.scorer.score(scoring_, score, {Ints{} + query, key}, unused);
        S::store(x + j, score = key < first + count ? score : unseen);
      }
      highest = Math::max(score, highest);
    }
    if (S::any((highest - softmax.peaks) * factor > Math::kSlack)) {
      Vec raised = Math::max(highest, softmax.peaks);
      for (int i = kHeads; i < kLanes; ++i) raised[i] = greater(raised[i], raised[i - kHeads]);
      for (int i = kLanes - kHeads; i-- > 0;) raised[i] = raised[i + kHeads];
      const Vec correction = Math::exp2((softmax.peaks - Math::base(raised)) * factor);
      for (int h = 0; h < kHeads; ++h) {
        Real* row = sums_ + (head + h) * stride_;
        for (int d = 0; d < p_.value_size; d += kLanes)
          S::store(row + d, S::load(row + d) * correction[h]);
      }
      softmax.sums *= correction, softmax.peaks = raised;
    }
    const Vec base = Math::base(softmax.peaks);
    Vec sums = softmax.sums;
    for (int j = 0; j < count * kHeads; j += kLanes) {
      const Vec weights = Math::exp2((S::load(x + j) - base) * factor);
      S::store(x + j, weights);
      sums += weights;
    }
    softmax.sums = sums;
  }

  const AttentionProblem& p_;
  const Scoring<Real>& scoring_;
  const Partials<Real>& partials_;
  const bool fetches_to_l1_;
  const int stride_;
  Real *const queries_, *const sums_, *const settled_;
  Softmax* const softmax_;  // of the tile that starts at each head
  Real* const scores_;
};

template <class Isa, class Real, bool kBytes = false>
void attention_decode(const AttentionProblem& p, const Context& context) {
  using Task = DecodeTask<Isa, Real, kBytes>;
  const int64_t rows = p.lse_count();
  const int splits = choose_splits(p, rows / p.heads, context.threads, 4 * Task::kStep);
  const Scratch memory(Partials<Real>::count(p, splits) * sizeof(Real));
  const auto partials = Partials<Real>::in(reinterpret_cast<Real*>(memory.get()), p, splits);
  const Scoring<Real> scoring(p.scores);
  bool fetches_to_l1 = false;
  with_isa(context.path, [&](auto best) { return fetches_to_l1 = best.kFetchesToL1, true; });
  run_tiles<Task>(context, p, Tiling(p, Owns::kQueries, p.heads, p.heads, splits, Task::kStep),
                  scoring, partials, fetches_to_l1);
  for_each_task(context, splits * rows / 1024, rows, 0, [&](int64_t row, char*) {
    if (p.q_used) {  // It has the sequences of a mixed step that decode.
      const int token = row % p.q_rows;
      auto start = [&](int part)
                       TK_INLINE_LAMBDA { return p.first_row(p.q_starts, p.q_rows, part); };
      if (p.sequence(last_up_to(token, p.parts(), start)).q.length == 0) return;
    }
    merge_splits<Isa>(p, scoring.factor, partials, splits, row);
  });
}

}  // namespace torchkeel::cpu

// A mask and a bias for one part of a step, laid out for a panel's lanes. Both tensors run along
// the keys, which are the streamed rows in one pass and the lanes in the other.
#pragma once

#include "cpu/attention/rows.h"

namespace torchkeel::cpu {

// The pairs of a panel with some streamed rows.
struct PanelPairs {
  int item;
  int lanes;
  Block streamed;
};

template <class Isa, class Real, Owns kOwns, int kWidth, int kStep>
class PanelMask {
  using S = Simd<Isa, Real>;
  using Int = typename S::Int;
  using Ints = typename S::Ints;
  static constexpr bool kKeys = kOwns == Owns::kKeys;
  static constexpr int kLanes = S::kLanes, kDown = kStep / 32, kAcross = ceil_div(kWidth, 32);
  static_assert(kStep % 32 == 0);

 public:
  // Streamed rows. Some lane sees the first and last of `any`, and every lane all of `all`.
  struct Seen {
    Range any, all;
  };

  // `own(lane)` gives a lane's position and head.
  template <class Own>
  Seen load(const Mask& given, const PanelPairs& pairs, Own own) {
    const Mask mask = given;
    const Block rows = pairs.streamed;
    uint32_t any[kDown] = {}, all[kDown] = {};
    first_ = rows.first;
    if constexpr (kKeys) {
      const int key = own(0).position;
      for (int i = 0; i < rows.size; ++i) {
        bool some = false, every = true;
        for (int lane = 0; lane < pairs.lanes; lane += 32) {
          const int count = lesser(32, pairs.lanes - lane);
          const uint32_t bits = mask.bits(pairs.item, rows.head, rows.first + i, key + lane, count);
          words_[i * kAcross + lane / 32] = bits;
          some |= bits != 0, every &= bits == ~0u >> (32 - count);
        }
        any[i / 32] |= uint32_t{some} << i % 32, all[i / 32] |= uint32_t{every} << i % 32;
      }
    } else {
      for (int i = 0; i < rows.size; i += 32) {
        Int* const words = words_ + i / 32 * kWidth;
        uint32_t some = 0, every = ~0u;
        for (int lane = 0; lane < pairs.lanes; ++lane) {
          const auto query = own(lane);
          const uint32_t bits = mask.bits(pairs.item, query.head, query.position, rows.first + i,
                                          lesser(32, rows.size - i));
          words[lane] = bits, some |= bits, every &= bits;
        }
        for (int lane = pairs.lanes; lane < kWidth; ++lane) words[lane] = 0;
        any[i / 32] = some, all[i / 32] = every;
      }
    }
    int end = 0;
    for (int j = 0; j < kDown; ++j) end = any[j] ? 32 * j + 32 - __builtin_clz(any[j]) : end;
    const int open = find(all, 0, 0);
    return {{first_ + find(any, 0, 0), first_ + end},
            {first_ + open, first_ + find(all, ~0u, open)}};
  }

  // For the vector that starts at `lane`.
  TK_INLINE Ints sees(int lane, int position) const {
    const unsigned i = position - first_;
    if constexpr (kKeys) {
      const Int word = words_[i * kAcross + lane / 32] >> lane % 32;
      return ((Ints{} + word) & (Ints{} + 1) << S::lane_numbers()) != 0;
    } else {
      Ints words;
      std::memcpy(&words, words_ + i / 32 * kWidth + lane, sizeof(words));
      return (words & Int(1u << i % 32)) != 0;
    }
  }

 private:
  // The first bit from `from` on that differs from those of `other`, or else kStep.
  TK_INLINE static int find(const uint32_t (&words)[kDown], uint32_t other, int from) {
    for (; from < kStep; from = from / 32 * 32 + 32) {
      if (const uint32_t rest = (words[from / 32] ^ other) >> from % 32) {
        return from + __builtin_ctz(rest);
      }
    }
    return kStep;
  }

  Int words_[kKeys ? kStep * kAcross : kDown * kWidth];
  int first_;
};

template <class Isa, class Real>
struct BiasRows {
  using S = Simd<Isa, Real>;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

  // Loads a vector of keys of type T, padded with zeros.
  template <class T>
  struct Loader {
    int64_t stride;

    TK_INLINE bool is_dense() const {
      return std::is_same_v<Accumulator<T>, Real> && stride == sizeof(T);
    }

    TK_INLINE Vec operator()(const char* from, int count) const {
      if constexpr (std::is_same_v<Accumulator<T>, Real>) {
        if (is_dense()) return S::load(reinterpret_cast<const T*>(from), count);
      }
      return gather<T>(from, stride, lesser(count, kLanes));
    }
  };

  template <class F>
  TK_INLINE static void with_loader(const ScoreOptions& o, F f) {
    auto as = [&](auto type) TK_INLINE_LAMBDA { f(Loader<decltype(type)>{o.bias.key}); };
    if constexpr (std::is_same_v<Real, double>) {
      if (o.bias_dtype == DType::kFp32) return as(float{});
    }
    Rows<Isa, Real>::typed(o.bias_dtype, as);
  }

  // Calls `put(streamed row, lane, vector)` with all of it. `own` is as for PanelMask.
  template <Owns kOwns, class Own, class Put>
  static void load(const ScoreOptions& o, const PanelPairs pairs, Own own, Put put) {
    const Pairs bias = o.bias;
    const Block rows = pairs.streamed;
    with_loader(o, [&](auto fetch) TK_INLINE_LAMBDA {
      if constexpr (kOwns == Owns::kKeys) {
        const char* from = bias.at(pairs.item, rows.head, rows.first, own(0).position);
        for (int i = 0; i < rows.size; ++i, from += bias.query) {
          for (int lane = 0; lane < pairs.lanes; lane += kLanes) {
            put(i, lane, fetch(from + lane * bias.key, pairs.lanes - lane));
          }
        }
      } else {
        for (int lane = 0; lane < pairs.lanes; lane += kLanes) {
          const char* from[kLanes];
          for (int j = 0; j < kLanes; ++j) {
            const auto query = own(lesser(lane + j, pairs.lanes - 1));
            from[j] = bias.at(pairs.item, query.head, query.position, rows.first);
          }
          auto turn = [&](int i, int count) TK_INLINE_LAMBDA {
            Vec square[kLanes];
#pragma GCC unroll 16
            for (int j = 0; j < kLanes; ++j) square[j] = fetch(from[j] + i * bias.key, count);
            S::transpose(square);
#pragma GCC unroll 16
            for (int j = 0; j < kLanes; ++j) {
              if (j < count) put(i + j, lane, square[j]);
            }
          };
          int i = 0;
          // Nothing is left to test within these.
          for (; fetch.is_dense() && i + kLanes <= rows.size; i += kLanes) turn(i, kLanes);
          for (; i < rows.size; i += kLanes) turn(i, rows.size - i);
        }
      }
    });
  }

 private:
  template <class T>
  [[gnu::noinline]] static Vec gather(const char* from, int64_t stride, int count) {
    std::conditional_t<sizeof(T) == 2, T, Real> values[kLanes] = {};
    for (int i = 0; i < count; ++i) values[i] = *reinterpret_cast<const T*>(from + i * stride);
    return S::load(values);
  }
};

}  // namespace torchkeel::cpu

// Vectors of float or double, over the compiler's generic vector types.
#pragma once

#include <utility>

#include "cpu/arch/primitives.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
struct Simd : Primitives<Isa, Real> {
  using Base = Primitives<Isa, Real>;
  using Base::kLanes;
  using typename Base::Vec, typename Base::Ints;
  template <class T>
  using Raw = typename Base::template Raw<T>;

  TK_INLINE static Vec all(Real value) { return value - Vec{}; }

  TK_INLINE static Ints lane_numbers() { return iota(std::make_index_sequence<kLanes>{}); }

  // kLanes values of T, converted to Real.
  template <class T>
  TK_INLINE static Vec load(const T* from) {
    Raw<T> raw;
    std::memcpy(&raw, from, sizeof(raw));
    return widen<T>(raw);
  }

  // The first `count` lanes, with zeros after them. Touches no memory past them.
  template <class T>
  TK_INLINE static Vec load(const T* from, int64_t count) {
    if (count >= kLanes) return load(from);
    if (count <= 0) return Vec{};
    return widen<T>(Base::load_first(from, count));
  }

  // The next two loads give values that are this many times too small, which spares a product.
  template <class T>
  static constexpr Real kShortfall = std::is_same_v<T, e4m3> ? 256 : 1;

  // For FP8, two vectors share most of their instructions.
  template <class T>
  TK_INLINE static void load_two(const T* from, Vec (&to)[2]) {
    if constexpr (std::is_same_v<T, e4m3> || std::is_same_v<T, e5m2>) {
      typename Base::TwiceBytes raw;
      std::memcpy(&raw, from, sizeof(raw));
      auto words = Base::sign_extend_two(raw);
      words = std::is_same_v<T, e4m3> ? as_small_fp16(words) : words << 8;
      typename Base::Halves halves[2];
      std::memcpy(halves, &words, sizeof(words));
      to[0] = Base::from_fp16(halves[0]), to[1] = Base::from_fp16(halves[1]);
    } else {
      to[0] = load(from), to[1] = load(from + kLanes);
    }
  }

  // What a loop over those has left.
  template <class T>
  TK_INLINE static Vec load_rest(const T* from, int64_t count) {
    return load(from, count) * (1 / kShortfall<T>);
  }

  template <class T>
  TK_INLINE static void store(T* to, Vec value) {
    const Raw<T> raw = narrow<T>(value);
    std::memcpy(to, &raw, sizeof(raw));
  }

  template <class T>
  TK_INLINE static void store(T* to, Vec value, int64_t count) {
    if (count >= kLanes) return store(to, value);
    if (count > 0) Base::store_first(to, narrow<T>(value), count);
  }

  // Transposes a square by swapping its off-diagonal blocks, at each block size in turn.
  template <int kBlock = 1>
  TK_INLINE static void transpose(Vec (&rows)[kLanes]) {
    if constexpr (kBlock < kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i & kBlock) continue;
        const Vec upper = rows[i], lower = rows[i + kBlock];
        rows[i] = blocks<kBlock, 0>(upper, lower, std::make_index_sequence<kLanes>{});
        rows[i + kBlock] = blocks<kBlock, kBlock>(upper, lower, std::make_index_sequence<kLanes>{});
      }
      transpose<kBlock * 2>(rows);
    }
  }

  // Lane i of the result is the sum of all lanes of rows[i]. Overwrites the rows.
  template <int kBlock = 1>
  TK_INLINE static Vec sum_each(Vec (&rows)[kLanes]) {
    if constexpr (kBlock < kLanes) {
      constexpr auto kAll = std::make_index_sequence<kLanes>{};
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i += 2 * kBlock) {
        rows[i] = blocks<kBlock, 0>(rows[i], rows[i + kBlock], kAll) +
                  blocks<kBlock, kBlock>(rows[i], rows[i + kBlock], kAll);
      }
      return sum_each<kBlock * 2>(rows);
    }
    return rows[0];
  }

  // Lane i of the result is lane kFrom[i] of a followed by b.
  template <int... kFrom>
  TK_INLINE static Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kFrom...);
#else
    return __builtin_shuffle(a, b, Ints{kFrom...});
#endif
  }

 private:
  template <size_t... kLane>
  TK_INLINE static Ints iota(std::index_sequence<kLane...>) {
    return Ints{kLane...};
  }

  // The even (kSkip = 0) or odd (kSkip = kBlock) blocks of a and b, in turn.
  template <int kBlock, int kSkip, size_t... kLane>
  TK_INLINE static Vec blocks(Vec a, Vec b, std::index_sequence<kLane...>) {
    return shuffle<int((kLane & kBlock ? kLanes + kLane - kBlock : kLane) + kSkip)...>(a, b);
  }

  // Of e4m3, an fp16 that is 256 times too small. The shift leaves a copy of the sign in its
  // exponent's top bit. Adding 1 carries into that bit only for a NaN, so it ends up set for a NaN
  // alone.
  template <class Words>
  TK_INLINE static Words as_small_fp16(Words extended) {
    const Words bits = extended << 7;
    return bits ^ ((bits + 0x80) & 0x4000);
  }

  template <class T>
  TK_INLINE static Vec widen(Raw<T> raw) {
    if constexpr (std::is_same_v<T, fp16>) {
      return Base::from_fp16(raw);
    } else if constexpr (std::is_same_v<T, bf16>) {
      return (Vec)(Base::zero_extend(raw) << 16);
    } else if constexpr (std::is_same_v<T, int8_t>) {
      return Base::from_int8(raw);
    } else if constexpr (std::is_same_v<T, e5m2>) {
      return Base::from_fp16(Base::sign_extend(raw) << 8);
    } else if constexpr (std::is_same_v<T, e4m3>) {
      return Base::from_fp16(as_small_fp16(Base::sign_extend(raw))) * 256;
    } else {
      return raw;
    }
  }

  template <class T>
  TK_INLINE static Raw<T> narrow(Vec value) {
    if constexpr (std::is_same_v<T, fp16>) {
      return Base::to_fp16(value);
    } else if constexpr (std::is_same_v<T, bf16>) {
      return Base::to_bf16(value);
    } else {
      return value;
    }
  }
};

}  // namespace torchkeel::cpu

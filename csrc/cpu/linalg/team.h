// The CPU's team: one thread, with a matrix in each lane of its vectors.
#pragma once

#include "common/linalg/range.h"
#include "cpu/simd.h"

namespace torchkeel::cpu {

template <class Isa, class T>
class VectorTeam {
 public:
  static constexpr int kLanes = Simd<Isa, T>::kLanes;
  using Real = T;
  using Vec = typename Simd<Isa, T>::Vec;
  using Ints = typename Simd<Isa, T>::Ints;
  using Limits = linalg::Range<T>;

  struct Lane {
    Real* first;
    TK_INLINE Real& operator[](int cell) const { return first[cell * kLanes]; }
  };

  TK_INLINE explicit VectorTeam(char* memory) : cells_(reinterpret_cast<Vec*>(memory)) {}

  TK_INLINE Vec* cells() const { return cells_; }
  TK_INLINE Vec* led_cells() const { return cells_; }
  TK_INLINE Lane lane(int index) const { return {reinterpret_cast<Real*>(cells_) + index}; }

  TK_INLINE static bool leads() { return true; }
  TK_INLINE static int rank() { return 0; }
  TK_INLINE static int size() { return 1; }
  TK_INLINE static void sync() {}
  TK_INLINE static bool sync_any(bool flag) { return flag; }

  TK_INLINE static Ints exponent(Vec x) {
    return (Ints)x >> Limits::kFractionBits & Limits::kNotFinite;
  }
  TK_INLINE static Vec with_exponent(Ints x) { return (Vec)(x << Limits::kFractionBits); }
  TK_INLINE static Vec to_real(Ints x) { return __builtin_convertvector(x, Vec); }
  TK_INLINE static Real first_lane(Vec x) { return x[0]; }

  // Rounded as torch's LAPACK rounds it, so that a row which is a rounded multiple of another
  // cancels.
  TK_INLINE static Vec product(Vec x, Vec y) { return Simd<Isa, T>::unfused(x * y); }

  TK_INLINE static Vec sqrt(Vec x) { return Simd<Isa, T>::sqrt(x); }

  TK_INLINE static Vec gather(const Vec* cells, Ints index) {
    Vec found{};
    for (int i = 0; i < kLanes; ++i) found[i] = cells[index[i]][i];
    return found;
  }

  TK_INLINE static void scatter(Vec* cells, Ints index, Vec value) {
    for (int i = 0; i < kLanes; ++i) cells[index[i]][i] = value[i];
  }

  // The same, among the first `count` cells. A pass over a few beats a visit to each lane.
  TK_INLINE static Vec gather(const Vec* cells, Ints index, int count) {
    if (count > kLanes) return gather(cells, index);
    Vec found = cells[0];
    for (int i = 1; i < count; ++i) found = index == i ? cells[i] : found;
    return found;
  }

  TK_INLINE static void scatter(Vec* cells, Ints index, Vec value, int count) {
    if (count > kLanes) return scatter(cells, index, value);
    for (int i = 0; i < count; ++i) cells[i] = index == i ? value : cells[i];
  }

  TK_INLINE static void set_where(Ints mask, Vec& cell) { cell = mask ? Vec{} + 1 : cell; }

  TK_INLINE static bool any(Ints mask) { return Simd<Isa, T>::any(mask); }

  template <int kDistance = kLanes / 2>
  TK_INLINE static int most(Ints x) {
    if constexpr (kDistance == 0) {
      return x[0];
    } else {
      const Ints other = exchanged<kDistance>(x, std::make_index_sequence<kLanes>{});
      return most<kDistance / 2>(other > x ? other : x);
    }
  }

  TK_INLINE static int least(Ints x) { return -most(-x); }

 private:
  template <int kDistance, size_t... kLane>
  TK_INLINE static Ints exchanged(Ints x, std::index_sequence<kLane...>) {
    return (Ints)Simd<Isa, T>::template shuffle<int(kLane ^ kDistance)...>((Vec)x, (Vec)x);
  }

  Vec* cells_;
};

}  // namespace torchkeel::cpu

// Whether a matrix is exactly singular, which rounding can hide: its pivot of 0 then comes out
// tiny.
//
// A tiny pivot doesn't prove it either, so such a matrix is eliminated again with no rounding. Its
// entries are integers times powers of two, and so have residues modulo a prime. A singular matrix
// is singular modulo every prime. Any other is taken for singular only if three primes, whose
// product has 67 bits, all divide its determinant.
#pragma once

#include <cstring>

#include "common/linalg/range.h"

namespace torchkeel::linalg {

// A pivot is tiny if it is at most this share of the entries that it was computed from.
template <class Real>
TK_INLINE constexpr Real tiny_share() {
  if constexpr (sizeof(Real) == 4) {
    return 0x1p-16f;
  } else {
    return 0x1p-37;
  }
}

// Arithmetic modulo the prime 2^bits - 1, in which 2^bits is 1.
struct Modulus {
  int bits;

  TK_TEAM uint32_t prime() const { return (uint32_t{1} << bits) - 1; }

  // `x` must be below twice the prime's square.
  TK_TEAM uint32_t reduce(uint64_t x) const {
    const uint32_t near = fold(fold(x));
    return near >= prime() ? near - prime() : near;
  }

  // The residue of `value`, in units of the smallest number of its type.
  template <class Real>
  TK_TEAM uint32_t of(Real value) const {
    using Limits = Range<Real>;
    typename Limits::Int word;
    memcpy(&word, &value, sizeof(word));
    const uint32_t exponent = word >> Limits::kFractionBits & Limits::kNotFinite;
    constexpr uint64_t kOne = uint64_t{1} << Limits::kFractionBits;
    const uint64_t digits = (word & (kOne - 1)) | (exponent > 0 ? kOne : 0);
    const uint32_t shift = (exponent > 0 ? exponent - 1 : 0) % uint32_t(bits);
    const uint64_t size = reduce(fold(fold(digits)));
    return reduce((word < 0 ? prime() - size : size) << shift);
  }

 private:
  TK_TEAM uint64_t fold(uint64_t x) const { return (x & prime()) + (x >> bits); }
};

// The place, from 1, of the first column that depends on those before it; or 0. A thread has a
// column. Rows are multiplied by the pivot instead of being divided by it, which keeps the rank.
template <class Team>
TK_TEAM int first_dependent_column(const Team& team, Modulus modulus, uint32_t* residues, int n) {
  const int pitch = pitch_of(n);
  int found = 0;
  for (int k = 0; k < n; ++k) {
    team.sync();
    const uint32_t* __restrict__ left = residues + k * pitch;
    int row = k;
    while (row < n - 1 && left[row] == 0) ++row;
    const uint32_t pivot = left[row];
    if (found == 0 && pivot == 0) found = k + 1;
    TK_SHARE(team, j, k + 1, n) {
      uint32_t* __restrict__ column = residues + j * pitch;
      const uint32_t minus_top = modulus.prime() - column[row];
      for (int i = k + 1; i < n; ++i) {
        column[i] = modulus.reduce(uint64_t{column[i]} * pivot + uint64_t{left[i]} * minus_top);
      }
      // Row k moves to the pivot's place. It starts with 0, so nothing is taken from it.
      if (row > k) column[row] = column[k];
    }
  }
  return found;
}

// Sets the item's `info` if it `has_tiny_pivot` and is singular. Every team of a block must call
// this. `residues` has room for n by pitch_of(n). With kLower, the lower triangle stands for both.
template <bool kLower, class Team>
TK_TEAM void check_exactly(const Team& team, const Problem& p, int64_t item, bool has_tiny_pivot,
                           uint32_t* residues) {
  const int n = p.n;
  int place = has_tiny_pivot;
  // No power of two in a double's range is 1 modulo all three.
  for (int turn = 0; turn < 3 && team.sync_any(place > 0); ++turn) {
    const Modulus modulus{turn == 0 ? 31 : turn == 1 ? 19 : 17};
    const auto* a = p.a.of<typename Team::Real>(item);
    TK_SHARE(team, j, 0, n) {
      for (int i = 0; i < n; ++i) {
        const int row = kLower && i < j ? j : i, col = i + j - row;
        residues[j * pitch_of(n) + i] = modulus.of(a[row * p.a.row + col * p.a.col]);
      }
    }
    const int found = first_dependent_column(team, modulus, residues, n);
    place = place > 0 && found > 0 ? greater(place, found) : 0;
  }
  if (place > 0 && team.rank() == 0) p.info[item] = place;
}

}  // namespace torchkeel::linalg

// Cholesky factors, a column at a time. A thread has a row, and finds each entry by one dot
// product.
#pragma once

#include "common/linalg/singular.h"

namespace torchkeel::linalg {

// The cells hold the matrix, then the factor's diagonal, then `info`, then whether a pivot is tiny.
struct Cholesky {
  using Problem = CholeskyProblem;

  TK_INLINE static int64_t tasks(const Problem& p) { return p.batch; }
  TK_INLINE static int cells(const Problem& p) { return p.n * (pitch_of(p.n) + 1) + 2; }

  template <class Team, class Lane>
  TK_TEAM static void load(const Team& team, const Problem& p, int64_t item, Lane lane) {
    const int n = p.n;
    load_matrix<true>(team, p.a.of<typename Team::Real>(item), p.a, n, n, lane, 0, pitch_of(n));
  }

  template <class Team>
  TK_TEAM static void compute(const Team& team, const Problem& p) {
    using Vec = typename Team::Vec;
    const int n = p.n, pitch = pitch_of(n);
    Vec *a = team.cells(), *diagonal = a + n * pitch;
    // Strongly correlated variables give small pivots too, and are common, so this asks for less.
    constexpr auto kTinyShare = tiny_share<typename Team::Real>() / 8;
    typename Team::Ints info{};
    TK_SHARE(team, i, 0, n) diagonal[i] = a[i * pitch + i];
    if (team.rank() == 0) diagonal[n + 1] = Vec{};
    for (int j = 0; j < n; ++j) {
      TK_SHARE(team, i, j, n) a[i * pitch + j] -= dot(a + j * pitch, a + i * pitch, 1, 0, j);
      team.sync();
      const Vec pivot = a[j * pitch + j], root = Team::sqrt(pivot);
      const auto sound = pivot > 0 && Team::exponent(pivot) != Team::Limits::kNotFinite;
      info = info != 0 || sound ? info : info + j + 1;
      TK_SHARE(team, i, j + 1, n) a[i * pitch + j] /= root;
      if (team.rank() == 0) {
        Team::set_where(pivot <= diagonal[j] * kTinyShare, diagonal[n + 1]);
        diagonal[j] = root;
      }
      team.sync();
    }
    if (team.rank() == 0) diagonal[n] = Team::to_real(info);
  }

  template <class Team, class Lane>
  TK_TEAM static void store(const Team& team, const Problem& p, int64_t item, Lane lane) {
    using Real = typename Team::Real;
    const int n = p.n, pitch = pitch_of(n), diagonal = n * pitch;
    Real* factor = static_cast<Real*>(p.factor) + item * n * n;
    for (int j = 0; j < n; ++j) {
      TK_SHARE(team, i, 0, n) {
        factor[j * n + i] = i < j ? 0 : lane[i == j ? diagonal + j : i * pitch + j];
      }
    }
    if (team.rank() == 0) p.info[item] = lane[diagonal + n];
  }

  template <class Team>
  TK_TEAM static bool needs_review(const Team& team, const Problem& p) {
    return Team::any(team.cells()[cells(p) - 1] != 0);
  }

  template <class Team, class Lane>
  TK_TEAM static void review(const Team& team, const Problem& p, int64_t item, Lane lane,
                             bool was_stored, uint32_t* integers) {
    const int info = cells(p) - 2;
    check_exactly<true>(team, p, item, was_stored && lane[info] == 0 && lane[info + 1] != 0,
                        integers);
  }
};

}  // namespace torchkeel::linalg

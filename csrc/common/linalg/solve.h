// Gaussian elimination with partial pivoting on [A B], then back substitution. A thread has a
// column while it eliminates, so that swapping two rows needs no barrier, and a row while it
// substitutes.
//
// A task takes up to kMostSides columns of B. More columns make more tasks, each of which
// eliminates A again: that bounds a task's memory, and spreads one matrix with many sides over the
// device.
#pragma once

#include "common/linalg/singular.h"

namespace torchkeel::linalg {

// The cells hold [A B], then one column of multipliers, then `info`. The first row has no
// multiplier, and its cell says whether a pivot is tiny.
struct Solve {
  using Problem = SolveProblem;

  // 64 rows of kWidest doubles fit in any GPU's shared memory.
  static constexpr int kMostSides = 32, kWidest = 88;

  TK_INLINE static int64_t parts(const Problem& p) {
    const int64_t most = lesser(kMostSides, p.n <= kLargestOnGpu ? kWidest - p.n : p.n);
    return p.sides <= most ? 1 : ceil_div(p.sides, most);
  }
  TK_INLINE static int sides_each(const Problem& p) {
    return parts(p) == 1 ? p.sides : ceil_div(p.sides, parts(p));
  }
  TK_INLINE static int width(const Problem& p) { return p.n + sides_each(p); }
  TK_INLINE static int64_t tasks(const Problem& p) { return p.batch * parts(p); }
  TK_INLINE static int cells(const Problem& p) { return p.n * (pitch_of(width(p)) + 1) + 1; }

  struct Part {
    int64_t item, first;
    int sides;

    TK_INLINE Part(const Problem& p, int64_t task)
        : item(parts(p) == 1 ? task : task / parts(p)),
          first((task - item * parts(p)) * sides_each(p)),
          sides(lesser(p.sides - first, sides_each(p))) {}
  };

  template <class Team, class Lane>
  TK_TEAM static void load(const Team& team, const Problem& p, int64_t task, Lane lane) {
    using Real = typename Team::Real;
    const Part part(p, task);
    const int n = p.n, pitch = pitch_of(width(p));
    const Real* b = p.b.of<Real>(part.item) + part.first * p.b.col;
    load_matrix<false>(team, p.a.of<Real>(part.item), p.a, n, n, lane, 0, pitch);
    load_matrix<false>(team, b, p.b, n, part.sides, lane, n, pitch);
    for (int j = n + part.sides; j < width(p); ++j) TK_SHARE(team, i, 0, n) lane[i * pitch + j] = 0;
  }

  template <class Team>
  TK_TEAM static void compute(const Team& team, const Problem& p) {
    const int n = p.n, end = width(p), pitch = pitch_of(end);
    auto* a = team.cells();
    eliminate(team, n, end, pitch);
    find_tiny_pivots(team, n, pitch);
    TK_SHARE(team, j, n, end) a[(n - 1) * pitch + j] /= a[(n - 1) * pitch + n - 1];
    for (int k = n - 1; k > 0; --k) {
      team.sync();
      TK_SHARE(team, i, 0, k) {
        auto* row = a + i * pitch;
        for (int j = n; j < end; ++j) {
          const auto rest = row[j] - row[k] * a[k * pitch + j];
          row[j] = i == k - 1 ? rest / row[i] : rest;
        }
      }
    }
  }

  template <class Team, class Lane>
  TK_TEAM static void store(const Team& team, const Problem& p, int64_t task, Lane lane) {
    using Real = typename Team::Real;
    const Part part(p, task);
    const int n = p.n, pitch = pitch_of(width(p));
    Real* x = static_cast<Real*>(p.x) + (part.item * p.sides + part.first) * n;
    for (int j = 0; j < part.sides; ++j) {
      TK_SHARE(team, i, 0, n) x[j * n + i] = lane[i * pitch + n + j];
    }
    if (team.rank() == 0 && part.first == 0) p.info[part.item] = lane[n * pitch + n];
  }

  template <class Team>
  TK_TEAM static bool needs_review(const Team& team, const Problem& p) {
    return Team::any(team.cells()[p.n * pitch_of(width(p))] != 0);
  }

  template <class Team, class Lane>
  TK_TEAM static void review(const Team& team, const Problem& p, int64_t task, Lane lane,
                             bool was_stored, uint32_t* integers) {
    const Part part(p, task);
    const int n = p.n, notes = n * pitch_of(width(p));
    const bool in_doubt = was_stored && part.first == 0 && lane[notes] != 0 && lane[notes + n] == 0;
    check_exactly<false>(team, p, part.item, in_doubt, integers);
  }

 private:
  // No multiplier is above 1, so a pivot's terms are no larger than the entries above it.
  template <class Team>
  TK_TEAM static void find_tiny_pivots(const Team& team, int n, int pitch) {
    using Vec = typename Team::Vec;
    Vec *a = team.cells(), &found = a[n * pitch];
    TK_SHARE(team, k, 1, n) {
      Vec above{};
      TK_UNROLL
      for (int i = 0; i < k; ++i) above = greater(above, magnitude(a[i * pitch + k]));
      const auto tiny = magnitude(a[k * pitch + k]) <= above * tiny_share<typename Team::Real>();
      Team::set_where(tiny, found);
    }
  }

  template <class Team>
  TK_TEAM static void eliminate(const Team& team, int n, int end, int pitch) {
    using Vec = typename Team::Vec;
    using Ints = typename Team::Ints;
    Vec *a = team.cells(), *multipliers = a + n * pitch;
    Ints info{};
    if (team.rank() == 0) multipliers[0] = Vec{};
    for (int k = 0; k < n; ++k) {
      const Vec displaced = a[k * pitch + k];
      Vec pivot = displaced;
      Ints row = Ints{} + k;
      TK_UNROLL
      for (int i = k + 1; i < n; ++i) {
        const Vec value = a[i * pitch + k];
        const auto larger = magnitude(value) > magnitude(pivot);
        pivot = larger ? value : pivot;
        row = larger ? Ints{} + i : row;
      }
      info = info == 0 && pivot == 0 ? info + k + 1 : info;
      // A true division, so that a row which repeats the pivot's cancels exactly.
      TK_SHARE(team, i, k + 1, n) {
        const Vec value = row == i ? displaced : a[i * pitch + k];
        multipliers[i] = pivot == 0 ? value : value / pivot;
      }
      team.sync();
      if (team.rank() == 0) a[k * pitch + k] = pivot;
      TK_SHARE(team, j, k + 1, end) {
        const Vec top = Team::gather(a + j, row * pitch);
        Team::scatter(a + j, row * pitch, a[k * pitch + j]);
        a[k * pitch + j] = top;
        subtract<Team>(top, multipliers, a + j, pitch, k + 1, n);
      }
      team.sync();
    }
    if (team.rank() == 0) multipliers[n] = Team::to_real(info);
  }
};

}  // namespace torchkeel::linalg

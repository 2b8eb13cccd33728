// Symmetric eigenproblems: scale, reduce to tridiagonal form, sweep, and sort.
//
// Q is a product of reflections and rotations, so it is orthogonal however close the eigenvalues
// are. It overwrites the matrix, which lets 64 by 64 doubles fit in any GPU's shared memory.
#pragma once

#include "common/linalg/qr_sweeps.h"

namespace torchkeel::linalg {

// After `compute`, the row `u` has the eigenvalues, `v` has each one's place in ascending order,
// and the first note is `info`.
struct Eigh {
  using Problem = EighProblem;

  TK_INLINE static int64_t tasks(const Problem& p) { return p.batch; }
  TK_INLINE static int cells(const Problem& p) {
    return p.n * (pitch_of(p.n) + 4) + EighCells<float>::kNotes;
  }

  template <class Team, class Lane>
  TK_TEAM static void load(const Team& team, const Problem& p, int64_t item, Lane lane) {
    const int n = p.n;
    load_matrix<true>(team, p.a.of<typename Team::Real>(item), p.a, n, n, lane, 0, pitch_of(n));
  }

  template <class Team>
  TK_TEAM static void compute(const Team& team, const Problem& p) {
    using Vec = typename Team::Vec;
    using Ints = typename Team::Ints;
    const int n = p.n;
    const EighCells<Vec> m(team.cells(), n);

    const Ints exponent = highest_exponent(team, m);
    const auto finite = exponent != Team::Limits::kNotFinite;
    const Scaling<Team> scaling(exponent, Team::Limits::kPeakExponent);
    TK_SHARE(team, i, 0, n) {
      for (int j = 0; j <= i; ++j) {
        Vec& entry = m.a[i * m.pitch + j];
        m.a[j * m.pitch + i] = entry = finite ? scaling.apply(entry) : Vec{};
      }
    }
    team.sync();

    tridiagonalise(team, m);
    if (p.vectors != nullptr) form_q(team, m);
    QrSweeps<Team>::run(team, m, p.vectors != nullptr);

    TK_SHARE(team, i, 0, n) {
      Ints place{};
      for (int j = 0; j < i; ++j) place = m.d[j] <= m.d[i] ? place + 1 : place;
      for (int j = i + 1; j < n; ++j) place = m.d[j] < m.d[i] ? place + 1 : place;
      m.u[i] = scaling.undo(m.d[i]), m.v[i] = Team::to_real(place);
    }
    if (team.rank() == 0) {
      m.notes[0] = finite ? m.notes[QrSweeps<Team>::kUnconverged] : Vec{} + Problem::kNotFinite;
    }
  }

  template <class Team, class Lane>
  TK_TEAM static void store(const Team& team, const Problem& p, int64_t item, Lane lane) {
    using Real = typename Team::Real;
    const int n = p.n, pitch = pitch_of(n), u = n * (pitch + 2), v = u + n;
    Real* values = static_cast<Real*>(p.values) + item * n;
    TK_SHARE(team, i, 0, n) values[int(lane[v + i])] = lane[u + i];
    if (team.rank() == 0) p.info[item] = lane[v + n];
    if (p.vectors == nullptr) return;
    for (int j = 0; j < n; ++j) {
      Real* column = static_cast<Real*>(p.vectors) + (item * n + int(lane[v + j])) * n;
      TK_SHARE(team, i, 0, n) column[i] = lane[i * pitch + j];
    }
  }

  template <class Team>
  TK_TEAM static bool needs_review(const Team&, const Problem&) {
    return false;
  }

  template <class... Unused>
  TK_TEAM static void review(const Unused&...) {}

 private:
  template <class Team, class Vec>
  TK_TEAM static auto highest_exponent(const Team& team, const EighCells<Vec>& m) {
    using Ints = typename Team::Ints;
    TK_SHARE(team, i, 0, m.n) {
      Ints highest{};
      for (int j = 0; j <= i; ++j) {
        highest = greater(highest, Team::exponent(m.a[i * m.pitch + j]));
      }
      m.u[i] = Team::with_exponent(highest);
    }
    team.sync();
    Ints highest{};
    for (int i = 0; i < m.n; ++i) highest = greater(highest, Team::exponent(m.u[i]));
    return highest;
  }
};

}  // namespace torchkeel::linalg

// Householder's reduction of a symmetric matrix to Q T Q' with T tridiagonal, in place.
#pragma once

#include "common/linalg/range.h"

namespace torchkeel::linalg {

// The eigensolver's cells: the matrix, T's diagonal and off-diagonal, two spare rows and a few
// notes.
template <class Vec>
struct EighCells {
  static constexpr int kNotes = 3;

  TK_INLINE EighCells(Vec* cells, int order)
      : n(order),
        pitch(pitch_of(n)),
        a(cells),
        d(a + n * pitch),
        e(d + n),
        u(e + n),
        v(u + n),
        notes(v + n) {}

  int n, pitch;
  Vec *a, *d, *e, *u, *v, *notes;
};

// Step k reflects by I - tau v v', and leaves tau on the diagonal with v to its right. A thread has
// a row, and keeps both triangles up to date: that costs threads in step with each other nothing.
template <class Team, class Vec>
TK_TEAM void tridiagonalise(const Team& team, const EighCells<Vec>& m) {
  constexpr auto kTiny = Range<typename Team::Real>::kTiny;
  const int n = m.n;
  const Vec zero{}, one = zero + 1;
  for (int k = 0; k + 1 < n; ++k) {
    Vec* top = m.a + k * m.pitch;
    const Vec head = top[k + 1], tail = dot(top, top, 1, k + 2, n);
    const auto reflects = tail > kTiny * kTiny;
    const Vec length = Team::sqrt(head * head + tail);
    const Vec image = reflects ? (head < 0 ? length : -length) : head;
    const Vec tau = reflects ? (image - head) / image : zero;
    const Vec shrink = reflects ? one / (head - image) : zero;
    TK_SHARE(team, i, k + 1, n) m.v[i] = i == k + 1 ? one : top[i] * shrink;
    if (team.rank() == 0) m.d[k] = top[k], m.e[k] = image, top[k] = tau;
    team.sync();
    TK_SHARE(team, i, k + 1, n) {
      m.u[i] = tau * dot(m.v, m.a + i * m.pitch, 1, k + 1, n);
      top[i] = m.v[i];
    }
    team.sync();
    const Vec overlap = tau * dot(m.u, m.v, 1, k + 1, n);
    TK_SHARE(team, i, k + 1, n) {
      Vec* __restrict__ row = m.a + i * m.pitch;
      const Vec* __restrict__ u = m.u, * __restrict__ v = m.v;
      const Vec of_u = v[i], of_v = u[i] - overlap * v[i];
      TK_UNROLL
      for (int j = k + 1; j < n; ++j) row[j] -= of_u * u[j] + of_v * v[j];
    }
    team.sync();
  }
  if (team.rank() == 0) m.d[n - 1] = m.a[(n - 1) * m.pitch + n - 1];
  team.sync();
}

// Multiplies the reflections out, last first, so that Q grows over those that have been used. A
// thread has a column.
template <class Team, class Vec>
TK_TEAM void form_q(const Team& team, const EighCells<Vec>& m) {
  const int n = m.n, pitch = m.pitch;
  for (int corner = n - 1; corner >= 0; --corner) {
    TK_SHARE(team, j, corner, n) {
      m.a[j * pitch + corner] = m.a[corner * pitch + j] = j == corner ? Vec{} + 1 : Vec{};
    }
    team.sync();
    if (corner == 0) break;
    const Vec* v = m.a + (corner - 1) * pitch;
    TK_SHARE(team, j, corner, n) {
      subtract<Team>(v[corner - 1] * dot(v, m.a + j, pitch, corner, n), v, m.a + j, pitch, corner,
                     n);
    }
    team.sync();
  }
}

}  // namespace torchkeel::linalg

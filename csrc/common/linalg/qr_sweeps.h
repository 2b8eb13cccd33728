// Implicit QR sweeps with Wilkinson's shift, which make a tridiagonal matrix diagonal.
//
// A sweep is a serial chain of rotations. One thread works them out and leaves their cosines and
// sines in the spare rows; the team then applies them, each thread to its row of Q. Each lane has
// its own unreduced block, and outside it a rotation is the identity.
#pragma once

#include "common/linalg/tridiagonal.h"

namespace torchkeel::linalg {

template <class Team>
class QrSweeps {
  using Real = typename Team::Real;
  using Vec = typename Team::Vec;
  using Ints = typename Team::Ints;
  using Limits = Range<Real>;

  // An eigenvalue usually takes two sweeps. One that takes more than kPatience lies among entries
  // too unequal to converge relative to each other, so the test becomes relative to the matrix.
  static constexpr int kPatience = 10, kMostSweepsEach = 30;

 public:
  // The notes that `run` leaves: the rows that the last sweep rotated, and the values not found.
  enum Note { kFirst, kLast, kUnconverged };

  TK_TEAM static void run(const Team& team, const EighCells<Vec>& m, bool vectors) {
    QrSweeps chain(team.led_cells(), m.n);
    const bool leads = team.leads();
    for (int sweep = 0; sweep < kMostSweepsEach * m.n; ++sweep) {
      if (!team.sync_any(leads && chain.sweep())) break;
      if (!vectors) continue;
      rotate(team, m);
      team.sync();
    }
    if (leads) chain.m_.notes[kUnconverged] = Team::to_real(chain.high_);
    team.sync();
  }

 private:
  TK_TEAM QrSweeps(Vec* cells, int n) : m_(cells, n), high_(Ints{} + n - 1) {}

  // Moves `high_` up past the values that have converged. Returns the first row of its block.
  TK_TEAM Ints deflate() {
    const Ints before = high_;
    Ints low = high_;
    for (int i = Team::most(high_) - 1; i >= 0 && Team::any(low <= i + 1); --i) {
      const Vec beside = magnitude(m_.d[i]) + magnitude(m_.d[i + 1]);
      const auto reached = low == i + 1;
      const auto splits = reached && magnitude(m_.e[i]) <= beside * Limits::kRoundoff + floor_;
      m_.e[i] = splits ? Vec{} : m_.e[i];
      high_ = splits && high_ == i + 1 ? high_ - 1 : high_;
      low = reached && (!splits || high_ == i) ? low - 1 : low;
    }
    waited_ = high_ == before ? waited_ + 1 : Ints{};
    floor_ = waited_ > kPatience ? Vec{} + Limits::kRoundoff * Limits::kPeak / 2 : floor_;
    return low;
  }

  // The eigenvalue of the block's last 2 by 2 that is nearer to its last entry.
  TK_TEAM Vec shift(int rows) const {
    const Ints above = high_ > 0 ? high_ - 1 : high_;
    const Vec last = Team::gather(m_.d, high_, rows), off = Team::gather(m_.e, above, rows);
    const Vec half_gap = (Team::gather(m_.d, above, rows) - last) / 2;
    const Vec radius = Team::sqrt(half_gap * half_gap + off * off);
    return last - off * off / (half_gap < 0 ? half_gap - radius : half_gap + radius);
  }

  // Chases the bulge down the block. Returns false if there is none left.
  TK_TEAM bool sweep() {
    const Vec zero{}, one = zero + 1;
    const Ints low = deflate(), high = high_;
    const int last = Team::most(high), first = Team::least(high > 0 ? low : Ints{} + last);
    m_.notes[kFirst] = zero + Real(first), m_.notes[kLast] = zero + Real(last);
    if (last == 0) return false;

    const int rows = last + 1;
    Vec *d = m_.d, *e = m_.e;
    Vec x = Team::gather(d, low, rows) - shift(rows), cosine = one, sine = one, moved = zero;
    for (int i = first; i < last; ++i) {
      const auto inside = low <= i && high > i;
      const Vec bulge = sine * e[i], off = cosine * e[i], upper = d[i] - moved, lower = d[i + 1];
      const Vec square = x * x + bulge * bulge, length = Team::sqrt(square);
      const auto turns = inside && square > Limits::kTiny * Limits::kTiny;
      const Vec c = turns ? x / length : one, s = turns ? bulge / length : zero;
      const Vec mixed = (lower - upper) * s + 2 * c * off;
      if (i > first) e[i - 1] = inside && low < i ? (turns ? length : x) : e[i - 1];
      moved = inside ? s * mixed : moved;
      d[i] = inside ? upper + moved : d[i];
      x = inside ? c * mixed - off : x;
      cosine = inside ? c : cosine, sine = inside ? s : sine;
      m_.u[i] = c, m_.v[i] = s;
    }
    Team::scatter(d, high, Team::gather(d, high, rows) - moved, rows);
    Team::scatter(e, high > 0 ? high - 1 : high, high > 0 ? x : zero, rows);
    return true;
  }

  TK_TEAM static void rotate(const Team& team, const EighCells<Vec>& m) {
    const int first = Team::first_lane(m.notes[kFirst]), last = Team::first_lane(m.notes[kLast]);
    const Vec* __restrict__ cosines = m.u, * __restrict__ sines = m.v;
    TK_SHARE(team, r, 0, m.n) {
      Vec* __restrict__ row = m.a + r * m.pitch;
      Vec left = row[first];
      TK_UNROLL
      for (int i = first; i < last; ++i) {
        const Vec right = row[i + 1], c = cosines[i], s = sines[i];
        row[i] = c * left + s * right;
        left = c * right - s * left;
      }
      row[last] = left;
    }
  }

  EighCells<Vec> m_;
  Ints high_, waited_{};
  Vec floor_ = Vec{} + Limits::kTiny;
};

}  // namespace torchkeel::linalg

// The algorithms for small matrices are written once, for a team that works on one task in fast
// memory. On a GPU a team is n threads, and a cell of that memory is one number. On the CPU it is
// one thread, and a cell is a vector with a lane for each of several tasks. So the algorithms
// choose with `?:`, which works lane by lane, and branch only on `any`. A lane never affects
// another.
//
// A team has:
//   Real, Vec, Ints, Limits  a number, a cell, integers of the same shape, and the number's Range
//   rank(), size()           this thread's place in it
//   cells()                  its memory
//   leads(), led_cells()     whether this thread does some team's serial work, and its memory
//   sync(), sync_any(flag)   a barrier, and one that says whether any team's thread set `flag`
//   sqrt, exponent, with_exponent, to_real, gather, scatter, set_where    lane by lane
//   gather and scatter may be told how many cells their index can reach
//   product(x, y)            x y, which a GPU may fuse with the sum that follows, and a CPU rounds
//   any, least, most, first_lane                                          across the lanes
//
// An algorithm has `tasks` and `cells`, which size its work, and `load`, `compute`, `store` and
// `review`. All but `compute` see one lane, as an array of numbers. `review` may correct the `info`
// of a task that `was_stored`, and has integers to work in, which may be the cells' own memory.
// `needs_review` says whether it has anything to do in any lane.
#pragma once

#include "common/linalg/problem.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TK_TEAM __device__ __forceinline__
#define TK_UNROLL _Pragma("unroll 4")
#elif defined(__SYCL_DEVICE_ONLY__)
#define TK_TEAM TK_INLINE
#define TK_UNROLL _Pragma("unroll 4")
#else
#define TK_TEAM TK_INLINE
#define TK_UNROLL
#endif

// Shares the indices from `begin` up to `end` among the team's threads.
#define TK_SHARE(team, i, begin, end) \
  for (int i = (begin) + (team).rank(); i < (end); i += (team).size())

namespace torchkeel::linalg {

// An odd distance between rows lets threads walk rows or columns with no bank conflict.
TK_INLINE constexpr int pitch_of(int columns) { return columns | 1; }

template <class Vec>
TK_TEAM Vec magnitude(Vec x) {
  return x < 0 ? -x : x;
}

// The sum of x[i] * y[i * step] for i from `begin` up to `end`.
template <class Vec>
TK_TEAM Vec dot(const Vec* x, const Vec* y, int step, int begin, int end) {
  Vec sum{};
  TK_UNROLL
  for (int i = begin; i < end; ++i) sum += x[i] * y[i * step];
  return sum;
}

// y[i * step] -= factor * x[i] for i from `begin` up to `end`.
template <class Team, class Vec>
TK_TEAM void subtract(Vec factor, const Vec* __restrict__ x, Vec* __restrict__ y, int step,
                      int begin, int end) {
  TK_UNROLL
  for (int i = begin; i < end; ++i) y[i * step] -= Team::product(factor, x[i]);
}

// Copies a matrix into the lane, from cell `origin` on. With kLower, only its lower triangle is
// read. Neighbouring threads read neighbouring addresses, whichever way round it is stored.
template <bool kLower, class Team, class Lane, class Real>
TK_TEAM void load_matrix(const Team& team, const Real* __restrict__ from, const Matrices& strides,
                         int rows, int cols, Lane lane, int origin, int pitch) {
  if (strides.col < strides.row && cols > 1) {
    TK_SHARE(team, j, 0, cols) {
      TK_UNROLL
      for (int i = 0; i < rows; ++i) {
        if (!kLower || i >= j)
          lane[origin + i * pitch + j] = from[i * strides.row + j * strides.col];
      }
    }
  } else {
    TK_SHARE(team, i, 0, rows) {
      TK_UNROLL
      for (int j = 0; j < (kLower ? i + 1 : cols); ++j) {
        lane[origin + i * pitch + j] = from[i * strides.row + j * strides.col];
      }
    }
  }
}

}  // namespace torchkeel::linalg

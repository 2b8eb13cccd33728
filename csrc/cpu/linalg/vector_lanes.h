// Small matrices on the CPU, vectorised across the batch. They are interleaved entry by entry, so
// every vector is full whatever their order, and no step shuffles or sums across lanes.
#pragma once

#include "common/linalg/cholesky.h"
#include "common/linalg/eigh.h"
#include "common/linalg/solve.h"
#include "cpu/linalg/lanes.h"
#include "cpu/linalg/team.h"

namespace torchkeel::cpu {

template <class Algorithm, class Team>
[[gnu::noinline]] void review_lanes(Team team, const typename Algorithm::Problem& p, int64_t first,
                                    int count) {
  uint32_t integers[linalg::kLargestOnCpu * linalg::pitch_of(linalg::kLargestOnCpu)];
  for (int i = 0; i < count; ++i) {
    Algorithm::review(team, p, first + i, team.lane(i), true, integers);
  }
}

template <class Algorithm, class Team>
void run_lanes(const typename Algorithm::Problem& problem, int64_t first, int count,
               char* scratch) {
  const auto p = problem;  // a copy, which no store to the cells can be thought to change
  const Team team(scratch);
  if (count < Team::kLanes) std::memset(scratch, 0, Algorithm::cells(p) * sizeof(*team.cells()));
  for (int i = 0; i < count; ++i) Algorithm::load(team, p, first + i, team.lane(i));
  Algorithm::compute(team, p);
  for (int i = 0; i < count; ++i) Algorithm::store(team, p, first + i, team.lane(i));
  if (Algorithm::needs_review(team, p)) review_lanes<Algorithm>(team, problem, first, count);
}

template <class Isa, class T>
void LinalgLanes<Isa, T>::run(const linalg::EighProblem& p, int64_t first, int count, char* s) {
  run_lanes<linalg::Eigh, VectorTeam<Isa, T>>(p, first, count, s);
}

template <class Isa, class T>
void LinalgLanes<Isa, T>::run(const linalg::CholeskyProblem& p, int64_t first, int count, char* s) {
  run_lanes<linalg::Cholesky, VectorTeam<Isa, T>>(p, first, count, s);
}

template <class Isa, class T>
void LinalgLanes<Isa, T>::run(const linalg::SolveProblem& p, int64_t first, int count, char* s) {
  run_lanes<linalg::Solve, VectorTeam<Isa, T>>(p, first, count, s);
}

}  // namespace torchkeel::cpu

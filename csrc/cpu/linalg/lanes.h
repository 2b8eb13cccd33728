// The unit of work of linear algebra on the CPU: as many tasks as a vector has lanes.
#pragma once

#include "common/linalg/problem.h"
#include "cpu/isa.h"

namespace torchkeel::cpu {

// Each runs `count` tasks from `first` on. `scratch` has a vector for each cell of the algorithm.
template <class Isa, class T>
struct LinalgLanes {
  static void run(const linalg::EighProblem&, int64_t first, int count, char* scratch);
  static void run(const linalg::CholeskyProblem&, int64_t first, int count, char* scratch);
  static void run(const linalg::SolveProblem&, int64_t first, int count, char* scratch);
};

}  // namespace torchkeel::cpu

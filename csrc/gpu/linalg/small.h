// Linear algebra on matrices up to kLargestOnGpu, on any GPU.
#pragma once

#include "common/linalg/problem.h"
#include "gpu/runtime.h"

namespace torchkeel::gpu {

template <class T>
struct SmallLinalg {
  static void run(const linalg::EighProblem&, const Context&);
  static void run(const linalg::CholeskyProblem&, const Context&);
  static void run(const linalg::SolveProblem&, const Context&);
};

}  // namespace torchkeel::gpu

// Linear algebra on matrices above kLargestOnGpu, through cuSOLVER and cuBLAS.
#pragma once

#include "common/linalg/problem.h"
#include "gpu/runtime.h"

namespace torchkeel::cuda {

template <class T>
struct LargeLinalg {
  static void run(const linalg::EighProblem&, const gpu::Context&);
  static void run(const linalg::CholeskyProblem&, const gpu::Context&);
  static void run(const linalg::SolveProblem&, const gpu::Context&);
};

}  // namespace torchkeel::cuda

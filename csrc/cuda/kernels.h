// The CUDA backend's entry points. Every backend has the same ones.
#pragma once

#include "common/grouped.h"
#include "cuda/context.h"

namespace torchkeel::cuda {

void grouped_gemm(const GroupedProblem& problem, const Context& context);

}  // namespace torchkeel::cuda

// The CPU backend's entry points. Every backend has the same ones.
#pragma once

#include "common/grouped.h"
#include "cpu/context.h"

namespace torchkeel::cpu {

void grouped_gemm(const GroupedProblem& problem, const Context& context);

}  // namespace torchkeel::cpu

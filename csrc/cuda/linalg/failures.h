// Tells the host whether any item of a batch failed.
#pragma once

#include "common/linalg/problem.h"
#include "gpu/runtime.h"

namespace torchkeel::cuda {

// Raises while a CUDA graph is being captured.
void require_waiting(const gpu::Context& context);

// Waits for the context's stream.
void any_failed(const linalg::Problem& problem, const gpu::Context& context, bool* failed);

}  // namespace torchkeel::cuda

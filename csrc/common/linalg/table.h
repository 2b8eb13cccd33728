// The functions of the lazy library `linalg`, for whichever backend is being compiled.
#pragma once

#include <keel/lazy.h>

#include "common/linalg/problem.h"

#if defined(KEEL_BACKEND_CPU)
#include "cpu/context.h"
#else
#include "gpu/runtime.h"
#endif

namespace torchkeel::linalg {

#if defined(KEEL_BACKEND_CPU)
using cpu::Context;
#else
using gpu::Context;
#endif

struct Table {
  static constexpr uint32_t kVersion = 1;

  keel::lazy::Function<const EighProblem&, const Context&> eigh;
  keel::lazy::Function<const CholeskyProblem&, const Context&> cholesky;
  keel::lazy::Function<const SolveProblem&, const Context&> solve;
  // Raises if the host can't wait for results now. It comes first, so a refused call queues
  // nothing.
  keel::lazy::Function<const Context&> require_waiting;
  // Waits for the problem's results, and says whether any `info` is not 0.
  keel::lazy::Function<const Problem&, const Context&, bool*> any_failed;
};

namespace lazy {
KEEL_LAZY_DECLARE(linalg, Table);
}

}  // namespace torchkeel::linalg

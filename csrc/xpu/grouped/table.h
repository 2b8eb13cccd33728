// The functions of the lazy library `xe`, which holds all that is built on SYCL-TLA.
#pragma once

#include <keel/lazy.h>

#include "common/grouped/problem.h"
#include "xpu/context.h"

namespace torchkeel::xpu {

struct XeTable {
  static constexpr uint32_t kVersion = 1;

  keel::lazy::Function<const GroupedProblem&, const Context&> grouped_gemm;
};

namespace lazy {
KEEL_LAZY_DECLARE(xe, XeTable);
}

}  // namespace torchkeel::xpu

// Joins the bindings to whichever backend they are being compiled into. Each header gives a
// class `Launch`, which builds the context of that backend's kernels.
#pragma once

#if defined(KEEL_BACKEND_CPU)
#include "ops/backend_cpu.h"
#else
#include "ops/backend_gpu.h"
#endif

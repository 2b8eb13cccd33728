// Joins the bindings to whichever backend they are being compiled into. Each backend's header gives
// the namespace `backend`, with the kernels, and a class `Launch`, which builds their context.
#pragma once

#if defined(KEEL_BACKEND_CUDA)
#include "ops/backend_cuda.h"
#else
#include "ops/backend_cpu.h"
#endif

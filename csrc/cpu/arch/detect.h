// Finds what this CPU has. Include it only where no instruction-set flag is on: with one, the
// detection itself could raise SIGILL.
#pragma once

#if defined(__x86_64__)
#include "cpu/arch/x86_64/detect.h"
#elif defined(__aarch64__)
#include "cpu/arch/aarch64/detect.h"
#else
#include "cpu/isa.h"

namespace torchkeel::cpu {
inline CpuFeatures detect_features() { return 0; }
}  // namespace torchkeel::cpu
#endif

// The instruction sets of the architecture that is being compiled for, as `Isas`.
#pragma once

#if defined(__x86_64__)
#include "cpu/arch/x86_64/isas.h"
#elif defined(__aarch64__)
#include "cpu/arch/aarch64/isas.h"
#else
#include "cpu/isa.h"

namespace torchkeel::cpu {
using Isas = IsaList<Portable>;
}  // namespace torchkeel::cpu
#endif

// Asks Linux which features of an aarch64 CPU this process may use.
#pragma once

#include <sys/auxv.h>

#include "cpu/arch/aarch64/isas.h"

namespace torchkeel::cpu {

inline CpuFeatures detect_features() {
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which glibc 2.28's headers lack
  return getauxval(AT_HWCAP2) & kHasBf16 ? neon_bf16::Isa::kNeeds : neon::Isa::kNeeds;
}

}  // namespace torchkeel::cpu

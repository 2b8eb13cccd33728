// The instruction sets of aarch64.
#pragma once

#include "cpu/isa.h"

namespace torchkeel::cpu {

namespace aarch64 {
enum : CpuFeatures {
  kNeon = 1 << 0,  // Every CPU has it. The bit keeps its kernels out of the portable path.
  kBf16 = 1 << 1,  // BFMMLA and BFCVTN
};
}  // namespace aarch64

namespace neon {
struct Isa : Portable {
  static constexpr const char *kName = "neon", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = aarch64::kNeon;
  static constexpr bool kHasWholeTile = true;
  static constexpr int kTileVectors = 4;              // it has 32 registers
  static constexpr int64_t kPackedBytes = 512 << 10;  // Neoverse cores have at least 1 MB of L2
};
}  // namespace neon

namespace neon_bf16 {
struct Isa : neon::Isa {
  static constexpr const char *kName = "neon_bf16", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = aarch64::kNeon | aarch64::kBf16;
  static constexpr bool kHasPairs = true;
};
}  // namespace neon_bf16

using Isas = IsaList<Portable, neon::Isa, neon_bf16::Isa>;

}  // namespace torchkeel::cpu

// The instruction sets of x86-64.
#pragma once

#include "cpu/isa.h"

namespace torchkeel::cpu {

namespace x86_64 {
enum : CpuFeatures {
  kAvx2 = 1 << 0,        // with FMA and F16C
  kAvx512 = 1 << 1,      // F, BW, DQ and VL
  kAvx512Bf16 = 1 << 2,  // only where its dot product is worth using
  kAmx = 1 << 3,         // tiles of bf16, which Linux has let this process use
};
}  // namespace x86_64

namespace avx2 {
struct Isa : Portable {
  static constexpr const char *kName = "avx2", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = x86_64::kAvx2;
  static constexpr int kBytes = 32;
  static constexpr bool kPrefersFewPages = true;  // as measured on AMD's
};
}  // namespace avx2

namespace avx512 {
struct Isa : Portable {
  static constexpr const char *kName = "avx512", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = x86_64::kAvx2 | x86_64::kAvx512;
  static constexpr int kBytes = 64, kTileVectors = 4;
  static constexpr int64_t kPackedBytes = 512 << 10;  // its cores have at least 1 MB of L2
};
}  // namespace avx512

namespace avx512_bf16 {
struct Isa : avx512::Isa {
  static constexpr const char *kName = "avx512_bf16", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = avx512::Isa::kNeeds | x86_64::kAvx512Bf16;
  static constexpr bool kHasPairs = true;
  static constexpr bool kFetchesToL1 = true;  // only AMD's take this path
};
}  // namespace avx512_bf16

namespace amx {
struct Isa : avx512_bf16::Isa {
  static constexpr const char *kName = "amx", *kKernels = kName;
  static constexpr CpuFeatures kNeeds = avx512_bf16::Isa::kNeeds | x86_64::kAmx;
  static constexpr bool kHasTileUnit = true, kHasFastLibraryBf16 = true, kFetchesToL1 = false;
};
}  // namespace amx

using Isas = IsaList<Portable, avx2::Isa, avx512::Isa, avx512_bf16::Isa, amx::Isa>;

}  // namespace torchkeel::cpu

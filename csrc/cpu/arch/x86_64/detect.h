// Asks an x86-64 CPU and Linux which features this process may use.
#pragma once

#include <keel/cpu.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/arch/x86_64/isas.h"

namespace torchkeel::cpu {

// A feature needs its instructions in the CPU, and their registers enabled by the operating system.
inline CpuFeatures detect_features() {
  using keel::cpu::all_set;
  const keel::cpu::Level level = keel::cpu::detect();
  if (level != keel::cpu::kAvx512) return level == keel::cpu::kAvx2 ? avx2::Isa::kNeeds : 0;
  constexpr unsigned kAmxBf16 = 1u << 22, kAmxTile = 1u << 24, kAvx512Bf16 = 1u << 5;
  constexpr unsigned kTiles = 0x60000;
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  const bool has_tiles =
      all_set(d, kAmxBf16 | kAmxTile) && all_set(keel::cpu::enabled_registers(), kTiles);
  if (!__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a & kAvx512Bf16)) return avx512::Isa::kNeeds;
  // Linux raises SIGILL at the first tile instruction of a process that has not asked for them.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (has_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0)
    return amx::Isa::kNeeds;
  // The vector dot product has been measured to beat fp32 multiply-adds on AMD's cores alone.
  __get_cpuid(0, &a, &b, &c, &d);
  return b == signature_AMD_ebx ? avx512_bf16::Isa::kNeeds : avx512::Isa::kNeeds;
}

}  // namespace torchkeel::cpu

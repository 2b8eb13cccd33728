// One kernel for several instruction sets. A file in EACH_CPU is compiled once for each, and
// instantiates its templates for `This`. Other files call them through `with_best`.
#pragma once

#include <keel/path_cap.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace keel::cpu {

// kBytes is the width of a vector register.
struct Portable {
  static constexpr int kBytes = 16;
};

#if defined(__x86_64__)
// With FMA and F16C.
struct Avx2 {
  static constexpr int kBytes = 32;
};
// F, BW, DQ and VL.
struct Avx512 {
  static constexpr int kBytes = 64;
};
#endif

#if defined(KEEL_THIS_CPU)
using This = KEEL_THIS_CPU;
// With an instruction set's flags, the detection itself could raise SIGILL.
#elif defined(__x86_64__)

enum Level { kPortable, kAvx2, kAvx512 };
inline constexpr const char* kNames[] = {"portable", "avx2", "avx512"};

constexpr bool all_set(unsigned value, unsigned bits) { return (value & bits) == bits; }

// The registers that the operating system saves. Ask only where `detect` has found AVX2.
inline unsigned enabled_registers() {
  unsigned low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

inline Level detect() {
  constexpr unsigned kYmm = 0x6, kZmm = 0xe0;
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all_set(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) ||
      !all_set(enabled_registers(), kYmm)) {
    return kPortable;
  }
  const bool wide = all_set(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return wide && all_set(enabled_registers(), kZmm) ? kAvx512 : kAvx2;
}

// Calls `kernel` with the best instruction set that this CPU has and KEEL_CPU allows.
template <class Kernel>
decltype(auto) with_best(Kernel&& kernel) {
  static const int present = detect(), allowed = path_cap("KEEL_CPU", kNames);
  if (present >= kAvx512 && allowed >= kAvx512) return kernel(Avx512{});
  if (present >= kAvx2 && allowed >= kAvx2) return kernel(Avx2{});
  return kernel(Portable{});
}

#else

template <class Kernel>
decltype(auto) with_best(Kernel&& kernel) {
  return kernel(Portable{});
}

#endif

}  // namespace keel::cpu

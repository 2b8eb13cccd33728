// What vector code needs to know of an instruction set, with the values for none in particular.
// Each architecture's own are in arch/, where each has a namespace of its own. Vector code is a
// template over them, so what is compiled with one's flags can't be linked in for another.
#pragma once

#include <cstdint>

namespace torchkeel::cpu {

// A set of the bits that an architecture defines.
using CpuFeatures = uint32_t;

struct Portable {
  // Of the path, and of its kernels in the catalogue.
  static constexpr const char *kName = "portable", *kKernels = "cpu";
  static constexpr CpuFeatures kNeeds = 0;
  // A register tile is kTileRows rows of kTileVectors vectors: as many sums as leave registers free
  // for one row of B and one value of A.
  static constexpr int kBytes = 16, kTileRows = 6, kTileVectors = 2;
  // How much of a packed operand stays in L2.
  static constexpr int64_t kPackedBytes = 256 << 10;
  // Whether its Primitives have a loop of their own for a whole register tile.
  static constexpr bool kHasWholeTile = false;
  // Whether it multiplies bf16 terms in groups, and has an instruction that rounds to bf16.
  static constexpr bool kHasPairs = false;
  // Whether it does so on a unit of its own, beside the vector unit.
  static constexpr bool kHasTileUnit = false;
  // Whether torch's own GEMM is fast in bf16 there.
  static constexpr bool kHasFastLibraryBf16 = false;
  // Whether its cores read a few pages of memory at once faster than many.
  static constexpr bool kPrefersFewPages = false;
  // Whether they stream 8- and 16-bit rows faster through prefetches into L1 than into L2.
  static constexpr bool kFetchesToL1 = false;
};

// Instruction sets, from the least preferred to the most.
template <class... Isa>
struct IsaList {};

}  // namespace torchkeel::cpu

// The instruction sets that vector code is instantiated for.
#pragma once

namespace torchkeel::cpu {

// A register tile is kTileRows rows of kTileVectors vectors: as many sums as leave registers free
// for one row of B and one value of A.
struct Portable {
  static constexpr int kBytes = 16, kTileRows = 6, kTileVectors = 2;
};
struct Avx2 {
  static constexpr int kBytes = 32, kTileRows = 6, kTileVectors = 2;
};
struct Avx512 {
  static constexpr int kBytes = 64, kTileRows = 6, kTileVectors = 4;
};
struct Amx : Avx512 {};

}  // namespace torchkeel::cpu

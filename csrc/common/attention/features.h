// What a call may ask of a kernel beyond plain attention. A portable kernel has every feature. A
// tuned one lists its own, so a new feature takes the portable path until a kernel adds it.
#pragma once

namespace torchkeel {

using Features = unsigned;

namespace feature {
enum : Features {
  // These change a score or its weight; see scores.h.
  kGain = 1 << 0,  // the scale can't wait for the softmax: it isn't positive, or a change follows
  kSoftcap = 1 << 1,
  kAlibi = 1 << 2,
  kDropout = 1 << 3,
  kBias = 1 << 4,

  kOwnValueSize = 1 << 16,  // v's head size differs from q's
  kOddPages = 1 << 17,      // a sequence or page starts off a multiple of 8 rows
  kExpanded = 1 << 18,      // an input has a stride of 0
  kEmpty = 1 << 19,         // there are no queries or no keys
  kMask = 1 << 20,          // see masks.h
  kSinks = 1 << 21,
  kUnusedRows = 1 << 22,  // a sequence may end before its rows do
  kBytes = 1 << 23,       // keys and values have 8 bits, and scales
  kMixedStep = 1 << 24,   // queries lie end to end, and keys in a cache
};
}  // namespace feature

constexpr bool serves(Features kernel, Features call) { return (call & ~kernel) == 0; }

}  // namespace torchkeel

// One sequence of a call: where its queries and keys lie, and which of them see each other.
#pragma once

#include "common/math.h"

namespace torchkeel {

// Positions within a sequence are ints, and sums of two of them must not overflow.
inline constexpr int kMostRows = 1 << 29;

struct Range {
  int begin, end;

  TK_INLINE int size() const { return end - begin; }
  TK_INLINE bool has(int position) const { return position >= begin && position < end; }
};

// The mask: what each position on one side (queries or keys) sees of the `length` on the other.
struct Band {
  int low, high, length;

  TK_INLINE int first(int position) const { return clamped(position + low, 0, length); }
  TK_INLINE int end(int position) const { return clamped(position + high, 0, length); }
};

// One side of a sequence: `length` rows from `begin` on, in one item of a tensor.
struct Extent {
  int item, begin, length;
};

struct Sequence {
  int index;  // in the batch; -1 for rows that belong to no sequence, and see nothing
  Extent q, k;

  // Masks align at the bottom right: query i stands where key i + shift() does.
  TK_INLINE int shift() const { return k.length - q.length; }
};

}  // namespace torchkeel

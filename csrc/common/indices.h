// A tensor of offsets, lengths or page numbers, as the kernels see it.
#pragma once

#include "common/math.h"

namespace torchkeel {

// int32 or int64 values, with any stride. Absent where `data` is null.
struct Indices {
  const void* data;
  int64_t stride;
  bool wide;

  TK_INLINE explicit operator bool() const { return data != nullptr; }

  // The same view, moved on by `elements` of memory: another row of a table.
  TK_INLINE Indices from(int64_t elements) const {
    return {static_cast<const char*>(data) + elements * (wide ? 8 : 4), stride, wide};
  }

  TK_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

struct Span {
  int64_t begin, end;

  TK_INLINE int64_t size() const { return end - begin; }
};

}  // namespace torchkeel

// Descriptors for Hopper's copy engine (TMA), over tensors of 16-bit elements.
//
// Every box is 64 elements wide, and lands in shared memory with the 128-byte swizzle that wgmma
// reads. Parts of a box outside the tensor read as zeros, and are not written.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "common/dtype.h"

namespace torchkeel::cuda {

struct Axis {
  int64_t size, stride;  // in elements
};

// Coordinates are (column, row, outer...). A box has `box_rows` rows.
CUtensorMap tensor_map(const void* data, int64_t width, Axis rows, int box_rows,
                       std::initializer_list<Axis> outer);

// Which end of its boxes a ragged map can clip.
enum class Clips { kLast, kFirst };

// A map whose boxes stop at a row that each copy chooses, so that one descriptor serves every group
// and no copy reaches into the next. The rows appear as two axes with the same stride: the first is
// one box long and does the clipping, the second slides it along the tensor. Coordinates are
// (column, skip, end, outer...), with `skip` and `end` from RaggedBox.
//
// For a box whose first row is clipped, the engine touches the map's origin. With kLast, that lies
// before the tensor.
CUtensorMap ragged_tensor_map(const void* data, int64_t width, Axis rows, int box_rows,
                              std::initializer_list<Axis> outer, Clips = Clips::kLast);

struct RaggedBox {
  int skip, end;

  // For the box that starts at row `first`, where only `count` rows from there on may be touched.
  TK_INLINE RaggedBox(int first, int count, int box_rows)
      : skip(count < box_rows ? box_rows - count : 0), end(first + box_rows - skip) {}

  // For a map that clips kFirst, where all but the first `count` may.
  TK_INLINE static RaggedBox without_first(int first, int count) {
    RaggedBox box(first + count, 0, 0);
    box.skip = -count;
    return box;
  }
};

}  // namespace torchkeel::cuda

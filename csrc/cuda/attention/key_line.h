// Shares out caches whose lengths are on the device, where all sequences have as many queries. It
// needs no kernel that plans, and its workers all end together.
//
// The caches are laid end to end, and that line is cut into equal stretches. A team takes each,
// with one worker for each of a sequence's tiles, so that those read the same rows at the same
// time. Every warp that needs to finds its place on the line for itself.
#pragma once

#include "common/attention/tiling.h"
#include "cuda/context.h"

namespace torchkeel::cuda {

// How a kernel takes work.
struct Workers {
  int rows, fold, step;  // as for Tiling
  int count;             // that run at once
  int least_keys;        // that are worth a split
  bool guard = false;    // whether they look for bad indices themselves
  bool walk = false;     // whether they can follow a KeyLine in this call
};

// Lengths along it count steps.
struct KeyLine {
  int teams = 0;  // 0 where there is no line
  Divisor tiles, step;
  int start;  // what a sequence adds to the line besides its keys, since a Work takes time to start
  int least;  // of a stretch

  KeyLine() = default;
  // There is none where the problem doesn't suit one. `tiling` has no splits.
  KeyLine(const AttentionProblem&, const Tiling& tiling, const Workers&);

  TK_INLINE explicit operator bool() const { return teams > 0; }

  // A split has a slot of the Partials, with all its sequence's rows.
  int slots() const { return 2 * teams; }

  // To follow the kernel. It also guards so many sequences.
  void merge(const AttentionProblem&, const Partials<float>&, int guarded, const Context&) const;
};

}  // namespace torchkeel::cuda

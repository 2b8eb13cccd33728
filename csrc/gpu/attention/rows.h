// The small kernels around attention, which every path of a GPU shares.
#pragma once

#include "common/attention/append.h"
#include "common/attention/tiling.h"
#include "gpu/runtime.h"

namespace torchkeel::gpu {

// What a portable kernel computes. A tuned one that knows each softmax only by its log-sum-exp
// leaves it the rows whose peaks are too large for that.
enum class Scope { kAll, kLargePeaks };

template <class Real>
Partials<Real> allocate_partials(const AttentionProblem& p, int splits, const Context& context) {
  if (splits == 1) return {};
  return Partials<Real>::in(context.allocator.get<Real>(Partials<Real>::count(p, splits)), p,
                            splits);
}

// Writes the output and log-sum-exp from those of the splits.
template <class Real>
void merge_splits(const AttentionProblem&, Partials<Real>, int splits, const Context&);

// Allocates and fills in the gradients' working memory.
template <class Real>
void find_statistics(const AttentionProblem&, AttentionGradients&, const Context&);

template <class Real>
void find_bias_gradient(const AttentionProblem&, const AttentionGradients&, const Context&);

// Writes the results of the rows that `seqused_q` and `seqused_k` leave out. Forward has no
// gradients.
template <Family>
void clear_unused(const AttentionProblem&, const AttentionGradients&, const Context&);

// Contiguous tensors, as bytes.
struct Results {
  struct {
    void* data;
    int64_t bytes;
  } at[5];
};

// Follows the other kernels, and turns what a bad index has touched into NaN. `all` are backward's
// gradients.
template <Family>
void guard(const AttentionProblem&, const Results& all, const Context&);

template <class Real>
void append_to_cache(const AttentionProblem&, const AppendProblem&, const Context&);

}  // namespace torchkeel::gpu

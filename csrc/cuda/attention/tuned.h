// CUDA's tuned attention kernels, and the features that each has.
#pragma once

#include "common/attention/problem.h"
#include "cuda/context.h"

namespace torchkeel::cuda {

inline constexpr Features kSm80Features = feature::kGain | feature::kSoftcap | feature::kAlibi |
                                          feature::kDropout | feature::kOwnValueSize |
                                          feature::kOddPages | feature::kExpanded | feature::kEmpty;

template <Family, class T, int kHead>
void attention_sm80(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_decode_sm80(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_backward_sm80(const AttentionProblem&, const AttentionGradients&, const Context&);

// The one pair of head sizes, of q and of v, for which sm90 has kernels where the two differ.
inline constexpr int kSm90Unequal[] = {192, 128};

// The copy engine takes no empty tensor, and no stride of 0. Its boxes have a multiple of 8 rows,
// and must not cross a page.
inline Features sm90_features(const AttentionProblem& p) {
  const bool has_sizes =
      round_up(p.head_size, 64) == kSm90Unequal[0] && round_up(p.value_size, 64) == kSm90Unequal[1];
  return feature::kGain | feature::kSoftcap | feature::kAlibi | feature::kDropout |
         (has_sizes ? feature::kOwnValueSize : 0u);
}

template <Family, class T, int kHead>
void attention_sm90(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_backward_sm90(const AttentionProblem&, const AttentionGradients&, const Context&);

}  // namespace torchkeel::cuda

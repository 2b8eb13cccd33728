// CUDA's tuned attention kernels, and the features that each has.
#pragma once

#include "common/attention/problem.h"
#include "cuda/context.h"
#include "gpu/attention/served.h"

namespace torchkeel::cuda {

using gpu::Served;

// Each of these is compiled apart, so that a call pays for no registers that it doesn't need.
enum class Form {
  kPlain,
  kCache,  // forward over pages, or with folded heads and splits
  kPaged,  // forward over pages alone, on sm90
  kPairs,  // with a mask or a bias
};

// What the products of an sm90 kernel are given.
enum class Operands {
  kStored,
  kWidened,  // keys and values of 8 bits, widened in shared memory
  kFp8,      // queries and keys in e4m3, and values that are widened from it
};

inline bool has_pairs(const AttentionProblem& p) { return p.mask || p.scores.bias; }

// Of all tuned kernels. For a mask, all but decoding need `with_block_mask`.
inline constexpr Features kTunedFeatures =
    feature::kGain | feature::kSoftcap | feature::kAlibi | feature::kDropout | feature::kBias |
    feature::kMask | feature::kSinks | feature::kUnusedRows | feature::kMixedStep;

AttentionProblem with_block_mask(AttentionProblem, const Context&);

inline constexpr Features kSm80Features = kTunedFeatures | feature::kOwnValueSize |
                                          feature::kOddPages | feature::kExpanded | feature::kEmpty;

// In 16 bits, the form kPairs also has kBytes.
template <Form, class T, int kHead>
Served attention_sm80(const AttentionProblem&, const Context&);
// `Stored` is the type of the keys and values.
template <class Stored, int kHead>
Served attention_decode_sm80(const AttentionProblem&, const Context&);
template <Form, class T, int kHead>
void attention_backward_sm80(const AttentionProblem&, const AttentionGradients&, const Context&);

// The form kPlain in fp16, within the instructions and the shared memory of sm_75.
template <int kHead>
Served attention_sm75(const AttentionProblem&, const Context&);
template <int kHead>
void attention_backward_sm75(const AttentionProblem&, const AttentionGradients&, const Context&);

inline bool suits_sm75(const AttentionProblem& p) {
  return p.dtype == DType::kFp16 && p.widest() <= 128 && !has_pairs(p) && !p.pages &&
         !p.has_bytes();
}

// These take any head size, and every form.
template <class T>
Served attention_wide_sm80(const AttentionProblem&, const Context&);
template <class T>
void attention_wide_backward_sm80(const AttentionProblem&, const AttentionGradients&,
                                  const Context&);
template <class T>
void bias_gradient_sm80(const AttentionProblem&, const AttentionGradients&, const Context&);

// The head sizes, of q and of v, for which sm90 has kernels where the two differ. The wide one also
// serves all smaller sizes past 256, in forward.
inline constexpr int kSm90Unequal[] = {192, 128}, kSm90Wide[] = {576, 512};

inline bool is_sm90_unequal(const AttentionProblem& p) {
  return round_up(p.head_size, 64) == kSm90Unequal[0] &&
         round_up(p.value_size, 64) == kSm90Unequal[1];
}

// The copy engine takes no empty tensor, and no stride of 0. Its boxes have a multiple of 8 rows,
// and must not cross a page. For a bias, see staged_bias.cuh.
inline bool suits_sm90(const AttentionProblem& p, Features needed) {
  if (p.scores.bias && p.scores.bias_dtype != DType::kFp32 && p.scores.bias.key != 2) return false;
  if (has_pairs(p) && (p.pages || p.widest() > 256)) return false;
  if (p.has_bytes() && (has_pairs(p) || p.widest() > 256 || is_sm90_unequal(p))) return false;
  const bool has_sizes = p.widest() > 256
                             ? p.value_size <= kSm90Wide[1]
                             : round_up(p.head_size, 64) == round_up(p.value_size, 64) ||
                                   (is_sm90_unequal(p) && !has_pairs(p));
  return has_sizes && serves(kTunedFeatures | feature::kOwnValueSize | feature::kBytes, needed);
}

template <Form, class T, int kHead>
Served attention_sm90(const AttentionProblem&, const Context&);
template <class T, int kHead>
Served attention_bytes_sm90(const AttentionProblem&, const Context&);
template <Form, class T, int kHead>
void attention_backward_sm90(const AttentionProblem&, const AttentionGradients&, const Context&);
// For a bias that varies with both query and key, and heads of up to 128.
template <class T>
void bias_gradient_sm90(const AttentionProblem&, const AttentionGradients&, const Context&);

}  // namespace torchkeel::cuda

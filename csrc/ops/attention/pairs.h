// From attention's mask, bias and sinks to their places in an AttentionProblem, with their checks.
#pragma once

#include "common/attention/families.h"
#include "ops/attention/inputs.h"

namespace torchkeel {

struct PairArguments {
  Optional mask, bias, sinks;
  // With these, `mask` has the numbers of a block mask's patterns. `span` is [queries, keys, 0]: as
  // a shape, those lengths can be dynamic in a compiled graph.
  Optional patterns, span;
};

class PairCheck {
 public:
  // The problem's sequences must be set.
  PairCheck(const Call& call, AttentionProblem& p, Inputs& inputs)
      : call_(call), p_(p), inputs_(inputs) {}

  void run(const PairArguments& given, ScalarType precise) {
    KEEL_CHECK(given.patterns.has_value() == given.span.has_value() && (given.mask || !given.span),
               call_.op(),
               ": mask, mask_patterns and mask_span go together. Use torchkeel.block_mask.");
    if (given.mask)
      given.span ? set_blocks(*given.mask, *given.patterns, *given.span) : set_mask(*given.mask);
    if (given.bias) set_bias(*given.bias);
    if (given.sinks) set_sinks(*given.sinks, precise);
  }

  // Of a tensor that broadcasts to [batch, heads, queries, keys].
  static int64_t extent(const Tensor& tensor, int dim) {
    return tensor.dim() < 4 - dim ? 1 : tensor.size(tensor.dim() - 4 + dim);
  }

 private:
  void admit(const char* name, const Tensor& tensor) const {
    KEEL_CHECK(keel::receipt::has_family(kMasksFamily), keel::kUnsupported, call_.op(), ": ", name,
               " needs the kernel family ", kMasksFamily, ", which this build leaves out. ",
               keel::receipt::remedy(kMasksFamily));
    call_.check_device(name, tensor);
  }

  // Sequences that lie end to end may be shorter than `queries` and `keys`.
  void check_shape(const char* name, const Tensor& tensor, int64_t queries, int64_t keys,
                   bool stretches) {
    auto fits = [](int64_t size, int wanted) { return size == 1 || size == wanted; };
    auto reaches = [&](int64_t size, int rows, int& most) {
      if (size == 1 && stretches) return true;
      most = lesser(most, size);
      return p_.q_starts ? size <= kMostRows : size == rows;
    };
    const bool is_right = tensor.dim() <= 4 && fits(extent(tensor, 0), p_.batch) &&
                          fits(extent(tensor, 1), p_.heads) &&
                          reaches(queries, p_.q_rows, p_.most_queries) &&
                          reaches(keys, p_.k_rows, p_.most_keys);
    if (is_right) return;
    const std::vector<int64_t> made{extent(tensor, 0), extent(tensor, 1), queries, keys};
    keel::fail(call_.op(), ": ", name, stretches ? " has shape " : " was made for ",
               stretches ? describe(tensor.sizes()) : describe(made),
               ", but must broadcast to [batch, heads, queries, keys], which are [", p_.batch, ", ",
               p_.heads, ", ",
               p_.q_starts ? "the most queries, the most keys"
                           : std::to_string(p_.q_rows) + ", " + std::to_string(p_.k_rows),
               "].");
  }

  static Pairs as_pairs(const Tensor& tensor) {
    auto stride = [&](int dim) -> int64_t {
      return extent(tensor, dim) <= 1
                 ? 0
                 : tensor.stride(tensor.dim() - 4 + dim) * tensor.element_size();
    };
    // An empty tensor may have no address. Nothing is read of it, but it is not absent.
    const char* data = tensor.numel() > 0 ? static_cast<const char*>(input_data(tensor)) : "";
    return {data, stride(0), stride(1), stride(2), stride(3)};
  }

  void set_mask(const Tensor& mask) {
    admit("mask", mask);
    KEEL_CHECK(mask.scalar_type() == ScalarType::Bool, call_.op(), ": mask must be bool, found ",
               describe(mask.scalar_type()),
               ". Convert it with .bool(), or pass what is to be added to the scores as bias.");
    check_shape("mask", mask, extent(mask, 2), extent(mask, 3), true);
    p_.mask = {as_pairs(mask)};
  }

  void set_blocks(const Tensor& blocks, const Tensor& patterns, const Tensor& span) {
    admit("mask", blocks);
    call_.check_device("mask", patterns);
    constexpr int kBlock = Mask::kBlock;
    const bool is_whole = span.dim() == 3 && blocks.dim() == 4 &&
                          blocks.scalar_type() == ScalarType::Int &&
                          blocks.size(2) == ceil_div(span.size(0), kBlock) &&
                          blocks.size(3) == ceil_div(span.size(1), kBlock) &&
                          patterns.scalar_type() == ScalarType::Int && patterns.dim() == 3 &&
                          patterns.size(0) >= 2 && patterns.size(0) <= kMostRows &&
                          patterns.size(1) == kBlock && patterns.size(2) == Mask::kWords;
    KEEL_CHECK(is_whole, call_.op(),
               ": mask is a BlockMask whose tensors disagree. Make it with torchkeel.block_mask.");
    check_shape("mask", blocks, span.size(0), span.size(1), false);
    p_.mask = {as_pairs(blocks), reinterpret_cast<const uint32_t*>(inputs_.contiguous(patterns)),
               int(patterns.size(0))};
  }

  void set_bias(const Tensor& bias) {
    admit("bias", bias);
    const ScalarType type = bias.scalar_type();
    KEEL_CHECK(type == scalar_type(p_.dtype) || type == ScalarType::Float, call_.op(),
               ": bias must be float32 or of the dtype of q, ", describe(scalar_type(p_.dtype)),
               ", found ", describe(type),
               type == ScalarType::Bool ? ". Pass it as mask." : ". Convert it with .to().");
    check_shape("bias", bias, extent(bias, 2), extent(bias, 3), true);
    p_.scores.bias = as_pairs(bias), p_.scores.bias_dtype = dtype_of(call_, "bias", bias);
  }

  void set_sinks(const Tensor& sinks, ScalarType precise) {
    admit("sinks", sinks);
    KEEL_CHECK(sinks.scalar_type() == precise && sinks.dim() == 1 && sinks.size(0) == p_.heads,
               call_.op(), ": sinks must have floating-point values and the shape [", p_.heads,
               "], one for each head of q. Found ", describe(sinks.scalar_type()), " ",
               describe(sinks.sizes()), ".");
    p_.scores.sinks = inputs_.contiguous(sinks);
  }

  const Call& call_;
  AttentionProblem& p_;
  Inputs& inputs_;
};

// Allocates the gradient of a bias. Where that is broadcast over queries or keys, its tiles would
// be few and long. So each sequence and head then has a gradient of its own, which the caller sums.
inline Tensor allocate_bias_gradient(const Call& call, const AttentionProblem& p,
                                     const Tensor& bias, ScalarType precise, BiasGradient& g) {
  auto extent = [&](int dim) { return int(PairCheck::extent(bias, dim)); };
  const bool is_thin = extent(2) == 1 || extent(3) == 1;
  g.items = is_thin ? p.batch : extent(0), g.heads = is_thin ? p.heads : extent(1);
  g.queries = extent(2), g.keys = extent(3);
  const bool keeps_type = !is_thin && p.scores.bias_dtype == p.dtype;
  Tensor result =
      call.empty({g.items, g.heads, g.queries, g.keys}, keeps_type ? bias.scalar_type() : precise);
  g.dtype = dtype_of(call, "bias", result);
  g.data = result.numel() > 0 ? static_cast<char*>(result.data_ptr()) : nullptr;
  return result;
}

}  // namespace torchkeel

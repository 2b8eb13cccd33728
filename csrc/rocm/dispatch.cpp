// Chooses between CK and the portable kernels.
#include "gpu/attention/dispatch.h"
#include "common/kernels.h"
#include "gpu/grouped/dispatch.h"
#include "rocm/attention/arguments.h"
#include "rocm/grouped/arguments.h"

namespace torchkeel::rocm {

template <class T>
void grouped_ck(const GroupedProblem&, const Context&);
template <Family, class T, int kHead>
bool attention_ck(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_backward_ck(const AttentionProblem&, const AttentionGradients&, const Context&);

namespace {

using gpu::Served;
using keel::receipt::has;

// In float16 all below 6e-5 is subnormal, as attention's weights and small gradients often are.
template <class Problem>
bool takes_ck(const Problem& p, const Context& context) {
  if (p.dtype == DType::kFp16 && context.flushes_fp16) return false;
  return context.path >= Path::kCk && suits_ck(p);
}

}  // namespace

void grouped_gemm(const GroupedProblem& p, const Context& context) {
  gpu::dispatch_grouped(p, context, [&](auto type) {
    using T = decltype(type);
    if constexpr (has("grouped_ck", kTypeName<T>)) {
      if (takes_ck(p, context)) return grouped_ck<T>(p, context), true;
    }
    return false;
  });
}

void grouped_gemm(const ScaledProblem& p, const Context& context) {
  gpu::dispatch_scaled(p, context);
}

void attention(const AttentionProblem& p, const Context& context) {
  gpu::dispatch_attention(p, context, [&](auto family, auto type, auto size) {
    using T = decltype(type);
    constexpr Family kFamily = decltype(family)::value;
    constexpr int kHead = decltype(size)::value;
    if constexpr (has(KernelName(family_name(kFamily), "ck"), kTypeName<T>, kHead)) {
      if (takes_ck(p, context)) {
        return attention_ck<kFamily, T, kHead>(p, context) ? Served::kButForLargePeaks
                                                           : Served::kYes;
      }
    }
    return Served::kNo;
  });
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  gpu::dispatch_attention_backward(p, g, context, [&](auto type, auto size, const auto& ready) {
    using T = decltype(type);
    constexpr int kHead = decltype(size)::value;
    if constexpr (has("attention_backward_ck", kTypeName<T>, kHead)) {
      if (takes_ck(p, context)) {
        return attention_backward_ck<T, kHead>(p, ready, context), Served::kButForLargePeaks;
      }
    }
    return Served::kNo;
  });
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  gpu::dispatch_append(p, append, context);
}

}  // namespace torchkeel::rocm

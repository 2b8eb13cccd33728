// Attention on XPU has only the portable kernels.
#include "gpu/attention/dispatch.h"

#include "common/kernels.h"

namespace torchkeel::xpu {

constexpr auto kNoneTuned = [](auto...) { return gpu::Served::kNo; };

void attention(const AttentionProblem& p, const Context& context) {
  require_type(p.dtype, context);
  gpu::dispatch_attention(p, context, kNoneTuned);
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  require_type(p.dtype, context);
  gpu::dispatch_attention_backward(p, g, context, kNoneTuned);
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  require_type(p.dtype, context);
  gpu::dispatch_append(p, append, context);
}

}  // namespace torchkeel::xpu

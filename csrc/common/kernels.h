// The entry points that every backend has. `backend` names the one that is being compiled.
#pragma once

#include "common/attention/append.h"
#include "common/grouped/scaled.h"

#if defined(KEEL_BACKEND_CPU)
#include "cpu/context.h"
#define TK_BACKEND cpu
#elif defined(KEEL_BACKEND_CUDA)
#include "cuda/context.h"
#define TK_BACKEND cuda
#elif defined(KEEL_BACKEND_ROCM)
#include "rocm/context.h"
#define TK_BACKEND rocm
#elif defined(KEEL_BACKEND_XPU)
#include "xpu/context.h"
#define TK_BACKEND xpu
#endif

namespace torchkeel {

namespace TK_BACKEND {

void grouped_gemm(const GroupedProblem& problem, const Context& context);
void grouped_gemm(const ScaledProblem& problem, const Context& context);
#if defined(KEEL_BACKEND_CUDA)
// Both gradients of grouped_bmm in one pass. False where the two products are better.
bool grouped_gradients(const GroupedProblem& of_x, const GroupedProblem& of_w, const Context&);
#else
inline bool grouped_gradients(const GroupedProblem&, const GroupedProblem&, const Context&) {
  return false;
}
#endif

void attention(const AttentionProblem& problem, const Context& context);
void attention_backward(const AttentionProblem& problem, const AttentionGradients& gradients,
                        const Context& context);
void append_to_cache(const AttentionProblem& problem, const AppendProblem& append,
                     const Context& context);

}  // namespace TK_BACKEND

namespace backend = TK_BACKEND;

}  // namespace torchkeel

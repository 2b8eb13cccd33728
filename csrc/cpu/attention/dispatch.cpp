// Chooses the kernel for attention on the CPU.
#include "common/attention/families.h"
#include "common/attention/tiling.h"
#include "common/kernels.h"

namespace torchkeel::cpu {

template <class Isa, class Real, Family>
void attention_forward(const AttentionProblem&, const Context&);
template <class Isa, class Real>
void attention_decode(const AttentionProblem&, const Context&);
template <class Isa, class Real>
void attention_append(const AttentionProblem&, const AppendProblem&, const Context&);
template <class Isa, class Real>
void attention_gradients(const AttentionProblem&, const AttentionGradients&, const Context&);

namespace {

// Calls `f` with the best instruction set that the build has for a family, and the type of sums.
template <Family kFamily, class F>
void with_kernel(DType dtype, Path path, F&& f) {
  using keel::receipt::has;
  if constexpr (has(KernelName(family_name(kFamily), "cpu"))) {
    if (dtype == DType::kFp64) return f(Portable{}, double{});
    with_isa(path, [&](auto isa) {
      using Isa = decltype(isa);
      constexpr KernelName kName(family_name(kFamily), Isa::kKernels);
      if constexpr (Isa::kHasPairs ? has(kName, "bf16") : has(kName)) {
        if (!Isa::kHasPairs || dtype == DType::kBf16) return f(isa, float{}), true;
      }
      return false;
    });
  }
}

}  // namespace

void attention(const AttentionProblem& p, const Context& context) {
  // Decoding reads the keys once for each token, where the others need a vector's worth of rows.
  const bool has_few_queries = mean_queries(p) < 2 || mean_queries(p) * p.group() <= 4;
  with_family(p, has_few_queries, [&](auto family) {
    constexpr Family kFamily = decltype(family)::value;
    with_kernel<kFamily>(p.dtype, context.path, [&](auto isa, auto real) {
      if constexpr (kFamily == Family::kDecode) {
        attention_decode<decltype(isa), decltype(real)>(p, context);
      } else {
        attention_forward<decltype(isa), decltype(real), kFamily>(p, context);
      }
    });
  });
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  with_kernel<Family::kBackward>(p.dtype, context.path, [&](auto isa, auto real) {
    attention_gradients<decltype(isa), decltype(real)>(p, g, context);
  });
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  with_kernel<Family::kDecode>(p.dtype, context.path, [&](auto isa, auto real) {
    attention_append<decltype(isa), decltype(real)>(p, append, context);
  });
}

}  // namespace torchkeel::cpu

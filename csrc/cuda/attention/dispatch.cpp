// Chooses the kernel for attention on CUDA.
#include "gpu/attention/dispatch.h"

#include "common/kernels.h"
#include "cuda/attention/tuned.h"

namespace torchkeel::cuda {

namespace {

using gpu::Served;
using keel::receipt::has;

// The best path for a problem that suits_tuned. `like_out` is as for `features_of`.
Path usable_path(const AttentionProblem& p, const Heads& like_out, Path best) {
  const Features needed = features_of(p, like_out);
  return lesser(best, serves(sm90_features(p), needed) ? Path::kSm90
                      : serves(kSm80Features, needed)  ? Path::kSm80
                                                       : Path::kPortable);
}

template <Family kFamily, class T, int kHead>
Served forward(const AttentionProblem& p, const Context& context) {
  [[maybe_unused]] const Path path = usable_path(p, p.q, context.path);
  if constexpr (has(KernelName(family_name(kFamily), "sm90"), kTypeName<T>, kHead)) {
    if (path >= Path::kSm90) return attention_sm90<kFamily, T, kHead>(p, context), Served::kYes;
  }
  if constexpr (has(KernelName(family_name(kFamily), "sm80"), kTypeName<T>, kHead)) {
    if constexpr (kFamily == Family::kDecode) {
      const Served served = p.q_starts ? Served::kYes : Served::kAndGuarded;
      if (path >= Path::kSm80) return attention_decode_sm80<T, kHead>(p, context), served;
    } else if (path >= Path::kSm80) {
      return attention_sm80<kFamily, T, kHead>(p, context), Served::kYes;
    }
  }
  return Served::kNo;
}

template <class T, int kHead>
Served backward(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  [[maybe_unused]] const Path path = usable_path(p, g.out, context.path);
  if constexpr (has("attention_backward_sm90", kTypeName<T>, kHead)) {
    if (path >= Path::kSm90) return attention_backward_sm90<T, kHead>(p, g, context), Served::kYes;
  }
  if constexpr (has("attention_backward_sm80", kTypeName<T>, kHead)) {
    if (path >= Path::kSm80) return attention_backward_sm80<T, kHead>(p, g, context), Served::kYes;
  }
  return Served::kNo;
}

}  // namespace

void attention(const AttentionProblem& p, const Context& context) {
  gpu::dispatch_attention(p, context, [&](auto family, auto type, auto size) {
    return forward<decltype(family)::value, decltype(type), decltype(size)::value>(p, context);
  });
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  gpu::dispatch_attention_backward(p, g, context, [&](auto type, auto size, const auto& ready) {
    return backward<decltype(type), decltype(size)::value>(p, ready, context);
  });
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  gpu::dispatch_append(p, append, context);
}

}  // namespace torchkeel::cuda

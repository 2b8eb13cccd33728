// Chooses the kernel for attention on CUDA.
#include "gpu/attention/dispatch.h"

#include "cuda/kernels.h"

namespace torchkeel::cuda {

template <Family, class T, int kHead>
void attention_sm80(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_decode_sm80(const AttentionProblem&, const Context&);
template <Family, class T, int kHead>
void attention_sm90(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_backward_sm80(const AttentionProblem&, const AttentionGradients&, const Context&);
template <class T, int kHead>
void attention_backward_sm90(const AttentionProblem&, const AttentionGradients&, const Context&);

namespace {

using gpu::Served;
using keel::receipt::has;

// The best path for a problem that suits_tuned. `like_q` is a further input shaped as q is.
Path usable_path(const AttentionProblem& p, const Heads& like_q, Path best) {
  // The copy engine takes no empty tensor, and no stride of 0. Its boxes have a multiple of 8 rows,
  // and must not cross a page.
  bool suits_tma = p.batch > 0 && p.q_rows > 0 && p.k_rows > 0 &&
                   (!p.pages || (p.page_size % 8 == 0 && !p.cache_begins));
  for (const Heads* tensor : {&p.q, &like_q, &p.k, &p.v}) {
    const bool keys = tensor == &p.k || tensor == &p.v;
    const int items = keys ? (p.pages ? p.page_count : p.k_items) : p.q_starts ? 1 : p.batch;
    suits_tma &= tensor->row > 0 && (tensor->item > 0 || items == 1) &&
                 (tensor->head > 0 || (keys ? p.kv_heads : p.heads) == 1);
  }
  return lesser(best, suits_tma ? Path::kSm90 : Path::kSm80);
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

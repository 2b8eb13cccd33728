// Chooses the kernel for attention on CUDA.
#include "common/attention/families.h"
#include "cuda/kernels.h"
#include "gpu/attention/rows.h"

namespace torchkeel::gpu {
template <Family>
void attention_portable(const AttentionProblem&, const Context&);
template <Owns>
void attention_backward_portable(const AttentionProblem&, const AttentionGradients&, const void*,
                                 const Context&);
}  // namespace torchkeel::gpu

namespace torchkeel::cuda {

template <Family, class T, int kHead>
void attention_sm80(const AttentionProblem&, const Context&);
template <Family, class T, int kHead>
void attention_sm90(const AttentionProblem&, const Context&);
template <class T, int kHead>
void attention_backward_sm80(const AttentionProblem&, const AttentionGradients&, const void*,
                             const Context&);
template <class T, int kHead>
void attention_backward_sm90(const AttentionProblem&, const AttentionGradients&, const void*,
                             const Context&);

namespace {

using keel::receipt::has;

// The best path that can take the problem. `like_q` is a further input shaped as q is.
Path usable_path(const AttentionProblem& p, const Heads& like_q, Path best) {
  if (size_of(p.dtype) != 2 || p.head_size % 8 != 0 || p.head_size > 256) return Path::kPortable;
  // The copy engine takes no empty tensor, and no stride of 0. Its boxes have a multiple of 8 rows,
  // and must not cross a page.
  bool suits_tma = p.batch > 0 && p.q_rows > 0 && p.k_rows > 0 &&
                   (!p.pages || (p.page_size % 8 == 0 && !p.cache_begins));
  for (const Heads* tensor : {&p.q, &like_q, &p.k, &p.v}) {
    const auto bits =
        reinterpret_cast<uintptr_t>(tensor->data) | tensor->item | tensor->row | tensor->head;
    if (bits % 16 != 0) return Path::kPortable;
    const bool keys = tensor == &p.k || tensor == &p.v;
    const int items = keys ? (p.pages ? p.page_count : p.k_items) : p.q_starts ? 1 : p.batch;
    suits_tma &= tensor->row > 0 && (tensor->item > 0 || items == 1) &&
                 (tensor->head > 0 || (keys ? p.kv_heads : p.heads) == 1);
  }
  return lesser(best, suits_tma ? Path::kSm90 : Path::kSm80);
}

// Calls `f` with a value of the element type, and the tuned head size that serves the problem.
template <class F>
void with_instance(const AttentionProblem& p, F&& f) {
  auto with_size = [&](auto type) {
    p.head_size <= 64    ? f(type, std::integral_constant<int, 64>{})
    : p.head_size <= 128 ? f(type, std::integral_constant<int, 128>{})
                         : f(type, std::integral_constant<int, 256>{});
  };
  p.dtype == DType::kFp16 ? with_size(fp16{}) : with_size(bf16{});
}

template <Family kFamily, class T, int kHead>
void forward(const AttentionProblem& p, const Context& context) {
  const Path path = usable_path(p, p.q, context.path);
  if constexpr (has(KernelName(family_name(kFamily), "sm90"), kTypeName<T>, kHead)) {
    if (path >= Path::kSm90) return attention_sm90<kFamily, T, kHead>(p, context);
  }
  if constexpr (has(KernelName(family_name(kFamily), "sm80"), kTypeName<T>, kHead)) {
    if (path >= Path::kSm80) return attention_sm80<kFamily, T, kHead>(p, context);
  }
  if constexpr (has(KernelName(family_name(kFamily), "gpu")))
    gpu::attention_portable<kFamily>(p, context);
}

template <class T, int kHead>
void backward(const AttentionProblem& p, const AttentionGradients& g, const Context& context) {
  if constexpr (has("attention_backward_gpu")) {
    const void* statistics = with_accumulator(p.dtype, [&](auto real) -> const void* {
      return gpu::row_statistics<decltype(real)>(p, g, context);
    });
    const Path path = usable_path(p, g.out, context.path);
    if constexpr (has("attention_backward_sm90", kTypeName<T>, kHead)) {
      if (path >= Path::kSm90) return attention_backward_sm90<T, kHead>(p, g, statistics, context);
    }
    if constexpr (has("attention_backward_sm80", kTypeName<T>, kHead)) {
      if (path >= Path::kSm80) return attention_backward_sm80<T, kHead>(p, g, statistics, context);
    }
    gpu::attention_backward_portable<Owns::kQueries>(p, g, statistics, context);
    gpu::attention_backward_portable<Owns::kKeys>(p, g, statistics, context);
  }
}

}  // namespace

void attention(const AttentionProblem& p, const Context& context) {
  // Decoding reads the keys once for each 16 rows, where the others would pad the rows to 128.
  const bool has_few_queries = mean_queries(p) <= 16 && mean_queries(p) * p.group() <= 128;
  with_family(p, has_few_queries, [&](auto family) {
    with_instance(p, [&](auto type, auto size) {
      forward<decltype(family)::value, decltype(type), decltype(size)::value>(p, context);
    });
  });
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  with_instance(p, [&](auto type, auto size) {
    backward<decltype(type), decltype(size)::value>(p, g, context);
  });
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  with_accumulator(p.dtype, [&](auto real) {
    if constexpr (has("attention_cache_gpu"))
      gpu::append_to_cache<decltype(real)>(p, append, context);
  });
}

}  // namespace torchkeel::cuda

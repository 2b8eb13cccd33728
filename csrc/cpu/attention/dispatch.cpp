// Chooses the kernel for attention on the CPU.
#include <cstring>
#include <vector>

#include "common/attention/families.h"
#include "common/attention/tiling.h"
#include "common/kernels.h"

namespace torchkeel::cpu {

template <class Isa, class Real, Family>
void attention_forward(const AttentionProblem&, const Context&);
template <class Isa, class Real, bool kBytes>
void attention_decode(const AttentionProblem&, const Context&);
template <class Isa, class Real>
void attention_append(const AttentionProblem&, const AppendProblem&, const Context&);
template <class Isa, class Real>
void attention_gradients(const AttentionProblem&, const AttentionGradients&, const Context&);
template <class Isa, class Real>
void attention_bias_gradient(const AttentionProblem&, const AttentionGradients&, const Context&);

namespace {

void clear(const Heads& tensor, const Extent& rows, int heads, int bytes) {
  for (int row = 0; row < rows.length; ++row) {
    for (int head = 0; head < heads; ++head) std::memset(row_at(tensor, rows, row, head), 0, bytes);
  }
}

// Announces a result, unless it has gaps.
void expect_rows(const Heads& tensor, int64_t items, int rows, int heads, int bytes) {
  const int64_t size = items * rows * heads * bytes;
  if (size > 0 && tensor.at(items - 1, rows - 1, heads - 1) + bytes == tensor.data + size) {
    expect_writes(tensor.data, size);
  }
}

void expect_queries(const AttentionProblem& p, const Heads& tensor, int width) {
  expect_rows(tensor, p.q_starts ? 1 : p.batch, p.q_rows, p.heads, width * size_of(p.dtype));
}

// Calls `f` with each sequence's unused rows, and `g` with their places in the log-sum-exp.
template <class F, class G>
void for_unused(const AttentionProblem& p, F f, G g) {
  for (int i = 0; i < p.batch && (p.q_used || p.k_used); ++i) {
    const Sequence s = p.unused(p.part_of(i));
    f(s);
    for (int head = 0; head < p.heads; ++head) {
      for (int row = 0; row < s.q.length; ++row) g(p.lse_index(s, row, head));
    }
  }
}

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

template <class Isa, class Real>
void decode(const AttentionProblem& p, const Context& context) {
  if constexpr (keel::receipt::has_family(kBytesFamily) && std::is_same_v<Real, float>) {
    if (p.has_bytes()) return attention_decode<Isa, Real, true>(p, context);
  }
  attention_decode<Isa, Real, false>(p, context);
}

template <Family kFamily>
void run(const AttentionProblem& p, const Context& context) {
  with_kernel<kFamily>(p.dtype, context.path, [&](auto isa, auto real) {
    if constexpr (kFamily == Family::kDecode) {
      decode<decltype(isa), decltype(real)>(p, context);
    } else {
      attention_forward<decltype(isa), decltype(real), kFamily>(p, context);
    }
  });
}

// Decoding reads the keys once for each token, where the others need a vector's worth of rows.
bool are_few(const AttentionProblem& p, double queries) {
  return queries < 2 || queries * p.group() <= 4;
}

// In a step over a cache, gives each sequence to the kernel that suits it. Says whether it did.
bool run_mixed(const AttentionProblem& p, const Context& context) {
  using keel::receipt::has_family;
  if (!p.q_starts || (p.k_starts && !p.pages) || p.q_used || p.softmax || p.splits > 0 ||
      p.scores.dropout > 0 || !has_family(family_name(Family::kDecode)) ||
      !has_family(family_name(p.pages ? Family::kPrefill : Family::kForward))) {
    return false;
  }
  std::vector<int32_t> used(2 * p.batch);  // in decoding, and then in prefill
  int tokens[2] = {};
  for (int i = 0; i < p.batch; ++i) {
    const int queries = p.stored(p.part_of(i)).q.length, side = !are_few(p, queries);
    tokens[side] += used[side * p.batch + i] = queries;
  }
  // Decoding would leave threads idle, which the other kernel gives a KV head each.
  if (tokens[0] < context.threads || tokens[1] == 0) return false;
  AttentionProblem share = p;
  share.q_used = {used.data(), 1, false};
  run<Family::kDecode>(share, context);
  share.q_used = share.q_used.from(p.batch);
  p.pages ? run<Family::kPrefill>(share, context) : run<Family::kForward>(share, context);
  return true;
}

}  // namespace

void attention(const AttentionProblem& p, const Context& context) {
  expect_queries(p, p.out, p.value_size);
  if (run_mixed(p, context)) return;
  with_family(p, are_few(p, mean_queries(p)),
              [&](auto family) { run<decltype(family)::value>(p, context); });
  with_accumulator(p.dtype, [&](auto real) {
    for_unused(
        p, [&](const Sequence& s) { clear(p.out, s.q, p.heads, p.value_size * size_of(p.dtype)); },
        [&](int64_t index) { write_no_softmax<decltype(real)>(p, index); });
  });
}

void attention_backward(const AttentionProblem& p, const AttentionGradients& gradients,
                        const Context& context) {
  with_kernel<Family::kBackward>(p.dtype, context.path, [&](auto isa, auto real) {
    using Isa = decltype(isa);
    using Real = decltype(real);
    const Scratch memory(p.lse_count() * (sizeof(RowStatistics<Real>) + sizeof(Real)));
    AttentionGradients g = gradients;
    g.statistics = memory.get();
    g.peaks = memory.get() + p.lse_count() * sizeof(RowStatistics<Real>);
    const int size = size_of(p.dtype);
    expect_queries(p, g.q, p.head_size);
    expect_rows(g.k, p.k_items, p.k_rows, p.kv_heads, p.head_size * size);
    expect_rows(g.v, p.k_items, p.k_rows, p.kv_heads, p.value_size * size);
    if (g.bias.data) expect_writes(g.bias.data, g.bias.count() * size_of(g.bias.dtype));
    attention_gradients<Isa, Real>(p, g, context);
    if constexpr (keel::receipt::has_family(kMasksFamily)) {
      if (g.bias.data) attention_bias_gradient<Isa, Real>(p, g, context);
    }
    for_unused(
        p,
        [&](const Sequence& s) {
          clear(g.q, s.q, p.heads, p.head_size * size);
          clear(g.k, s.k, p.kv_heads, p.head_size * size);
          clear(g.v, s.k, p.kv_heads, p.value_size * size);
        },
        [&](int64_t index) {
          if (g.sinks) static_cast<Real*>(g.sinks)[index] = 0;
        });
  });
}

void append_to_cache(const AttentionProblem& p, const AppendProblem& append,
                     const Context& context) {
  with_kernel<Family::kDecode>(p.dtype, context.path, [&](auto isa, auto real) {
    attention_append<decltype(isa), decltype(real)>(p, append, context);
  });
}

}  // namespace torchkeel::cpu

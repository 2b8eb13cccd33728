// Chooses attention's family and instance on any GPU, and runs the portable kernel unless the
// backend's `tuned` took the call.
#pragma once

#include "common/attention/families.h"
#include "gpu/attention/rows.h"
#include "gpu/attention/served.h"

namespace torchkeel::gpu {

template <Family>
void attention_portable(const AttentionProblem&, Scope, const Context&);
template <Owns>
void attention_backward_portable(const AttentionProblem&, const AttentionGradients&, Scope,
                                 const Context&);

// Whether rows can move 16 bytes at a time, as every tuned kernel moves them. `like_out` is as for
// `features_of`.
inline bool suits_tuned(const AttentionProblem& p, const Heads& like_out) {
  return (p.head_size | p.value_size) * p.stored_size() % 16 == 0 && p.q.is_aligned() &&
         like_out.is_aligned() && p.k.is_aligned() && p.v.is_aligned();
}

// Calls `f` with a value of the element type, and the tuned head size that serves the problem.
template <class F>
Served with_instance(const AttentionProblem& p, F&& f) {
  Served served = Served::kNo;
  with_dtype(p.dtype, [&](auto type) {
    served = p.widest() <= 64    ? f(type, std::integral_constant<int, 64>{})
             : p.widest() <= 128 ? f(type, std::integral_constant<int, 128>{})
             : p.widest() <= 256 ? f(type, std::integral_constant<int, 256>{})
                                 : f(type, std::integral_constant<int, kMostHeadSize>{});
  });
  return served;
}

inline Scope left_by(Served served) {
  return served == Served::kNo ? Scope::kAll : Scope::kLargePeaks;
}

// `tuned(family, type, head size)` gives a Served.
template <class Tuned>
void dispatch_attention(const AttentionProblem& p, const Context& context, Tuned&& tuned) {
  // Decoding reads the keys once for each 16 rows, where the others would pad the rows to 128.
  const bool has_few_queries = mean_queries(p) <= 16 && mean_queries(p) * p.group() <= 128;
  with_family(p, has_few_queries, [&](auto family) {
    constexpr Family kFamily = decltype(family)::value;
    if constexpr (keel::receipt::has(KernelName(family_name(kFamily), "gpu"))) {
      auto offer = [&](auto type, auto size) { return tuned(family, type, size); };
      const Served served = suits_tuned(p, p.q) ? with_instance(p, offer) : Served::kNo;
      if (served < Served::kYes) attention_portable<kFamily>(p, left_by(served), context);
      if (served == Served::kAndGuarded) return;
      if constexpr (kFamily == Family::kForward) clear_unused<kFamily>(p, {}, context);
      guard<kFamily>(p, {}, context);
    }
  });
}

// `tuned(type, head size, the gradients with their statistics)` gives a Served.
template <class Tuned>
void dispatch_attention_backward(const AttentionProblem& p, AttentionGradients g,
                                 const Context& context, Tuned&& tuned) {
  if constexpr (keel::receipt::has("attention_backward_gpu")) {
    with_accumulator(p.dtype, [&](auto real) { find_statistics<decltype(real)>(p, g, context); });
    auto offer = [&](auto type, auto size) { return tuned(type, size, g); };
    const Served served = suits_tuned(p, g.out) ? with_instance(p, offer) : Served::kNo;
    if (served < Served::kYes) {
      attention_backward_portable<Owns::kQueries>(p, g, left_by(served), context);
      attention_backward_portable<Owns::kKeys>(p, g, left_by(served), context);
    }
    if constexpr (keel::receipt::has("attention_bias_gpu")) {
      with_accumulator(p.dtype, [&](auto real) {
        if (g.bias.data && served != Served::kAndBias)
          find_bias_gradient<decltype(real)>(p, g, context);
      });
    }
    clear_unused<Family::kBackward>(p, g, context);
    const int64_t sinks = g.sinks ? p.lse_count() * greater(size_of(p.dtype), 4) : 0;
    const int64_t queries = p.lse_count() * size_of(p.dtype);
    const int64_t keys = int64_t{p.k_items} * p.k_rows * p.kv_heads * size_of(p.dtype);
    guard<Family::kBackward>(p,
                             {{{g.q.data, queries * p.head_size},
                               {g.k.data, keys * p.head_size},
                               {g.v.data, keys * p.value_size},
                               {g.bias.data, g.bias.count() * size_of(g.bias.dtype)},
                               {g.sinks, sinks}}},
                             context);
  }
}

inline void dispatch_append(const AttentionProblem& p, const AppendProblem& append,
                            const Context& context) {
  with_accumulator(p.dtype, [&](auto real) {
    if constexpr (keel::receipt::has("attention_cache_gpu")) {
      append_to_cache<decltype(real)>(p, append, context);
    }
  });
}

}  // namespace torchkeel::gpu

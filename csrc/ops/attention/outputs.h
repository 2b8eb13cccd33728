// Where attention's results go.
#pragma once

#include <tuple>

#include "ops/attention/arguments.h"
#include "ops/overlap.h"

namespace torchkeel {

using Outputs = std::tuple<Tensor, Tensor>;

inline Outputs with_lse(const Call& call, AttentionArguments& a, Tensor out) {
  Tensor lse = call.empty(a.lse_sizes(), a.lse_type());
  a.p.out = as_heads(out, out.data_ptr()), a.p.lse = lse.data_ptr();
  return {std::move(out), std::move(lse)};
}

inline Outputs allocate_outputs(const Call& call, const Tensor& q, AttentionArguments& a,
                                bool heads_first = false) {
  const Shape shape(q, a.p.value_size);
  return with_lse(
      call, a, heads_first && q.dim() == 4 ? call.empty_transposed(shape, 1) : call.empty(shape));
}

// Checks the caller's `out`, and says whether kernels can write it while they read `inputs`.
inline bool takes_results(const Call& call, const AttentionArguments& a, const Tensor& out,
                          const Tensor& q, std::initializer_list<const Tensor*> inputs) {
  a.check_like("out", out, "q", q, a.p.value_size);
  const Footprint place(out);
  KEEL_CHECK(!place.repeats(), call.op(),
             ": out is an expanded view, in which results would overwrite each other. Clone it.");
  return out.is_contiguous() && as_heads(out, input_data(out)).is_aligned() &&
         std::none_of(inputs.begin(), inputs.end(),
                      [&](const Tensor* input) { return place.is_near(Footprint(*input)); });
}

}  // namespace torchkeel

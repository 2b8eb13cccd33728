// Bindings of attention: forward and backward, and over a cache with or without new tokens.
#include <tuple>

#include "ops/attention/append.h"
#include "ops/backend.h"

namespace torchkeel {
namespace {

using Outputs = std::tuple<Tensor, Tensor>;

Outputs allocate_outputs(const Call& call, const Tensor& q, AttentionArguments& a) {
  Tensor out = call.empty(q.sizes()), lse = call.empty(a.lse_sizes(), a.lse_type());
  a.p.out = as_heads(out, out.data_ptr()), a.p.lse = lse.data_ptr();
  return {std::move(out), std::move(lse)};
}

// The arguments of a call without a cache.
struct Attention {
  const Tensor &q, &k, &v;
  Layout layout;
  ScoreOptions scores;
  const Optional& seed;
  double dropout;

  AttentionArguments checked(const Call& call) const {
    AttentionArguments a(call, q, "k", k, "v", v, layout);
    a.set_sequences();
    a.set_scoring(scores);
    a.set_dropout(dropout, seed);
    a.check_indices();
    return a;
  }

  // Also makes `softmax`, unless that is null.
  Outputs run(Optional* softmax) const {
    const Call call(layout.q_starts ? "flash_attn_varlen_func" : "flash_attn_func", "q", q);
    require_family(call, family_name(layout.table ? Family::kPrefill : Family::kForward));
    AttentionArguments a = checked(call);
    Outputs outputs = allocate_outputs(call, q, a);
    if (softmax != nullptr) {
      a.p.softmax = softmax->emplace(call.empty(a.softmax_sizes(), a.lse_type())).data_ptr();
    }
    Inputs inputs(call);
    a.p.q = inputs.heads(q);
    a.p.k = layout.table ? inputs.cache(k) : inputs.heads(k);
    a.p.v = layout.table ? inputs.cache(v) : inputs.heads(v);
    if (q.numel() > 0) backend::attention(a.p, Launch(call).context());
    return outputs;
  }
};

// From here on, parameters are those of the schemas below.
Outputs forward(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& q_starts,
                const Optional& k_starts, const Optional& table, const Optional& slopes,
                const Optional& seed, double dropout, std::optional<double> scale, double softcap,
                int64_t left, int64_t right) {
  const Layout layout{q_starts, k_starts, {}, {}, {}, table};
  return Attention{q, k, v, layout, {slopes, scale, softcap, left, right}, seed, dropout}.run(
      nullptr);
}

std::tuple<Tensor, Tensor, Tensor> training(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const Optional& q_starts, const Optional& k_starts,
                                            const Optional& table, const Optional& slopes,
                                            const Optional& seed, double dropout,
                                            std::optional<double> scale, double softcap,
                                            int64_t left, int64_t right) {
  const Layout layout{q_starts, k_starts, {}, {}, {}, table};
  Optional softmax;
  auto [out, lse] =
      Attention{q, k, v, layout, {slopes, scale, softcap, left, right}, seed, dropout}.run(
          &softmax);
  return {std::move(out), std::move(lse), std::move(*softmax)};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_out, const Optional& grad_lse,
                                            const Tensor& out, const Tensor& lse,
                                            const Tensor& softmax, const Tensor& q, const Tensor& k,
                                            const Tensor& v, const Optional& q_starts,
                                            const Optional& k_starts, const Optional& table,
                                            const Optional& slopes, const Optional& seed,
                                            double dropout, std::optional<double> scale,
                                            double softcap, int64_t left, int64_t right) {
  const Call call("the gradient of attention", "q", q);
  require_family(call, family_name(Family::kBackward));
  KEEL_CHECK(!table, keel::kUnsupported, "attention over a paged cache has no gradient. ",
             "Gather the pages, and call it without block_table.");
  const Attention given{
      q, k, v, {q_starts, k_starts}, {slopes, scale, softcap, left, right}, seed, dropout};
  AttentionArguments a = given.checked(call);
  a.check_like("out", out, "q", q);
  a.check_like("grad_out", grad_out, "q", q);
  Inputs inputs(call);
  auto per_query = [&](const char* name, const Tensor& tensor, const std::vector<int64_t>& sizes) {
    call.check_device(name, tensor);
    KEEL_CHECK(tensor.scalar_type() == a.lse_type() && tensor.sizes().equals(sizes), call.op(),
               ": ", name, " must be ", describe(a.lse_type()), " ", describe(sizes), ", found ",
               describe(tensor.scalar_type()), " ", describe(tensor.sizes()), ".");
    return inputs.contiguous(tensor);
  };
  AttentionProblem& p = a.p;
  p.lse = per_query("lse", lse, a.lse_sizes());
  p.softmax = per_query("softmax", softmax, a.softmax_sizes());
  p.q = inputs.heads(q), p.k = inputs.heads(k), p.v = inputs.heads(v), p.out = inputs.heads(out);

  Tensor dq = call.empty(q.sizes()), dk = call.empty(k.sizes()), dv = call.empty(k.sizes());
  const AttentionGradients gradients{
      inputs.gradient(grad_out), as_heads(dq, dq.data_ptr()), as_heads(dk, dk.data_ptr()),
      as_heads(dv, dv.data_ptr()),
      grad_lse ? per_query("grad_lse", *grad_lse, a.lse_sizes()) : nullptr};
  backend::attention_backward(p, gradients, Launch(call).context());
  return {std::move(dq), std::move(dk), std::move(dv)};
}

// Every check comes before the first write, so a refused call leaves the cache as it was.
Outputs with_cache(const Tensor& given_q, const Tensor& k_cache, const Tensor& v_cache,
                   const Optional& ends, const Optional& items, const Optional& begins,
                   const Optional& table, const Optional& slopes, std::optional<double> scale,
                   double softcap, int64_t left, int64_t right, int64_t splits, const Optional& k,
                   const Optional& v, const Optional& cos, const Optional& sin, bool interleaved) {
  const Call call("flash_attn_with_kvcache", "q", given_q);
  require_family(call, family_name(Family::kDecode));
  Layout layout{{}, {}, ends, items, begins, table};
  ScoreOptions scores{slopes, scale, softcap, left, right};
  NewTokens tokens{k, v, cos, sin, interleaved};
  Optional q = given_q;
  AttentionArguments a(call, given_q, "k_cache", k_cache, "v_cache", v_cache, layout);
  AttentionProblem& p = a.p;
  KEEL_CHECK(splits <= kMostSplits, call.op(), ": num_splits is ", splits, ", but must be at most ",
             kMostSplits, ". 0 chooses a number.");
  p.splits = greater(splits, 0);
  KEEL_CHECK(k.has_value() == v.has_value(), call.op(), ": k and v go together. Pass both.");
  KEEL_CHECK(cos.has_value() == sin.has_value() && (k || !cos), call.op(),
             ": rotary_cos and rotary_sin go together, and need the new tokens k and v.");
  if (k) {
    KEEL_CHECK(ends, call.op(), ": k and v need cache_seqlens, which says where they go.");
    admit(call, a, tokens, k_cache, v_cache);
    keep_apart(call, k_cache, v_cache,
               {&q, &tokens.k, &tokens.v, &tokens.cos, &tokens.sin, &scores.slopes});
  }
  a.set_cache();
  a.set_scoring(scores);
  Inputs inputs(call);
  AppendProblem append{};
  if (k) {
    append = {inputs.heads(*tokens.k), inputs.heads(*tokens.v), k_cache.stride(3),
              v_cache.stride(3)};
    append.interleaved = interleaved, append.queries_advance = left >= 0 || right >= 0;
    if (cos) set_rotation(call, p, append, inputs, *tokens.cos, *tokens.sin);
  }
  a.check_indices();
  Outputs outputs = allocate_outputs(call, *q, a);
  p.q = inputs.heads(*q);

  const Launch launch(call);
  Optional rotated;
  if (k) {
    if (append.pairs > 0) {
      rotated = call.empty(q->sizes());
      append.rotated_q = as_heads(*rotated, rotated->data_ptr());
    }
    p.k = as_heads(k_cache, k_cache.mutable_data_ptr());
    p.v = as_heads(v_cache, v_cache.mutable_data_ptr());
    backend::append_to_cache(p, append, launch.context());
    if (rotated) p.q = append.rotated_q;
  }
  p.k = inputs.cache(k_cache), p.v = inputs.cache(v_cache);
  if (q->numel() > 0) backend::attention(p, launch.context());
  return outputs;
}

// An operator of its own, so that torch.compile knows that it leaves the cache alone.
Outputs decode(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Optional& ends,
               const Optional& items, const Optional& begins, const Optional& table,
               const Optional& slopes, std::optional<double> scale, double softcap, int64_t left,
               int64_t right, int64_t splits) {
  return with_cache(q, k_cache, v_cache, ends, items, begins, table, slopes, scale, softcap, left,
                    right, splits, {}, {}, {}, {}, false);
}

}  // namespace

#if defined(KEEL_BACKEND_CPU)
#define TK_SCORING "float? softmax_scale, float softcap, int left, int right"
#define TK_FORWARD                                                             \
  "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, " \
  "Tensor? block_table, Tensor? alibi_slopes, Tensor? seed, float dropout_p, " TK_SCORING
#define TK_CACHE                                                            \
  "Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, " \
  "Tensor? block_table, Tensor? alibi_slopes, " TK_SCORING ", int num_splits"

// Programs that torch.export has saved hold forward, decode and append. So those keep their results
// and arguments, and a new argument goes last, with a default. Autograd turns forward into
// training, which also gives each query's RowSoftmax.
STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, m) {
  m.def("attention_forward(" TK_FORWARD ") -> (Tensor, Tensor)");
  m.def("attention_training(" TK_FORWARD ") -> (Tensor, Tensor, Tensor)");
  m.def(
      "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor "
      "softmax, " TK_FORWARD ") -> (Tensor, Tensor, Tensor)");
  m.def("attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, " TK_CACHE
        ") -> (Tensor, Tensor)");
  m.def("attention_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, " TK_CACHE
        ", Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved"
        ") -> (Tensor, Tensor)");
}
#endif

KEEL_LIBRARY_IMPL(torchkeel, m) {
  m.impl("attention_forward", TORCH_BOX(&forward));
  m.impl("attention_training", TORCH_BOX(&training));
  m.impl("attention_backward", TORCH_BOX(&backward));
  m.impl("attention_decode", TORCH_BOX(&decode));
  m.impl("attention_append", TORCH_BOX(&with_cache));
}

}  // namespace torchkeel

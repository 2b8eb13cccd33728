// Bindings of attention: forward and backward, and over a cache with or without new tokens.
#include "ops/attention/append.h"
#include "ops/attention/outputs.h"
#include "ops/attention/pairs.h"
#include "ops/backend.h"
#include "ops/stack.h"

namespace torchkeel {
namespace {

// In the order of TK_SCORING.
void read_scoring(Stack& stack, ScoreArguments& scores) {
  stack.read(scores.scale, scores.softcap, scores.left, scores.right);
}

// The arguments of a call without a cache.
struct Attention {
  Tensor q, k, v;
  Layout layout;
  ScoreArguments scores;
  PairArguments pairs;
  bool heads_first = false;  // in the output's memory
  Descales descales;
  bool deterministic = false;

  Attention(Tensor q, Tensor k, Tensor v) : q(std::move(q)), k(std::move(k)), v(std::move(v)) {}

  // In the order of TK_FORWARD.
  explicit Attention(Stack& stack) : q(stack.next()), k(stack.next()), v(stack.next()) {
    stack.read(layout.q_starts, layout.k_starts, layout.table, scores.slopes, scores.seed,
               scores.dropout);
    read_scoring(stack, scores);
    stack.read(pairs.mask, pairs.patterns, pairs.span, pairs.bias, pairs.sinks, layout.q_used,
               layout.k_used, scores.top_left, heads_first, descales.q, descales.k, descales.v,
               deterministic);
  }

  // `wide` is q as the kernels take it.
  AttentionArguments checked(const Call& call, const Tensor& wide, Inputs& inputs) const {
    AttentionArguments a(call, wide, "k", k, "v", v, layout);
    a.set_sequences();
    set_descales(call, a.p, descales, q, "k", k, "v");
    a.set_scoring(scores);
    PairCheck(call, a.p, inputs).run(pairs, a.lse_type());
    a.check_indices();
    return a;
  }

  // Also makes `softmax`, unless that is null.
  Outputs run(Optional* softmax) const {
    const Optional widened = widened_queries("attention", q);
    const Tensor& wide = widened ? *widened : q;
    const Call call("attention", "q", wide);
    require_family(call, family_name(layout.table ? Family::kPrefill : Family::kForward));
    Inputs inputs(call);
    AttentionArguments a = checked(call, wide, inputs);
    Outputs outputs = allocate_outputs(call, q, a, heads_first);
    if (softmax != nullptr) {
      a.p.softmax = softmax->emplace(call.empty(a.softmax_sizes(), a.lse_type())).data_ptr();
    } else {
      a.treat_as_cache();
    }
    a.p.q = inputs.heads(wide);
    a.p.k = layout.table ? inputs.cache(k) : inputs.heads(k);
    a.p.v = layout.table ? inputs.cache(v) : inputs.heads(v);
    if (q.numel() > 0) backend::attention(a.p, Launch(call).context());
    return outputs;
  }
};

void forward(Stack& stack) {
  const auto [out, lse] = Attention(stack).run(nullptr);
  stack.give(out, lse);
}

// A view of [batch, heads, length, head size] as [batch, length, heads, head size], or the reverse.
Tensor with_heads_moved(const Tensor& tensor) {
  KEEL_CHECK(tensor.dim() == 4, "attention: found ", describe(tensor.sizes()),
             ", which must have four dimensions.");
  const keel::Sizes n = tensor.sizes(), by = tensor.strides();
  const int64_t sizes[] = {n[0], n[2], n[1], n[3]}, strides[] = {by[0], by[2], by[1], by[3]};
  AtenTensorHandle view = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), 4, sizes, strides, 0, &view));
  return Tensor(view);
}

// These two are forward for torchkeel/_ops/attention/quick.py, which tells of the arguments.
void plain(Stack& stack) {
  const Tensor q = stack.next(), k = stack.next(), v = stack.next();
  Attention given(q, k, v);
  stack.read(given.layout.q_starts, given.layout.k_starts);
  read_scoring(stack, given.scores);
  stack.give(std::get<0>(given.run(nullptr)));
}

void by_heads(Stack& stack) {
  const Tensor q = stack.next(), k = stack.next(), v = stack.next();
  Optional pairs, used;
  ScoreArguments scores{};
  bool as_torch, groups;
  stack.read(pairs, used, scores.scale, scores.left, scores.right, as_torch, groups);
  scores.top_left = as_torch && scores.right >= 0;
  Attention given(with_heads_moved(q), with_heads_moved(k), with_heads_moved(v));
  KEEL_CHECK(byte_type_of(k) == ByteType::kNone && (groups || k.size(1) == q.size(1)),
             "attention: k must have the dtype of q, and without groups its heads.");
  given.scores = scores, given.layout.k_used = used;
  if (pairs)
    (pairs->scalar_type() == ScalarType::Bool ? given.pairs.mask : given.pairs.bias) = pairs;
  given.heads_first = as_torch && q.is_contiguous();
  const Tensor out = std::get<0>(given.run(nullptr));
  stack.give(as_torch ? with_heads_moved(out) : out);
}

void training(Stack& stack) {
  Optional softmax;
  const auto [out, lse] = Attention(stack).run(&softmax);
  stack.give(out, lse, *softmax);
}

void backward(Stack& stack) {
  const Tensor grad_out = stack.next();
  const auto grad_lse = stack.next<Optional>();
  const Tensor out = stack.next(), lse = stack.next(), softmax = stack.next();
  const Attention given(stack);
  const bool wants_bias = stack.next<bool>() && given.pairs.bias;
  const Tensor &q = given.q, &k = given.k, &v = given.v;
  const Call call("the gradient of attention", "q", q);
  require_family(call, family_name(Family::kBackward));
  KEEL_CHECK(!given.layout.table, keel::kUnsupported,
             "attention over a paged cache has no gradient. ",
             "Gather the pages, and call it without block_table.");
  Inputs inputs(call);
  AttentionArguments a = given.checked(call, q, inputs);
  KEEL_CHECK(!a.p.has_bytes(), keel::kUnsupported,
             "attention over keys and values of 8 bits has no gradient. Widen them first.");
  a.check_like("out", out, "q", q, a.p.value_size);
  a.check_like("grad_out", grad_out, "q", q, a.p.value_size);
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

  Tensor dq = call.empty(q.sizes()), dk = call.empty(k.sizes()), dv = call.empty(v.sizes());
  AttentionGradients gradients{
      inputs.gradient(grad_out), as_heads(dq, dq.data_ptr()), as_heads(dk, dk.data_ptr()),
      as_heads(dv, dv.data_ptr()),
      grad_lse ? per_query("grad_lse", *grad_lse, a.lse_sizes()) : nullptr};
  gradients.is_deterministic = given.deterministic;
  Optional of_bias, of_sinks;
  if (wants_bias) {
    of_bias = allocate_bias_gradient(call, p, *given.pairs.bias, a.lse_type(), gradients.bias);
  }
  if (p.scores.sinks)
    gradients.sinks = of_sinks.emplace(call.empty(a.lse_sizes(), a.lse_type())).data_ptr();
  backend::attention_backward(p, gradients, Launch(call).context());
  auto or_nothing = [&](const Optional& tensor) { return tensor ? *tensor : call.empty({0}); };
  stack.give(dq, dk, dv, or_nothing(of_bias), or_nothing(of_sinks));
}

// Every check comes before the first write, so a refused call leaves the cache as it was. Decoding
// is an operator of its own, so that torch.compile knows that it leaves the cache alone. The short
// way, of quick.py, has no TK_STEP and gives no log-sum-exp.
template <bool kAppends, bool kHasOut, bool kIsShort = false>
void with_cache(Stack& stack) {
  const Tensor given_q = stack.next(), k_cache = stack.next(), v_cache = stack.next();
  Optional out;
  if (kHasOut) out = stack.next();
  Layout layout;
  layout.is_cache = true;
  Descales descales;
  ScoreArguments scores;
  NewTokens tokens;
  stack.read(layout.ends, layout.items, layout.begins, layout.table, scores.slopes);
  read_scoring(stack, scores);
  const auto splits = stack.next<int64_t>();
  if (kAppends) stack.read(tokens.k, tokens.v, tokens.cos, tokens.sin, tokens.interleaved);
  if (!kIsShort) stack.read(layout.q_starts, descales.q, descales.k, descales.v);
  const bool adds = tokens.k.has_value(), rotates = tokens.cos.has_value();

  constexpr const char* kName = "flash_attn_with_kvcache";
  const Optional widened = widened_queries(kName, given_q);
  const Tensor& wide = widened ? *widened : given_q;
  const Call call(kName, "q", wide);
  require_family(call, family_name(Family::kDecode));
  Optional q = wide;
  AttentionArguments a(call, wide, "k_cache", k_cache, "v_cache", v_cache, layout);
  AttentionProblem& p = a.p;
  KEEL_CHECK(splits <= kMostSplits, call.op(), ": num_splits is ", splits, ", but must be at most ",
             kMostSplits, ". 0 chooses a number.");
  p.splits = greater(splits, 0);
  KEEL_CHECK(adds == tokens.v.has_value(), call.op(), ": k and v go together. Pass both.");
  KEEL_CHECK(rotates == tokens.sin.has_value() && (adds || !rotates), call.op(),
             ": rotary_cos and rotary_sin go together, and need the new tokens k and v.");
  if (adds) {
    KEEL_CHECK(layout.ends, call.op(), ": k and v need cache_seqlens, which says where they go.");
    admit(call, a, tokens, k_cache, v_cache);
    keep_apart(call, k_cache, v_cache,
               {&q, &tokens.k, &tokens.v, &tokens.cos, &tokens.sin, &scores.slopes, &descales.q,
                &descales.k, &descales.v});
  }
  a.set_cache();
  a.set_scoring(scores);
  set_descales(call, p, descales, given_q, "k_cache", k_cache, "v_cache");
  Inputs inputs(call);
  AppendProblem append{};
  if (adds) {
    const bool are_values = byte_type_of(*tokens.k) == ByteType::kNone;
    if (!are_values) {
      for (Optional* added : {&tokens.k, &tokens.v})
        *added = converted(call, **added, wide.scalar_type());
    }
    append = {inputs.heads(*tokens.k), inputs.heads(*tokens.v), are_values, k_cache.stride(3),
              v_cache.stride(3)};
    append.interleaved = tokens.interleaved;
    append.queries_advance = scores.left >= 0 || scores.right >= 0;
    if (rotates) set_rotation(call, p, append, inputs, *tokens.cos, *tokens.sin);
  }
  a.check_indices();
  const bool is_direct = kHasOut && takes_results(call, a, *out, wide, {&wide, &k_cache, &v_cache});
  const auto [result, lse] = is_direct ? with_lse(call, a, *out) : allocate_outputs(call, *q, a);
  p.q = inputs.heads(*q);

  const Launch launch(call);
  Optional rotated;
  if (adds) {
    if (append.pairs > 0) {
      rotated = call.empty(q->sizes());
      append.rotated_q = as_heads(*rotated, rotated->data_ptr());
    }
    p.k = as_heads(k_cache, k_cache.mutable_data_ptr());
    p.v = as_heads(v_cache, v_cache.mutable_data_ptr());
    backend::append_to_cache(p, append, launch.context());
    if (rotated) p.q = append.rotated_q, p.query_bytes = ByteType::kNone;
  }
  p.k = inputs.cache(k_cache), p.v = inputs.cache(v_cache);
  if (q->numel() > 0) backend::attention(p, launch.context());
  if (kIsShort) return stack.give(result);
  if (!kHasOut) return stack.give(result, lse);
  if (!is_direct) TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(out->get(), result.get(), 0));
  stack.give(lse);
}

}  // namespace

#if defined(KEEL_BACKEND_CPU)
#define TK_SCORING "float? softmax_scale, float softcap, int left, int right"
#define TK_DESCALES "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None"
#define TK_FORWARD                                                                               \
  "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "                   \
  "Tensor? block_table, Tensor? alibi_slopes, Tensor? seed, float dropout_p, " TK_SCORING        \
  ", Tensor? mask=None, Tensor? mask_patterns=None, Tensor? mask_span=None, Tensor? bias=None, " \
  "Tensor? sinks=None, Tensor? seqused_q=None, Tensor? seqused_k=None, bool top_left=False, "    \
  "bool heads_first=False, " TK_DESCALES ", bool deterministic=False"
#define TK_CACHE                                                            \
  "Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, " \
  "Tensor? block_table, Tensor? alibi_slopes, " TK_SCORING ", int num_splits"
#define TK_NEW \
  ", Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved"
#define TK_STEP ", Tensor? cu_seqlens_q=None, " TK_DESCALES

// Programs that torch.export has saved hold all but training and backward. So those keep their
// results and arguments, and a new argument goes last, with a default. Autograd turns forward into
// training, which also gives each query's RowSoftmax.
STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, m) {
  m.def("attention_forward(" TK_FORWARD ") -> (Tensor, Tensor)");
  m.def(
      "_attention_plain(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? "
      "cu_seqlens_k, " TK_SCORING ") -> Tensor");
  m.def(
      "_attention_by_heads(Tensor q, Tensor k, Tensor v, Tensor? pairs, Tensor? seqused_k, "
      "float? scale, int left, int right, bool as_torch, bool groups) -> Tensor");
  m.def("attention_training(" TK_FORWARD ") -> (Tensor, Tensor, Tensor)");
  m.def(
      "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor "
      "softmax, " TK_FORWARD
      ", bool wants_bias=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def("attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, " TK_CACHE TK_STEP
        ") -> (Tensor, Tensor)");
  m.def("_attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, " TK_CACHE ") -> Tensor");
  m.def(
      "attention_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, " TK_CACHE TK_NEW TK_STEP
      ") -> (Tensor, Tensor)");
  m.def(
      "attention_decode_into(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(c!) "
      "out, " TK_CACHE TK_STEP ") -> Tensor");
  m.def(
      "attention_append_into(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) "
      "out, " TK_CACHE TK_NEW TK_STEP ") -> Tensor");
}
#endif

KEEL_LIBRARY_IMPL(torchkeel, m) {
  m.impl("attention_forward", boxed<forward>);
  m.impl("_attention_plain", boxed<plain>);
  m.impl("_attention_by_heads", boxed<by_heads>);
  m.impl("attention_training", boxed<training>);
  m.impl("attention_backward", boxed<backward>);
  m.impl("attention_decode", boxed<with_cache<false, false>>);
  m.impl("_attention_decode", boxed<with_cache<false, false, true>>);
  m.impl("attention_append", boxed<with_cache<true, false>>);
  m.impl("attention_decode_into", boxed<with_cache<false, true>>);
  m.impl("attention_append_into", boxed<with_cache<true, true>>);
}

}  // namespace torchkeel

// From the new tokens of flash_attn_with_kvcache to an AppendProblem, with every check on the way.
#pragma once

#include "common/attention/append.h"
#include "ops/attention/arguments.h"
#include "ops/attention/bytes.h"
#include "ops/overlap.h"

namespace torchkeel {

struct NewTokens {
  Optional k, v, cos, sin;
  bool interleaved;
};

// Checks that the tokens can be written, and makes room for them in `a.p`.
inline void admit(const Call& call, AttentionArguments& a, const NewTokens& tokens,
                  const Tensor& k_cache, const Tensor& v_cache) {
  AttentionProblem& p = a.p;
  const Tensor& k = *tokens.k;
  k.scalar_type() == k_cache.scalar_type() ? call.check_device("k", k) : call.check_alike("k", k);
  const int64_t rank = a.is_packed() ? 3 : 4, first = a.is_packed() ? p.q_rows : p.batch;
  KEEL_CHECK(k.dim() == rank && k.size(0) == first && k.size(rank - 2) == p.kv_heads &&
                 k.size(rank - 1) == p.head_size,
             call.op(), ": k must be [", first, a.is_packed() ? ", " : ", new tokens, ", p.kv_heads,
             ", ", p.head_size, "], found shape ", describe(k.sizes()), ".");
  a.check_like("v", *tokens.v, "k", k, p.value_size);
  p.appended = lesser(k.size(rank - 3), kMostRows + 1);

  const Footprint keys(k_cache), values(v_cache);
  KEEL_CHECK(!keys.repeats() && !values.repeats(), call.op(), ": ",
             keys.repeats() ? "k_cache" : "v_cache",
             " is an expanded view, in which new tokens would overwrite each other. Clone it.");
  KEEL_CHECK(!keys.meets(values) ||
                 (is_same_view(k_cache, v_cache) && is_same_view(k, *tokens.v) && !tokens.cos),
             call.op(), ": k_cache and v_cache share memory, so the new keys and values would ",
             "overwrite each other. Clone one of them.");
}

// Replaces each tensor that may share memory with a cache, which is about to change, by a copy.
inline void keep_apart(const Call& call, const Tensor& k_cache, const Tensor& v_cache,
                       std::initializer_list<Optional*> tensors) {
  const Footprint keys(k_cache), values(v_cache);
  for (Optional* tensor : tensors) {
    if (!*tensor) continue;
    const Footprint other(**tensor);
    if (keys.is_near(other) || values.is_near(other)) *tensor = call.copy(**tensor, call.place());
  }
}

// `append.queries_advance` must be set.
inline void set_rotation(const Call& call, AttentionProblem& p, AppendProblem& append,
                         Inputs& inputs, const Tensor& cos, const Tensor& sin) {
  call.check_device("rotary_cos", cos);
  call.check_device("rotary_sin", sin);
  call.check_rank("rotary_cos", cos, 2, "[positions, rotary size / 2]");
  KEEL_CHECK(sin.scalar_type() == cos.scalar_type() && sin.sizes().equals(cos.sizes()), call.op(),
             ": rotary_sin must have the dtype and shape of rotary_cos.");
  append.angle_dtype = dtype_of(call, "rotary_cos", cos);
  KEEL_CHECK(append.angle_dtype != DType::kFp64 || p.dtype == DType::kFp64, call.op(),
             ": rotary_cos may be float64 only if q is. Convert it to float32.");
  KEEL_CHECK(cos.size(0) > 0 && 2 * cos.size(1) <= p.head_size, call.op(), ": rotary_cos is ",
             describe(cos.sizes()), ", but needs at least one position, and at most ",
             p.head_size / 2, " columns, half the head size.");
  append.positions = lesser(cos.size(0), kMostRows), append.pairs = cos.size(1);
  append.cos = inputs.contiguous(cos), append.sin = inputs.contiguous(sin);
  const int rotated = greater(p.appended, append.queries_advance ? p.q_rows : 1);
  p.most_end = lesser(p.most_end, append.positions - (p.q_starts ? 0 : rotated - p.appended));
}

}  // namespace torchkeel

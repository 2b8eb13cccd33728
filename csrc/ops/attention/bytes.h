// From queries, keys and values of 8 bits, and their scales, to their places in an
// AttentionProblem.
#pragma once

#include "ops/attention/inputs.h"
#include "ops/scales.h"

namespace torchkeel {

struct Descales {
  Optional q, k, v;
};

inline Tensor converted(const Call& call, const Tensor& tensor, ScalarType type) {
  Tensor result = call.empty(tensor.sizes(), type);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(result.get(), tensor.get(), /*non_blocking=*/0));
  return result;
}

inline bool is_fp8(const Tensor& tensor) {
  const ByteType type = byte_type_of(tensor);
  return type == ByteType::kE4m3 || type == ByteType::kE5m2;
}

// Queries of FP8 are computed as bfloat16, which holds them exactly, and is the output's type.
inline Optional widened_queries(const char* op, const Tensor& q) {
  if (!is_fp8(q)) return {};
  return converted(Call(op, "q", q), q, ScalarType::BFloat16);
}

// `q` is as it was given. `p.batch` must be set.
inline void set_descales(const Call& call, AttentionProblem& p, const Descales& given,
                         const Tensor& q, const char* k_name, const Tensor& k, const char* v_name) {
  const bool has_fp8_queries = is_fp8(q);
  if (!p.has_bytes() && !has_fp8_queries && !given.q && !given.k && !given.v) return;
  KEEL_CHECK(p.has_bytes() || !has_fp8_queries, call.op(), ": q is ", describe(q.scalar_type()),
             " but ", k_name, " is ", describe(k.scalar_type()), ". Convert them to one dtype.");
  auto read = [&](const char* name, const Optional& scale, const char* operand,
                  const Tensor& tensor, bool is_of_bytes) -> Descale {
    if (!check_scale(call, name, scale, operand, tensor.scalar_type(), is_of_bytes)) return {};
    auto stride = [&](int64_t from_end, int wanted) -> int64_t {
      const int64_t dim = scale->dim() + from_end, size = dim < 0 ? 1 : scale->size(dim);
      KEEL_CHECK(scale->dim() <= 2 && (size == 1 || size == wanted), call.op(), ": ", name,
                 " has shape ", describe(scale->sizes()),
                 ", but must broadcast to [batch, KV heads], which are [", p.batch, ", ",
                 p.kv_heads, "].");
      return size == 1 ? 0 : scale->stride(dim);
    };
    return {static_cast<const float*>(input_data(*scale)), stride(-2, p.batch),
            stride(-1, p.kv_heads)};
  };
  p.k_descale = read("k_descale", given.k, k_name, k, p.has_bytes());
  p.v_descale = read("v_descale", given.v, v_name, k, p.has_bytes());
  p.q_descale = read("q_descale", given.q, "q", q, has_fp8_queries);
  p.query_bytes = byte_type_of(q);
  require_family(call, kBytesFamily);
  KEEL_CHECK(p.dtype != DType::kFp64, keel::kUnsupported, call.op(), ": ", k_name, " is ",
             describe(k.scalar_type()), ", which takes no q of float64. Convert q with .float().");
}

}  // namespace torchkeel

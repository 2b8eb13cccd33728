// From tensors to the plain values that kernels take, with the checks that every op shares.
#pragma once

#include <keel/binding.h>
#include <keel/receipt.h>

#include <cstdlib>
#include <cstring>

#include "common/indices.h"
#include "ops/dtypes.h"

namespace torchkeel {

using keel::Call;
using keel::describe;
using keel::ScalarType;
using keel::Tensor;

inline void require_family(const Call& call, const char* family) {
  KEEL_CHECK(keel::receipt::has_family(family), keel::kUnsupported, call.op(),
             " needs the kernel family ", family, ", which this build leaves out. ",
             keel::receipt::remedy(family));
}

// An input's address. Asking torch for a mutable one would make it copy a copy-on-write tensor.
inline void* input_data(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

// A dimension's stride, which is taken as 1 where the dimension has only one index.
inline int64_t stride_or_one(const Tensor& tensor, int64_t dim) {
  return tensor.size(dim) <= 1 ? 1 : tensor.stride(dim);
}

inline Indices as_indices(const Tensor& tensor) {
  return {input_data(tensor), tensor.stride(tensor.dim() - 1),
          tensor.scalar_type() == ScalarType::Long};
}

inline void check_index_tensor(const Call& call, const char* name, const Tensor& tensor,
                               int64_t rank, const char* meaning) {
  call.check_device(name, tensor);
  call.check_rank(name, tensor, rank, meaning);
  const ScalarType type = tensor.scalar_type();
  KEEL_CHECK(type == ScalarType::Int || type == ScalarType::Long, call.op(), ": ", name,
             " must be int32 or int64, found ", describe(type), ".");
}

// Whether to check the values in index tensors. On a GPU that costs a host sync, so the kernels
// answer a bad one with NaN instead, unless TORCHKEEL_CHECK asks for it.
inline bool checks_values(const Call& call) {
  if (call.place() == keel::Place::cpu()) return true;
  const char* value = std::getenv("TORCHKEEL_CHECK");
  return value != nullptr && *value != '\0' && std::strcmp(value, "0") != 0;
}

inline Tensor on_host(const Call& call, const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : call.copy(tensor, keel::Place::cpu());
}

// Checks that `offsets` starts at 0 or more, never decreases, and stays within `rows`.
inline void check_offsets(const Call& call, const char* name, const Tensor& offsets, int64_t rows) {
  if (!checks_values(call)) return;
  const Tensor host = on_host(call, offsets);
  const Indices values = as_indices(host);
  int64_t previous = 0;
  for (int64_t i = 0, count = host.size(0); i < count; previous = values[i++]) {
    KEEL_CHECK(values[i] >= previous && values[i] <= rows, call.op(), ": ", name, "[", i, "] is ",
               values[i], ", but must lie from ", previous, " to ", rows,
               ": offsets are a running sum of sizes, and can't pass the number of rows.");
  }
}

}  // namespace torchkeel

// Gives attention's kernels their inputs in a layout that they take, copying those that need it.
#pragma once

#include <optional>

#include "common/attention/problem.h"
#include "ops/arguments.h"

namespace torchkeel {

using Optional = std::optional<Tensor>;

// A tensor [items, rows, heads, head size], or one item of it.
inline Heads as_heads(const Tensor& tensor, void* data) {
  const int64_t size = tensor.element_size(), rank = tensor.dim();
  // A dimension with one index may have any stride, which must not count against its alignment.
  auto stride = [&](int64_t dim) {
    return dim < 0 || tensor.size(dim) <= 1 ? 0 : tensor.stride(dim) * size;
  };
  return {static_cast<char*>(data), stride(rank - 4), stride(rank - 3), stride(rank - 2)};
}

// Keeps the copies until the call ends.
class Inputs {
 public:
  explicit Inputs(const Call& call) : call_(call) {}

  // On a GPU the tuned kernels need 16-byte alignment, which is worth a copy.
  Heads heads(const Tensor& tensor) {
    const Heads found = as_heads(tensor, input_data(tensor));
    const bool realigns = !tensor.is_cpu() && tensor.element_size() <= 4 &&
                          tensor.size(tensor.dim() - 1) * tensor.element_size() % 16 == 0 &&
                          !found.is_aligned();
    return realigns || !has_adjacent_elements(tensor) ? copied(tensor) : found;
  }

  // Alignment is not worth a copy of a whole cache.
  Heads cache(const Tensor& tensor) {
    return has_adjacent_elements(tensor) ? as_heads(tensor, input_data(tensor)) : copied(tensor);
  }

  // Backward must take the path that forward took, and not all of them take an expanded tensor.
  Heads gradient(const Tensor& tensor) {
    for (int64_t dim = 0; dim < tensor.dim() && !tensor.is_cpu(); ++dim) {
      if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) return copied(tensor);
    }
    return heads(tensor);
  }

  char* contiguous(const Tensor& tensor) {
    copies_.push_back(tensor.is_contiguous() ? tensor : call_.copy(tensor, call_.place()));
    return static_cast<char*>(input_data(copies_.back()));
  }

 private:
  static bool has_adjacent_elements(const Tensor& tensor) {
    return Call::has_unit_stride(tensor, tensor.dim() - 1);
  }

  Heads copied(const Tensor& tensor) {
    copies_.push_back(call_.copy(tensor, call_.place()));
    return as_heads(copies_.back(), copies_.back().data_ptr());
  }

  const Call& call_;
  std::vector<Tensor> copies_;
};

}  // namespace torchkeel

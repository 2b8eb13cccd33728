// Runs on torch's own threads, so it obeys torch.set_num_threads and needs no OpenMP runtime.
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "swiglu.h"

template <class T>
void launch_swiglu(const T* gate, const T* up, T* out, int64_t count, void*) {
  torch::stable::parallel_for(0, count, /*grain_size=*/8192, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = swiglu_of(gate[i], up[i]);
  });
}

template void launch_swiglu(const Half*, const Half*, Half*, int64_t, void*);
template void launch_swiglu(const BFloat16*, const BFloat16*, BFloat16*, int64_t, void*);
template void launch_swiglu(const float*, const float*, float*, int64_t, void*);
template void launch_swiglu(const double*, const double*, double*, int64_t, void*);

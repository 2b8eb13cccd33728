// gpuAtomicAdd and its kin. Apart, because sources that don't ask for them define their own.
#pragma once

#include <torch/headeronly/cuda/KernelUtils.h>

namespace at::native {
using torch::headeronly::fastAtomicAdd;
using torch::headeronly::fastSpecializedAtomicAdd;
}  // namespace at::native

// All that <torch/torch.h> stands for.
#pragma once

#include <keel/compat/autograd.h>
#include <keel/compat/checks.h>
#include <keel/compat/dispatch.h>
#include <keel/compat/library.h>

// torch's own headers bring these, and sources lean on that.
#include <cfloat>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <fstream>
#include <queue>
#include <random>
#include <stack>

namespace torch::cuda {
inline bool is_available() { return hasCUDA(); }
inline int device_count() { return keel::compat::ask_torch<int>("cuda.device_count"); }
inline void synchronize(int64_t device = -1) {
  keel::compat::ask_torch<void>("cuda.synchronize", device < 0 ? nullopt : optional(device));
}
}  // namespace torch::cuda

// Cuts a long sum of float32 attention into runs, as gpu/grouped/long_sums.cuh explains. In 16 bits
// it does nothing.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "gpu/grouped/long_sums.cuh"

namespace torchkeel::cuda {

template <class T, int kCount, int kStep>
class Runs {
 public:
  // They lie in the thread's memory, and so would the other members if they were one.
  using Totals = gpu::RunTotals<float, kCount>;

  __device__ Runs(Totals& totals) : totals_(totals) {}

  // After each step. `corrections` are what it has multiplied the earlier sums of each row by.
  __device__ __forceinline__ void follow(float (&sums)[kCount], float2 corrections = {1, 1}) {
    if constexpr (sizeof(T) == 4) {
      owed_.x *= corrections.x, owed_.y *= corrections.y;
      if (++steps_ % kSteps != 0) return;
      if (steps_ > kSteps) settle();
      totals_.take(sums, steps_ == kSteps), owed_ = {1, 1};
    }
  }

  __device__ __forceinline__ void finish(float (&sums)[kCount]) {
    if constexpr (sizeof(T) == 4) {
      if (steps_ < kSteps) return;
#pragma unroll
      for (int e = 0; e < kCount; ++e) sums[e] += totals_[e] * owed(e);
    }
  }

 private:
  static constexpr unsigned kSteps = gpu::kExactRun / kStep;

  __device__ __forceinline__ float owed(int e) const { return row_of(e) ? owed_.y : owed_.x; }
  __device__ __forceinline__ void settle() {
    totals_.scale([&](int e) TK_INLINE_LAMBDA { return owed(e); });
  }

  Totals& totals_;
  unsigned steps_ = 0;
  float2 owed_{1, 1};
};

}  // namespace torchkeel::cuda

// A GPU's team: n threads of a block, with one matrix in shared memory.
#pragma once

#include "common/linalg/range.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace torchkeel::gpu {

template <class T>
struct OneLane {
  using Real = T;
  using Vec = T;
  using Ints = int;
  using Limits = linalg::Range<T>;

  __device__ static int exponent(Real x) {
    return cast<typename Limits::Int>(x) >> Limits::kFractionBits & Limits::kNotFinite;
  }
  __device__ static Real with_exponent(int x) {
    return cast<Real>(typename Limits::Int(x) << Limits::kFractionBits);
  }
  __device__ static Real to_real(int x) { return x; }
  __device__ static Real first_lane(Real x) { return x; }
  __device__ static Real product(Real x, Real y) { return x * y; }
  __device__ static Real sqrt(Real x) { return ::sqrt(x); }
  __device__ static Real gather(const Real* cells, int index, int = 0) { return cells[index]; }
  __device__ static void scatter(Real* cells, int index, Real value, int = 0) {
    cells[index] = value;
  }
  __device__ static void set_where(bool flag, Real& cell) {
    if (flag) cell = 1;
  }
  __device__ static bool any(bool flag) { return flag; }
  __device__ static int least(int x) { return x; }
  __device__ static int most(int x) { return x; }

 private:
  template <class To, class From>
  __device__ static To cast(From from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
  }
};

// Teams are packed into a block with no regard to warps, and pass every barrier together. The
// serial work of all of them falls to the block's first threads, which do it side by side.
template <class T>
class BlockTeam : public OneLane<T> {
 public:
  __device__ BlockTeam(T* shared, int cells_each)
      : cells_(shared + threadIdx.y * cells_each),
        led_(shared + (leads() ? thread() : 0) * cells_each) {}

  __device__ T* cells() const { return cells_; }
  __device__ T* led_cells() const { return led_; }

  __device__ static bool leads() { return thread() < blockDim.y; }
  __device__ static int rank() { return threadIdx.x; }
  __device__ static int size() { return blockDim.x; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool sync_any(bool flag) { return gpu::sync_any(flag); }

 private:
  __device__ static unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  T *cells_, *led_;
};

}  // namespace torchkeel::gpu

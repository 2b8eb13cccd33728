// What comes before and after a vendor's eigensolver. On matrices that are graded or of low rank,
// cuSOLVER's batched one can fail to converge, or give vectors that are far from orthogonal.
//
// So each matrix is scaled to a fixed size, its negligible entries become 0, and a small multiple
// of the identity is added. That moves no eigenvector, and keeps what is left after each reflection
// from shrinking until its squares underflow.
#pragma once

#include "gpu/linalg/team.cuh"

namespace torchkeel::gpu {

template <class T>
struct Conditioning {
  using Limits = linalg::Range<T>;
  using Scaling = linalg::Scaling<OneLane<T>>;

  static constexpr int kPeakExponent = 20;
  static constexpr T kPeak = 1 << kPeakExponent;
  static constexpr T kLeast = kPeak * Limits::kRoundoff * Limits::kRoundoff;
  // Few bits, so that round numbers on the diagonal stay exact.
  static constexpr T kShift = kPeak * T(1.375) * (sizeof(T) == 4 ? 0x1p-12 : 0x1p-26);
};

// A block takes one matrix, and notes the exponent of its largest entry. A matrix that is not
// finite is taken as 0.
template <class T>
__global__ void condition_kernel(T* matrices, int64_t n, int* exponents) {
  using C = Conditioning<T>;
  __shared__ int highest;
  T* matrix = matrices + blockIdx.x * n * n;
  if (threadIdx.x == 0) highest = 0;
  __syncthreads();
  int own = 0;
  for (int64_t i = threadIdx.x; i < n * n; i += blockDim.x) {
    own = greater(own, OneLane<T>::exponent(matrix[i]));
  }
  atomicMax(&highest, own);
  __syncthreads();
  const typename C::Scaling scaling(highest, C::kPeakExponent);
  for (int64_t i = threadIdx.x; i < n * n; i += blockDim.x) {
    const T scaled = highest == C::Limits::kNotFinite ? 0 : scaling.apply(matrix[i]);
    matrix[i] = linalg::magnitude(scaled) < C::kLeast ? 0 : scaled;
  }
  __syncthreads();
  for (int64_t i = threadIdx.x; i < n; i += blockDim.x) matrix[i * (n + 1)] += C::kShift;
  if (threadIdx.x == 0) exponents[blockIdx.x] = highest;
}

// For each eigenvalue found: undoes the conditioning, and puts it in its place in ascending order.
template <class T>
struct RestoreValue {
  linalg::EighProblem p;
  const T* found;
  const int* exponents;
  int* places;

  __device__ void operator()(int64_t index) const {
    using C = Conditioning<T>;
    const int64_t item = index / p.n, first = item * p.n;
    const T value = found[index];
    int place = 0;
    for (int64_t other = first; other < first + p.n; ++other) {
      place += other < index ? found[other] <= value : found[other] < value;
    }
    places[index] = place;
    const typename C::Scaling scaling(exponents[item], C::kPeakExponent);
    static_cast<T*>(p.values)[first + place] = scaling.undo(value - C::kShift);
    if (exponents[item] == C::Limits::kNotFinite) {
      p.info[item] = linalg::EighProblem::kNotFinite;
    } else if (OneLane<T>::exponent(value) == C::Limits::kNotFinite) {
      p.info[item] = 1;
    }
  }
};

// For each entry: copies each eigenvector to its value's place.
template <class T>
struct PlaceVector {
  const T* from;
  T* to;
  int64_t n;
  const int* places;

  __device__ void operator()(int64_t index) const {
    const int64_t column = index / n;
    to[(column / n * n + places[column]) * n + index % n] = from[index];
  }
};

// For each entry: turns V'V into (3 I - V'V) / 2. Vectors too far gone for that to mend have
// failed.
template <class T>
struct NewtonFactor {
  T* gram;
  int64_t n;
  int32_t* info;

  __device__ void operator()(int64_t index) const {
    const T identity = index % n == index / n % n, error = gram[index] - identity;
    gram[index] = identity - error / 2;
    if (!(linalg::magnitude(error) < T(1) / 32)) atomicCAS(info + index / n / n, 0, 1);
  }
};

}  // namespace torchkeel::gpu

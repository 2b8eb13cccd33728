// The vendor's LU multiplies by each pivot's reciprocal. A subnormal pivot may have none, and the
// item then comes out as NaN with an `info` of 0. So it is solved again, by the elimination of
// small matrices, which divides. That gets one block, with its cells in global memory.
#pragma once

#include "common/linalg/solve.h"
#include "gpu/linalg/team.cuh"

namespace torchkeel::cuda {

inline constexpr int kPivotThreads = 256;

// Past this order one block would take many seconds over an item.
inline constexpr int kLargestSolvedAgain = 2048;

// With no workspace, such a pivot counts as 0.
template <class T>
__global__ void __launch_bounds__(kPivotThreads)
    subnormal_pivots_kernel(const linalg::SolveProblem p, const T* factors, T* workspace) {
  using linalg::Solve;
  __shared__ int first;
  for (int64_t item = blockIdx.x; item < p.batch; item += gridDim.x) {
    int own = 0;
    for (int k = threadIdx.x; k < p.n && own == 0; k += kPivotThreads) {
      const T pivot = factors[item * p.n * p.n + k * (p.n + 1)];
      if (pivot != 0 && gpu::OneLane<T>::exponent(pivot) == 0) own = k + 1;
    }
    if (!gpu::sync_any(own != 0)) continue;
    if (workspace == nullptr) {
      if (threadIdx.x == 0) first = p.info[item] > 0 ? p.info[item] : p.n;
      __syncthreads();
      if (own != 0) atomicMin(&first, own);
      __syncthreads();
      if (threadIdx.x == 0) p.info[item] = first;
      continue;
    }
    const gpu::BlockTeam<T> team(workspace + int64_t{blockIdx.x} * Solve::cells(p), 0);
    for (int64_t part = 0, parts = Solve::parts(p); part < parts; ++part) {
      Solve::load(team, p, item * parts + part, team.cells());
      team.sync();
      Solve::compute(team, p);
      team.sync();
      Solve::store(team, p, item * parts + part, team.cells());
      team.sync();
    }
  }
}

// `factors` are the vendor's, dense and column-major.
template <class T>
void mend_subnormal_pivots(const linalg::SolveProblem& p, const T* factors,
                           const gpu::Context& context) {
  const int64_t blocks = lesser(p.batch, context.multiprocessors);
  T* workspace = p.n <= kLargestSolvedAgain
                     ? context.allocator.get<T>(blocks * linalg::Solve::cells(p))
                     : nullptr;
  gpu::launch_kernel(subnormal_pivots_kernel<T>, blocks, kPivotThreads, 0, context, p, factors,
                     workspace);
}

}  // namespace torchkeel::cuda

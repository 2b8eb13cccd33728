// Overwrites with NaN what a bad offset has touched, so that it can't pass for a result.
//
// An offset is bad if it is out of range, or below the one before it. Then some rows belong to
// several groups or to none, which no block of a product can tell from its own group's offsets. So
// one more block reads them all, and it does so while the product is still running.
#pragma once

#include "common/grouped/problem.h"
#include "gpu/convert.cuh"
#include "gpu/early_launch.cuh"

namespace torchkeel::gpu {

inline constexpr int kOffsetThreads = 256;

template <class T>
__global__ void __launch_bounds__(kOffsetThreads) bad_offsets_kernel(const GroupedProblem p) {
  admit_successor();  // which may check another result
  // The lowest row in doubt. Each row before it has exactly one group. A bad group that lies past
  // the end has no rows, and must show all the same, so it takes the last one.
  int64_t lowest = p.rows();
  for (int64_t g = threadIdx.x; g < p.groups; g += kOffsetThreads) {
    const int64_t begin = p.first_row(g), end = p.ends[g];
    if (end < begin || end > p.rows()) {
      lowest = lesser(lowest, lesser(lesser(begin, p.first_row(g + 1)), p.rows() - 1));
    }
  }
  await_predecessor();
  if (!sync_any(lowest < p.rows())) return;

  TK_SHARED(found, int64_t[kOffsetThreads]);
  found[threadIdx.x] = lowest;
  __syncthreads();
#pragma unroll 1
  for (const int64_t row : found) lowest = lesser(lowest, row);

  // C is dense. Its first dimension is the rows, or else the groups, of which those that end before
  // the doubt begins are kept.
  int64_t first = lowest, count = p.m, size = p.batch * p.n;
  if (p.ragged == GroupedProblem::Ragged::kK) {
    first = 0, count = p.groups, size *= p.m;
    while (p.first_row(first) < lowest && p.first_row(first + 1) <= lowest) ++first;
  }
  const T nan = narrow<T>(Accumulator<T>(__uint_as_float(0x7fc00000)));
#pragma unroll 1
  for (int64_t i = first * size + threadIdx.x; i < count * size; i += kOffsetThreads) {
    static_cast<T*>(p.c.data)[i] = nan;
  }
}

template <class T>
void mark_bad_offsets(const GroupedProblem& p, const Context& context) {
  launch_early(TK_KERNEL(bad_offsets_kernel<T>), 1, kOffsetThreads, 0, context, p);
}

}  // namespace torchkeel::gpu

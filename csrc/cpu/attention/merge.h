// Joins the results that decoding found for each split of the keys.
#pragma once

#include <cmath>

#include "common/attention/softmax.h"
#include "cpu/attention/rows.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
void merge_splits(const AttentionProblem& p, Real factor, const Partials<Real>& partials,
                  int splits, int64_t row) {
  using S = Simd<Isa, Real>;
  const int64_t rows = p.lse_count();
  Real peak = -kInfinity<Real>, sum = 0, shares[kMostSplits], out[kMostHeadSize];
  for (int i = 0; i < splits; ++i) peak = greater(peak, partials.softmax[i * rows + row].peak);
  const Real base = peak == -kInfinity<Real> ? 0 : peak;
  for (int i = 0; i < splits; ++i) {
    const RowSoftmax<Real> split = partials.softmax[i * rows + row];
    sum += shares[i] = std::exp2((split.peak - base) * factor + split.log_sum);
  }
  for (int d = 0; d < p.value_size; d += S::kLanes) {
    typename S::Vec total = {};
    for (int i = 0; i < splits; ++i) {
      total +=
          shares[i] * S::load(partials.out + (i * rows + row) * p.value_size + d, p.value_size - d);
    }
    S::store(out + d, total * (sum == 0 ? 0 : 1 / sum));
  }
  Rows<Isa, Real>::store(p.row_of(p.out, row), p.dtype, out, p.value_size);
  write_softmax<Real>(p, factor, row, {peak, std::log2(sum)});
}

}  // namespace torchkeel::cpu

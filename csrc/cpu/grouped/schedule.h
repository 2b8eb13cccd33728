// Cuts every group into blocks, and shares all of them among the threads in one parallel region, so
// that neither many small groups nor one large one leaves a thread idle.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/context.h"
#include "cpu/grouped/block.h"

namespace torchkeel::cpu {

template <class Input>
struct BlockKernel {
  void (*run)(const GemmOf<Input>&, BlockScratch&);
  int flat_rows;
};

// Multiply-adds. Waking a thread costs about as much as the first; a task should dwarf its atomic.
inline constexpr double kWorkPerThread = 1 << 17, kWorkPerTask = 1 << 20;

// Where B is stored along k, something must be transposed: B, once for each block of rows, or else
// A and C. For a group with few rows, the latter is far less.
template <class Input>
bool better_transposed(const GemmOf<Input>& g) {
  if (g.b.col == 1) return false;
  const double k = g.k;
  return k / lesser(g.n, kBlockRows) + 1 < k / lesser(g.m, kBlockRows);
}

// How one group is cut into tasks.
struct Part {
  int64_t group, first_task;
  Span span;
  bool transposed;
  int64_t block_rows, block_cols, row_blocks, col_blocks, blocks_per_task;
  int64_t last_start, rows;

  int64_t first_row(int64_t block) const {
    return block + 1 < row_blocks ? block * block_rows : block < row_blocks ? last_start : rows;
  }
};

template <class Problem, class Input>
class Schedule {
 public:
  using Product = GemmOf<Input>;

  Schedule(const Problem& problem, BlockKernel<Input> kernel, const Context& context)
      : p_(problem), kernel_(kernel), element_(size_of(problem.dtype)) {
    const bool ragged_m = p_.ragged == GroupedProblem::Ragged::kM;
    work_ = double(p_.batch) * p_.m * p_.n * (p_.k + (ragged_m ? 1 : p_.groups));
    // No task may be more than a small share of one thread's work, or the last one runs alone.
    largest_task_ = greater(work_ / context.threads / 8, kWorkPerTask);
  }

  void add(int64_t group, Span span, Product g) {
    Part part{group, tasks_, span, g.k > 0 && better_transposed(g)};
    if (part.transposed) g = g.transposed();
    const double most_cols =
        is_flat(g, kernel_.flat_rows) ? largest_task_ / (g.m * (g.k + 1.0)) : 0;
    part.block_cols = round_up(int64_t(clamped(most_cols, 1.0, 1.0 * kFlatCols)), kBlockCols);
    const double row_work = double(lesser(g.n, part.block_cols)) * (g.k + 1);
    const int64_t most_rows = clamped(largest_task_ / row_work, 2.0 * kStripRows, 1.0 * kBlockRows);
    part.block_rows = round_up(ceil_div(g.m, ceil_div(g.m, most_rows)), 2 * kStripRows);
    part.row_blocks = ceil_div(g.m, part.block_rows);
    // A last block must not be flat, since the threads would then decide the order of its sums.
    part.rows = g.m, part.last_start = (part.row_blocks - 1) * part.block_rows;
    if (part.row_blocks > 1 && g.m - part.last_start <= kernel_.flat_rows) {
      part.last_start -= 2 * kStripRows;
    }
    part.col_blocks = ceil_div(g.n, part.block_cols);
    const double block_work = row_work * lesser(g.m, part.block_rows);
    part.blocks_per_task = kWorkPerTask / block_work + 1;
    // A task takes whole rows of C, or as much of them as it may, so that threads seldom fault the
    // same page in.
    if (block_work * part.col_blocks <= largest_task_) {
      part.blocks_per_task = round_up(part.blocks_per_task, part.col_blocks);
    } else {
      part.blocks_per_task = greater(largest_task_ / block_work, 1.0);
    }
    tasks_ += ceil_div(blocks(part), part.blocks_per_task);
    parts_.push_back(part);
  }

  // Runs all that has been added.
  template <class Memory>
  void run(const Context& context) const {
    for_each_task(
        context, lesser(work_ / kWorkPerThread, 1e6), tasks_, sizeof(Memory),
        [&](int64_t task, char* scratch) { run_task(task, *reinterpret_cast<Memory*>(scratch)); });
  }

 private:
  void run_task(int64_t task, BlockScratch& scratch) const {
    const Part& part = *std::partition_point(parts_.rbegin(), parts_.rend(),
                                             [task](const Part& p) { return p.first_task > task; });
    const int64_t first = (task - part.first_task) * part.blocks_per_task;
    const int64_t last = lesser(first + part.blocks_per_task, blocks(part));
    for (int64_t index = first; index < last; ++index) {
      const int64_t j = index % part.col_blocks * part.block_cols, rest = index / part.col_blocks;
      const int64_t down = rest % part.row_blocks, item = rest / part.row_blocks;
      const Product whole = p_.gemm(part.group, part.span, item, element_);
      const int64_t i = part.first_row(down), end = part.first_row(down + 1);
      if (i == end) continue;
      const Product block = (part.transposed ? whole.transposed() : whole)
                                .tile(i, j, end - i, part.block_cols, element_);
      block.k > 0 ? kernel_.run(block, scratch) : write_zeros(block);
    }
  }

  int64_t blocks(const Part& part) const { return part.row_blocks * part.col_blocks * p_.batch; }

  void write_zeros(const Product& block) const {
    for (int64_t i = 0; i < block.m; ++i) {
      std::memset(block.c.from(i, 0, element_).data, 0, block.n * element_);
    }
  }

  const Problem& p_;
  const BlockKernel<Input> kernel_;
  const int element_;
  double work_, largest_task_;
  std::vector<Part> parts_;
  int64_t tasks_ = 0;
};

}  // namespace torchkeel::cpu

// The rows of a block of thin_gradients.cuh, on their way through shared memory.
//
// Two stages take turns. Each has a step's rows of x and of the output's gradient, and then the
// partial sums that threads make of them. Registers are full, and working out a thread's addresses
// anew would take longer than a step's products, so those wait in tables after the stages.
#pragma once

#include "cuda/ampere.cuh"
#include "cuda/grouped/thin_ranges.h"
#include "gpu/launch.cuh"

namespace torchkeel::cuda::thin {

// A piece of each row, and its place in a stage's first.
struct alignas(16) Source {
  const char* from;  // null where zeros stand in
  uint32_t stride, place;
};

// Where a thread reads and writes in a stage's first row.
struct alignas(16) Places {
  uint32_t x, grad, sum;
  int writes;
};

template <class T>
struct Launch {
  static constexpr int kWidth = 16 / sizeof(T), kPieces = kPatchRows / kWidth;
  using Piece = gpu::Pack<T, kWidth>;

  GroupedProblem of_x, of_w;
  Patches patches;
  Ranges ranges;
  T* spare = nullptr;

  // In a block's share of a row: the pieces of x, and those with the output's gradient.
  int x_pieces = patches.items * patches.across;
  int sources = x_pieces + patches.items * patches.down * kPieces;
  Divisor outputs = x_pieces * kWidth;
  // Gaps spread each patch's share of the gradient over all banks, and each piece's partial sums.
  int row_bytes = 16 * (sources + patches.items * patches.down);
  int piece_bytes = patches.down > 1 ? 16 * (patches.down | 1) : 0;
  // From one row of a thread's sums to the next. They are partial, unless it has whole columns.
  int64_t sum_stride = patches.down > 1 ? x_pieces* piece_bytes : of_x.c.row * sizeof(T);
  int step = 0, stage_bytes = 0;

  // Takes the longest step that fits in `room` bytes, and gives those that it then needs.
  int fit(int room, int threads) {
    const int tables = sources * sizeof(Source) + threads * sizeof(Places);
    const int row = row_bytes + x_pieces * piece_bytes;
    step = clamped((room - tables) / (2 * row), 1, kMostStep), stage_bytes = step * row;
    return 2 * stage_bytes + tables;
  }

  TK_INLINE int64_t matrix_size() const { return of_w.batch * of_w.m * of_w.n; }
};

// What a block has of the problem.
template <class T>
struct Share {
  struct {
    int64_t place, group, row;
  } ends[2];
  int rows;     // that belong to a group
  int item;     // its first
  int outputs;  // the numbers that a row of x really has there
  T* out;       // the first of its gradient of x
};

// Rows count from the block's first.
template <class T>
class Rows {
  using L = Launch<T>;

 public:
  __device__ __forceinline__ Rows(const L& launch, const Share<T>& share, Places own)
      : launch_(launch), share_(share), first_(-launch.step), stage_(launch.stage_bytes) {
    for (int i = threadIdx.x; i < launch.sources; i += blockDim.x) sources()[i] = source(i);
    places() = own;
    fetch(0, 0);
  }

  // Makes `row` ready, and gives the end of the rows that are.
  __device__ __forceinline__ int reach(int row) {
    if (row == first_ + launch_.step) {
      await();
      // Copies and sums wait for different units, so half of the warps begin with each.
      const bool adds_first = threadIdx.x / 32 % 2;
      if (!adds_first) fetch(row + launch_.step, stage_);
      add_partial_sums();
      if (adds_first) fetch(row + launch_.step, stage_);
      first_ = row, stage_ = launch_.stage_bytes - stage_;
    }
    return first_ + launch_.step;
  }

  __device__ __forceinline__ void finish() const { await(), add_partial_sums(); }

  // The block's share of a row of the gradient of x.
  __device__ __forceinline__ T* result(uint32_t row) const {
    return share_.out + uint64_t{row} * uint32_t(launch_.of_x.c.row);
  }

  // The thread's own, in a row that is ready. `sum` is null if it has none.
  struct Addresses {
    const char *x, *grad;
    char* sum;
  };

  __device__ __forceinline__ Addresses addresses(int row) const {
    const Places own = places();
    char* const stage = gpu::launch_memory<char>() + stage_;
    const char* const inputs = stage + (row - first_) * launch_.row_bytes;
    char* const sums = launch_.patches.down > 1 ? stage + (row - first_) * int(launch_.sum_stride)
                                                : reinterpret_cast<char*>(result(row));
    return {inputs + own.x, inputs + own.grad, own.writes ? sums + own.sum : nullptr};
  }

 private:
  __device__ __forceinline__ Source* sources() const {
    return reinterpret_cast<Source*>(gpu::launch_memory<char>() + 2 * launch_.stage_bytes);
  }

  __device__ __forceinline__ Places& places() const {
    return reinterpret_cast<Places*>(sources() + launch_.sources)[threadIdx.x];
  }

  __device__ __forceinline__ Source source(int i) const {
    const Patches& patches = launch_.patches;
    const bool is_x = i < launch_.x_pieces;
    const int index = is_x ? i : i - launch_.x_pieces;
    const int across = is_x ? int(patches.across) : patches.down * L::kPieces;
    const int item = share_.item + index / across;
    const int col = index % across * L::kWidth;
    const GroupedProblem::Operand& o = is_x ? launch_.of_w.b : launch_.of_x.a;
    const T* from = static_cast<const T*>(o.data) + share_.ends[0].row * o.row + item * o.batch;
    const bool exists = item < launch_.of_x.batch && col < (is_x ? launch_.of_x.n : launch_.of_x.k);
    return {exists ? reinterpret_cast<const char*>(from + col) : nullptr,
            uint32_t(o.row * sizeof(T)), 16u * (is_x ? i : i + index / L::kPieces)};
  }

  __device__ __forceinline__ static void await() { wait_copies<0>(), __syncthreads(); }

  __device__ __forceinline__ void fetch(int first, int stage) const {
    const int bytes = lesser(share_.rows - first, launch_.step) * launch_.row_bytes;
#pragma unroll 1
    for (int i = threadIdx.x; i < launch_.sources && bytes > 0; i += blockDim.x) {
      const Source source = sources()[i];
      const char* from = source.from + uint64_t{source.stride} * uint32_t(first);
      const uint32_t start = shared_address(gpu::launch_memory<char>()) + stage + source.place;
#pragma unroll 1
      for (uint32_t to = start; to != start + bytes; to += launch_.row_bytes, from += source.stride)
        copy_or_clear(to, from, source.from != nullptr);
    }
    commit_copies();
  }

  // Those of the rows that were last made ready. The first warps have had most to fetch.
  __device__ __forceinline__ void add_partial_sums() const {
    const int down = launch_.patches.down;
    if (down == 1 || first_ < 0) return;
    const int count = lesser(share_.rows - first_, launch_.step) * launch_.outputs;
    const char* sums = gpu::launch_memory<char>() + stage_ + launch_.step * launch_.row_bytes;
#pragma unroll 1
    for (unsigned i = blockDim.x - 1 - threadIdx.x; int(i) < count; i += blockDim.x) {
      const T* from = reinterpret_cast<const T*>(sums + i / L::kWidth * launch_.piece_bytes);
      from += i % L::kWidth;
      T sum = 0;
      int left = down;
      auto add = [&](auto terms) TK_INLINE_LAMBDA {
        T parts[terms];
#pragma unroll
        for (int j = 0; j < terms; ++j) parts[j] = from[j * L::kWidth];
#pragma unroll
        for (int j = terms - 1; j > 0; --j) parts[(j - 1) / 2] += parts[j];
        sum += parts[0], from += terms * L::kWidth, left -= terms;
      };
      constexpr int kAtOnce = 48 / sizeof(T);
#pragma unroll 1
      while (left >= kAtOnce) add(std::integral_constant<int, kAtOnce>{});
#pragma unroll 1
      while (left >= 2) add(std::integral_constant<int, 2>{});
      if (left > 0) sum += *from;
      const int row = int(i) / launch_.outputs, col = i - row * launch_.outputs;
      if (col < share_.outputs) result(first_ + row)[col] = sum;
    }
  }

  const L& launch_;
  const Share<T>& share_;
  int first_, stage_;  // of the rows that are ready
};

}  // namespace torchkeel::cuda::thin

// Both gradients of grouped_bmm in one pass, in float32 and float64, on sm_80 and later.
//
// Thin weights leave the two products bound by memory, and each would read the output's gradient.
// Here a block streams that and x once, for a range of rows. A thread keeps a patch of the weights
// and the same patch of their gradient in registers, so each number that it reads serves both.
#pragma once

#include "cuda/grouped/thin_rows.cuh"
#include "gpu/early_launch.cuh"
#include "gpu/grouped/long_sums.cuh"

namespace torchkeel::cuda {
namespace thin {

// A row of the problem, as the nearest of the block's or their end.
template <class T>
__device__ __forceinline__ int own_row(const Launch<T>& launch, const Share<T>& share,
                                       int64_t row) {
  return clamped(lesser(row, share.ends[1].row) - share.ends[0].row, 0, launch.ranges.length);
}

// By the first warp, of which two threads each find one end.
template <class T>
__device__ __forceinline__ void find_share(const Launch<T>& launch, Share<T>& share) {
  const GroupedProblem& p = launch.of_x;
  const Patches& patches = launch.patches;
  if (threadIdx.x < 2) {
    const int64_t place = (blockIdx.x / patches.blocks + threadIdx.x) * launch.ranges.length;
    const int64_t group = launch.ranges.group_at(p, place);
    share.ends[threadIdx.x] = {place, group, launch.ranges.row_at(p, group, place)};
  }
  __syncwarp();
  if (threadIdx.x > 0) return;
  const int item = blockIdx.x % patches.blocks * patches.items;
  share.rows = own_row(launch, share, p.first_row(p.groups));
  share.item = item, share.outputs = lesser(int(p.batch) - item, patches.items) * p.n;
  share.out = static_cast<T*>(p.c.data) + share.ends[0].row * p.c.row + item * p.n;
}

// Which patch a thread has. One past the last repeats that, and writes nothing.
template <class T>
class Patch {
  using L = Launch<T>;

 public:
  __device__ __forceinline__ Patch(const L& launch, const Share<T>& share)
      : launch_(launch), share_(share) {
    const Patches& patches = launch.patches;
    const int thread = threadIdx.x / 32 * 32 + fresh_lane();
    const int index = lesser(thread, patches.count() - 1), line = index / patches.across;
    item_ = line / patches.down, down_ = line % patches.down, across_ = index % patches.across;
    exists_ = index == thread && piece() * L::kWidth < share.outputs;
  }

  __device__ __forceinline__ Places places() const {
    const int down = launch_.patches.down, line = item_ * down + down_;
    const int partial = launch_.step * launch_.row_bytes + piece() * launch_.piece_bytes;
    return {16u * piece(), 16u * (launch_.x_pieces + line * (L::kPieces + 1)),
            down > 1 ? partial + 16u * down_ : 16u * piece(), exists_};
  }

  // Calls `f(i, its piece of row i)` in number `matrix` of the weights or of what is shaped alike.
  template <class F>
  __device__ __forceinline__ void for_each(const GroupedProblem::Operand& in, void* data,
                                           int64_t matrix, F f) const {
    const int top = down_ * kPatchRows, height = exists_ ? int(launch_.of_x.k) - top : 0;
    T* at = static_cast<T*>(data) + matrix * in.group + (share_.item + item_) * in.batch +
            top * in.row + across_ * L::kWidth;
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i, at += in.row) {
      if (i < height) f(i, *reinterpret_cast<typename L::Piece*>(at));
    }
  }

 private:
  __device__ __forceinline__ int piece() const { return item_ * launch_.patches.across + across_; }

  const L& launch_;
  const Share<T>& share_;
  int item_, down_, across_;
  bool exists_;
};

template <class T>
__global__ void __launch_bounds__(kMostThreads, 1)
    kernel(const __grid_constant__ Launch<T> launch) {
  constexpr int kWidth = Launch<T>::kWidth;
  using Piece = typename Launch<T>::Piece;
  const GroupedProblem& p = launch.of_x;
  const Ranges& ranges = launch.ranges;
  __shared__ Share<T> share;
  if (threadIdx.x < 32) find_share(launch, share);
  __syncthreads();
  Rows<T> rows(launch, share, Patch<T>(launch, share).places());
  for (int row = share.rows; row < own_row(launch, share, p.rows()); ++row) {
    for (int i = threadIdx.x; i < share.outputs; i += blockDim.x) rows.result(row)[i] = 0;
  }

#pragma unroll 1
  for (int group = share.ends[0].group, row = 0;
       group < p.groups && ranges.start(p, group) < share.ends[1].place; ++group) {
    const int end = lesser(own_row(launch, share, p.first_row(group + 1)), share.rows);
    Piece weights[kPatchRows] = {}, of_weights[kPatchRows] = {};
    if (row < end) {
      Patch<T>(launch, share).for_each(p.b, p.b.data, group, [&](int i, const Piece& piece) {
        weights[i] = piece;
      });
    }
#pragma unroll 1
    while (row < end) {
      const int until = lesser(rows.reach(row), end);
      auto at = rows.addresses(row);
      const bool writes = at.sum != nullptr;
#pragma unroll 1
      for (; row < until; ++row) {
        const Piece x = *reinterpret_cast<const Piece*>(at.x);
        Piece sum{};
#pragma unroll
        for (int i = 0; i < kPatchRows; i += kWidth) {
          const Piece grad = reinterpret_cast<const Piece*>(at.grad)[i / kWidth];
#pragma unroll
          for (int e = 0; e < kWidth * kWidth; ++e) {
            const int r = e / kWidth, c = e % kWidth;
            sum.at[c] += grad.at[r] * weights[i + r].at[c];
            of_weights[i + r].at[c] += grad.at[r] * x.at[c];
          }
        }
        if (writes) *reinterpret_cast<Piece*>(at.sum) = sum;
        at.x += launch.row_bytes, at.grad += launch.row_bytes, at.sum += launch.sum_stride;
      }
    }
    const bool owns = ranges.start(p, group) >= share.ends[0].place;
    Patch<T>(launch, share)
        .for_each(launch.of_w.c, owns ? launch.of_w.c.data : launch.spare,
                  owns ? group : blockIdx.x / launch.patches.blocks - 1,
                  [&](int i, Piece& piece) { piece = of_weights[i]; });
  }
  gpu::admit_successor();
  rows.finish();
}

constexpr int kAddThreads = 256;

// Each range but the first has `blocks`. Those of a group's first spare matrix add all that it has.
template <class T>
__global__ void __launch_bounds__(kAddThreads)
    add_spares_kernel(const __grid_constant__ Launch<T> launch, int blocks) {
  using Piece = typename Launch<T>::Piece;
  const GroupedProblem& p = launch.of_x;
  const Ranges& ranges = launch.ranges;
  const int64_t first = blockIdx.x / blocks + 1, place = first * ranges.length;
  const int64_t group = ranges.group_at(p, place), before = place - ranges.start(p, group);
  const int64_t pieces = launch.matrix_size() / Launch<T>::kWidth;
  const int64_t at = int64_t{blockIdx.x % blocks} * kAddThreads + threadIdx.x;
  const bool adds = group < p.groups && before > 0 && before <= ranges.length && at < pieces;
  const int count = adds ? ceil_div(ranges.start(p, group + 1) - place, ranges.length) : 0;
  gpu::admit_successor(), gpu::await_predecessor();
  if (!adds) return;
  Piece& total = static_cast<Piece*>(launch.of_w.c.data)[group * pieces + at];
  const Piece* from = reinterpret_cast<const Piece*>(launch.spare) + (first - 1) * pieces + at;
  Piece sum = total;
  // As a run of their own, some spare matrices lose less to a large total.
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int done = 0; done < count; done += kAtOnce) {
    Piece parts[kAtOnce] = {}, run{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (done + i < count) parts[i] = from[(done + i) * pieces];
    }
#pragma unroll
    for (int c = 0; c < Launch<T>::kWidth; ++c) {
      for (const Piece& part : parts) run.at[c] += part.at[c];
      sum.at[c] += run.at[c];
    }
  }
  total = sum;
}

}  // namespace thin

template <class T>
void thin_gradients_sm80(const GroupedProblem& of_x, const GroupedProblem& of_w,
                         const Context& context) {
  using namespace thin;
  using L = Launch<T>;
  const Patches patches(of_x);
  const int threads = round_up(patches.count(), 32);
  const int resident = kMostThreads / threads;
  // The driver takes 1 KB of each block's shared memory.
  constexpr int kTaken = 1024 + round_up(sizeof(Share<T>), 128);
  L launch{of_x, of_w, patches,
           Ranges(of_x, patches.blocks, resident * context.multiprocessors, gpu::kExactRun)};
  const int bytes = launch.fit(context.shared_bytes / resident - kTaken, threads);
  const int64_t spares = launch.ranges.count - 1;
  if (spares > 0) launch.spare = context.allocator.get<T>(spares * launch.matrix_size());
  allow_shared_memory(reinterpret_cast<const void*>(kernel<T>), context.shared_bytes - kTaken,
                      context);
  gpu::launch_kernel(kernel<T>, gpu::checked_blocks(launch.ranges.count * patches.blocks), threads,
                     bytes, context, launch);
  if (spares == 0) return;
  const int64_t blocks = ceil_div(launch.matrix_size(), kAddThreads * L::kWidth);
  gpu::launch_early(add_spares_kernel<T>, gpu::checked_blocks(spares * blocks), kAddThreads, 0,
                    context, launch, int(blocks));
}

}  // namespace torchkeel::cuda

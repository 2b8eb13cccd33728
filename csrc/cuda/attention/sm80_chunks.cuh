// The products of attention at head sizes whose rows don't fit in shared memory, on sm_80 and
// later.
//
// Both sides pass through a ring, one chunk of 128 bytes of each row at a time. A block sums one
// slice of a result's columns, and each slice's block finds the scores for itself.
#pragma once

#include "cuda/attention/runs.cuh"
#include "cuda/attention/sm80_products.cuh"
#include "cuda/attention/visits.cuh"

namespace torchkeel::cuda::sm80::wide {

constexpr int kThreads = 256, kRows = 128, kStep = 64, kSlice = 256, kStages = 4;

struct Storage {
  alignas(128) char stages[kStages][(kRows + kStep) * kChunkBytesPerRow];
  const char* own_rows[2][kRows];
  ColumnStatistics statistics[kStep / 16];
};

TK_INLINE int slices_of(int width) { return ceil_div(width, kSlice); }

// The columns that this block sums, of so many.
__device__ __forceinline__ Range own_slice(int width) {
  const int slices = slices_of(width), each = round_up(ceil_div(width, slices), 64);
  const int first = blockIdx.x % slices * each;
  return {first, lesser(first + each, width)};
}

// For each block of rows, call `multiply` for each of the first kProducts tensors of a side, and
// then `accumulate`, which takes the `columns` of the streamed tensor kSummed.
template <class T, Owns kOwns, int kProducts, int kSummed>
class Chunks {
  static constexpr int kWidth = kChunkBytesPerRow / sizeof(T);
  static constexpr bool kKeys = kOwns == Owns::kKeys;
  using Own = SharedTile<T, kRows, kWidth>;
  using Streamed = SharedTile<T, kStep, kWidth>;

 public:
  __device__ __forceinline__ Chunks(const AttentionLaunch& launch, const Work& w, Range columns,
                                    Storage& shared)
      : launch_(launch), w_(w), columns_(columns), shared_(shared), ahead_(launch, w, kStep) {
    const int tensor = threadIdx.x / kRows, row = w.row + threadIdx.x % kRows;
    shared.own_rows[tensor][threadIdx.x % kRows] =
        side_row(launch, w, kKeys, tensor, launch.tiling.position(row), launch.tiling.head(w, row));
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  }

  // The first of this warp's rows.
  __device__ static int row() { return threadIdx.x / 32 * 16; }

  __device__ __forceinline__ void multiply(int tensor, float (&x)[1][kStep / 2]) {
#pragma unroll 1
    for (int col = 0; col < launch_.p.width(tensor); col += kWidth) {
      const Own own = take();
      if (row() < w_.rows) sm80::multiply<kOwns>(x, own, row(), Streamed{(own + 1).address}, 0);
    }
  }

  __device__ __forceinline__ void accumulate(float (&sums)[1][kSlice / 2],
                                             const float (&x)[1][kStep / 2]) {
#pragma unroll
    for (int col = 0; col < kSlice; col += kWidth) {
      if (col >= columns_.size()) break;
      const Own own = take();
      if (row() < w_.rows) sm80::accumulate(sums, x, Streamed{(own + 1).address}, 0, col / 2);
    }
  }

 private:
  __device__ __forceinline__ Own take() {
    wait_copies<kStages - 2>();
    __syncthreads();
    const unsigned stage = taken_++ % kStages;
    fetch((stage + kStages - 1) % kStages);
    return {shared_address(shared_.stages[stage])};
  }

  __device__ __forceinline__ void fetch(int stage) {
    const AttentionProblem& p = launch_.p;
    if (ahead_.more()) {
      const Own own{shared_address(shared_.stages[stage])};
      const bool is_product = phase_ < kProducts;
      const int tensor = is_product ? phase_ : kSummed, width = p.width(tensor) - col_;
      if (is_product) {
        own.template for_each_row<kThreads>([&](int r) TK_INLINE_LAMBDA {
          own.load_row(r, shared_.own_rows[tensor][r] + col_ * sizeof(T), r < w_.rows, width);
        });
      }
      Streamed::template for_each_row<kThreads>([&](int r) TK_INLINE_LAMBDA {
        const int position = lesser(ahead_->first + r, w_.end - 1);
        const Slot slot = kKeys ? Slot{} : p.slot<Family::kPrefill>(w_.s, position);
        const char* from = kKeys ? side_row(launch_, w_, false, tensor, position, ahead_->head)
                                 : (tensor == 0 ? p.k : p.v).at(slot.item, slot.row, w_.head);
        Streamed{(own + 1).address}.load_row(r, from + col_ * sizeof(T), ahead_->first + r < w_.end,
                                             width);
      });
      col_ += kWidth;
      if (col_ >= (is_product ? p.width(tensor) : columns_.end)) {
        phase_ = is_product ? phase_ + 1 : 0, col_ = phase_ == kProducts ? columns_.begin : 0;
        if (!is_product) ahead_.next();
      }
    }
    commit_copies();
  }

  const AttentionLaunch& launch_;
  const Work& w_;
  const Range columns_;
  Storage& shared_;
  // What is fetched next.
  Visits<kOwns, true> ahead_;
  int phase_ = 0, col_ = 0;
  unsigned taken_ = 0;
};

}  // namespace torchkeel::cuda::sm80::wide

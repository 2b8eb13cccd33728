// Which tile a persistent block of the sm_90a grouped GEMM takes next. One warp runs this.
#pragma once

#include "cuda/grouped/widths.h"

namespace torchkeel::cuda::sm90 {

struct Tile {
  int group, item;
  int row, rows;  // of C; `rows` is 0 once the work has run out
  int col;
  int term, terms;
};

// A tile, and what only its loader needs to know.
struct Job : Tile {
  bool alone;   // whether no other tile needs its weights
  bool shared;  // whether the other block of the pair needs the same weights
};

// Fills in tile `index` of a group's `row_tiles` by `col_tiles` by batch. Tiles go down bands of 16
// and then across, so that the tiles in flight are roughly a square, and share operands in L2.
template <int kCols>
__device__ __forceinline__ void place(Tile& tile, int64_t index, Span rows, int col_tiles) {
  constexpr int kBand = 16;
  const int row_tiles = ceil_div(rows.size(), kTileRows);
  const int64_t per_item = int64_t{row_tiles} * col_tiles;
  tile.item = index / per_item;
  index -= tile.item * per_item;
  const int band = index / (kBand * col_tiles), within = index - int64_t{band} * kBand * col_tiles;
  const int height = lesser(kBand, row_tiles - band * kBand);
  tile.row = rows.begin + (band * kBand + within % height) * kTileRows;
  tile.rows = lesser(kTileRows, rows.end - tile.row);
  tile.col = within / height * kCols;
}

// Ragged m: every tile has the same depth, so blocks take them in turn. The warp reads the offsets
// 32 groups at a time, and keeps a running count of their tiles.
template <int kCols, bool kPaired>
class RaggedRowSchedule {
 public:
  __device__ RaggedRowSchedule(const GroupedProblem& p, unsigned long long*) : p_(p) {}

  __device__ Job next() {
    int64_t index = index_;
    index_ += gridDim.x;
    Job job{};
    unsigned later;
    while ((later = __ballot_sync(~0u, index < tiles_through_)) == 0) {
      if (!read_groups()) return job;
    }
    const int lane = __ffs(later) - 1;
    const Span rows{__shfl_sync(~0u, begin_, lane), __shfl_sync(~0u, end_, lane)};
    job.group = first_group_ + lane;
    job.terms = job.group == p_.groups ? 0 : p_.k;
    job.alone = rows.size() <= kTileRows;
    index -= __shfl_sync(~0u, tiles_through_, lane) - numbers_of(rows);
    place<kCols>(job, lesser(index, tiles_of(rows) - 1), rows, col_tiles());
    if constexpr (kPaired) {
      Tile other;
      place<kCols>(other, lesser(index ^ 1, tiles_of(rows) - 1), rows, col_tiles());
      job.shared = other.col == job.col && other.item == job.item;
    }
    return job;
  }

 private:
  __device__ int col_tiles() const { return ceil_div(p_.n, kCols); }
  __device__ int64_t tiles_of(Span rows) const {
    return ceil_div(rows.size(), kTileRows) * col_tiles() * p_.batch;
  }

  // A pair's blocks keep in step, so they stay in one group. Both do an odd one's last tile.
  __device__ int64_t numbers_of(Span rows) const {
    return round_up(tiles_of(rows), kPaired ? 2 : 1);
  }

  __device__ bool read_groups() {
    if (first_group_ + 32 >= p_.parts()) return false;
    first_group_ += 32;
    const int lane = threadIdx.x % 32;
    const Span rows = first_group_ + lane < p_.parts() ? p_.span(first_group_ + lane) : Span{};
    begin_ = rows.begin, end_ = rows.end;
    int64_t sum = numbers_of(rows);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t before = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += before;
    }
    tiles_through_ = __shfl_sync(~0u, tiles_through_, 31) + sum;
    return true;
  }

  const GroupedProblem& p_;
  int64_t index_ = blockIdx.x;
  int first_group_ = -32;
  // Of this lane's group: its rows, and the number of tiles up to and including its own.
  int begin_ = 0, end_ = 0;
  int64_t tiles_through_ = 0;
};

// Ragged k: a tile's depth is its group's size, so after its first, a block draws each tile from a
// counter. There is no counter where the first tiles are all there are.
template <int kCols>
class RaggedSumSchedule {
 public:
  __device__ RaggedSumSchedule(const GroupedProblem& p, unsigned long long* counter)
      : p_(p), counter_(counter) {}

  __device__ Job next() {
    Job tile{};
    unsigned long long index = blockIdx.x;
    if (started_) {
      if (counter_ == nullptr) return tile;
      if (threadIdx.x % 32 == 0) index = gridDim.x + atomicAdd(counter_, 1);
      index = __shfl_sync(~0u, index, 0);
    }
    started_ = true;
    const int col_tiles = ceil_div(p_.n, kCols);
    const int64_t per_group = ceil_div(p_.m, kTileRows) * col_tiles * p_.batch;
    if (index >= per_group * p_.groups) return tile;
    tile.group = index / per_group;
    const Span terms = p_.span(tile.group);
    tile.term = terms.begin, tile.terms = terms.size();
    place<kCols>(tile, index - tile.group * per_group, {0, p_.m}, col_tiles);
    return tile;
  }

 private:
  const GroupedProblem& p_;
  unsigned long long* const counter_;
  bool started_ = false;
};

}  // namespace torchkeel::cuda::sm90

// Grouped GEMM with plain multiply-adds: every type, layout and alignment, on any GPU.
//
// A block takes one tile. Each step stages a slice of A and of B in shared memory, depth first and
// already widened, while the next slices wait in registers. A thread's sums are squares of 4 by 4,
// so that it reads shared memory and writes C 16 bytes at a time. Thin products are bound by
// memory, and get small blocks, of which many fit on a multiprocessor and hide each other's
// latency.
#pragma once

#include "gpu/convert.cuh"
#include "gpu/grouped/bad_offsets.cuh"
#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"

namespace torchkeel::gpu {

// How long a kernel's sums may be. With one slice no registers hold a next one, and with one run no
// totals are set up.
enum class Terms { kOneSlice, kOneRun, kAny };

template <int kTileRows, int kTileCols, int kTileDepth, int kSquaresDown, int kSquaresAcross,
          int kResidentBlocks, Terms kMostTerms = Terms::kAny>
struct PortableShape {
  static constexpr int kRows = kTileRows, kCols = kTileCols, kDepth = kTileDepth;
  static constexpr int kResident = kResidentBlocks;  // on a multiprocessor, which caps registers
  static constexpr Terms kTerms = kMostTerms;
  static constexpr bool kOneSlice = kTerms == Terms::kOneSlice;
  static constexpr int kDown = kSquaresDown, kAcross = kSquaresAcross;
  static constexpr int kThreadsAcross = kCols / 4 / kAcross;
  static constexpr int kThreads = kRows / 4 / kDown * kThreadsAcross;
  using Grid = TileGrid<kRows, kCols, 1>;
  using InOneRun = PortableShape<kRows, kCols, kDepth, kDown, kAcross, kResident, Terms::kOneRun>;
};

struct InPieces : PortableShape<64, 64, 16, 2, 1, 5> {
  using Grid = TileGrid<kRows, kCols, 1, true>;
};

// One operand's way into shared memory. Its lines are the rows of A, or the columns of B.
template <class T, int kLines, int kDepth, int kThreads, bool kAlongDepth>
class SliceLoader {
  using Quad = Pack<T, 4>;
  static constexpr int kQuadsAcross = (kAlongDepth ? kDepth : kLines) / 4;
  static constexpr int kPasses = kLines * kDepth / 4 / kThreads;
  static constexpr int kPassStep = kThreads / kQuadsAcross;

 public:
  // Four terms, and a gap that puts the writes of threads with different terms into different
  // banks.
  struct FourTerms {
    Pack<Accumulator<T>, 4> at[4][kLines / 4], gap[32 / kDepth];
  };
  using Shared = FourTerms[kDepth / 4];

  __device__ SliceLoader(const void* data, int64_t stride, int lines)
      : stride_(stride),
        lines_(lines),
        aligned_(is_aligned_for<Quad>(data) && stride * sizeof(T) % alignof(Quad) == 0),
        whole_(aligned_ && lines == kLines),
        next_(static_cast<const T*>(data) + slow() * stride + fast()) {}

  // Reads the next slice, of which `depth` terms exist.
  __device__ __forceinline__ void fetch(int depth) {
    if (whole_ && depth == kDepth) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        held_[pass] = *reinterpret_cast<const Quad*>(next_ + pass * kPassStep * stride_);
      }
    } else {
      fetch_part(depth);
    }
    next_ += kAlongDepth ? kDepth : kDepth * stride_;
  }

  __device__ __forceinline__ void stage(Shared& shared) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int at = slow() + pass * kPassStep;
      Pack<Accumulator<T>, 4> wide;
#pragma unroll
      for (int i = 0; i < 4; ++i) wide.at[i] = widen(held_[pass].at[i]);
      if constexpr (kAlongDepth) {
#pragma unroll
        for (int i = 0; i < 4; ++i) shared[fast() / 4].at[i][at / 4].at[at % 4] = wide.at[i];
      } else {
        shared[at / 4].at[at % 4][fast() / 4] = wide;
      }
    }
  }

 private:
  __device__ __forceinline__ void fetch_part(int depth) {
    const int count = (kAlongDepth ? depth : lines_) - fast();
    const int limit = (kAlongDepth ? lines_ : depth) - slow();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const T* from = next_ + pass * kPassStep * stride_;
      held_[pass] = {};
      if (pass * kPassStep >= limit) continue;
      if (aligned_ && count >= 4) {
        held_[pass] = *reinterpret_cast<const Quad*>(from);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < count) held_[pass].at[i] = from[i];
        }
      }
    }
  }

  // This thread's place in a slice: along the dimension with stride 1, and along the other.
  __device__ static int fast() { return threadIdx.x % kQuadsAcross * 4; }
  __device__ static int slow() { return threadIdx.x / kQuadsAcross; }

  const int64_t stride_;
  const int lines_;
  const bool aligned_, whole_;
  const T* next_;
  Quad held_[kPasses];
};

template <class T, Layout kLayout, class Shape>
__global__ void TK_LAUNCH_BOUNDS(Shape::kThreads, Shape::kResident)
    grouped_portable_kernel(const GroupedProblem p, const typename Shape::Grid grid) {
  using Sums = Pack<Accumulator<T>, 4>;
  constexpr bool kAlongA = kLayout != Layout::kAcrossAcross,
                 kAlongB = kLayout == Layout::kAlongAlong;
  constexpr int kDepth = Shape::kDepth, kDown = Shape::kDown, kAcross = Shape::kAcross;
  constexpr int kThreadsAcross = Shape::kThreadsAcross;
  constexpr int kThreadsDown = Shape::kThreads / kThreadsAcross;
  using LoaderA = SliceLoader<T, Shape::kRows, kDepth, Shape::kThreads, kAlongA>;
  using LoaderB = SliceLoader<T, Shape::kCols, kDepth, Shape::kThreads, kAlongB>;
  TK_SHARED(shared_a, typename LoaderA::Shared);
  TK_SHARED(shared_b, typename LoaderB::Shared);

  Gemm g;
  if (!grid.template find<T, kLayout>(p, g)) return;
  LoaderA a(g.a.data, kAlongA ? g.a.row : g.a.col, g.m);
  LoaderB b(g.b.data, kAlongB ? g.b.col : g.b.row, g.n);
  // Four neighbouring threads make a square of 2 by 2. Each pair that reads the same 16 bytes then
  // counts as one, which halves the time that a read of shared memory takes.
  const int x = threadIdx.x / 2 % kThreadsAcross;
  const int y = threadIdx.x / 2 / kThreadsAcross * 2 + threadIdx.x % 2;

  Sums sums[kDown * 4][kAcross] = {};
  auto add = [&](int terms) TK_INLINE_LAMBDA {
    a.fetch(lesser(terms, kDepth));
    b.fetch(lesser(terms, kDepth));
    for (int left = terms; left > 0; left -= kDepth) {
      a.stage(shared_a);
      b.stage(shared_b);
      __syncthreads();
      if (!Shape::kOneSlice && left > kDepth) {
        a.fetch(lesser(left - kDepth, kDepth));
        b.fetch(lesser(left - kDepth, kDepth));
      }
      const int depth = lesser(left, kDepth);
      // A thin product skips the zeros past its depth. A wide one gains more from a longer run.
      constexpr int kRun = kAcross > 1 ? kDepth : 8;
#pragma unroll 1
      for (int first = 0; first < (kRun == kDepth ? kDepth : depth); first += kRun) {
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          Sums row[kAcross];
#pragma unroll
          for (int j = 0; j < kAcross; ++j)
            row[j] = shared_b[first / 4 + k / 4].at[k % 4][x + j * kThreadsAcross];
#pragma unroll
          for (int down = 0; down < kDown; ++down) {
            const Sums column = shared_a[first / 4 + k / 4].at[k % 4][y + down * kThreadsDown];
#pragma unroll
            for (int e = 0; e < 16 * kAcross; ++e) {
              const int i = e / (4 * kAcross), j = e / 4 % kAcross;
              sums[down * 4 + i][j].at[e % 4] += column.at[i] * row[j].at[e % 4];
            }
          }
        }
      }
      if constexpr (Shape::kOneSlice) break;
      __syncthreads();
    }
  };
  if constexpr (Shape::kTerms != Terms::kAny) {
    add(g.k);
  } else {
    sum_in_runs<kExactRun, 16 * kDown * kAcross>(reinterpret_cast<Accumulator<T>*>(sums), g.k, add);
  }

  using Quad = Pack<T, 4>;
  const int rows = g.m, cols = g.n;
  const bool aligned = is_aligned_for<Quad>(g.c.data) && g.c.row * sizeof(T) % alignof(Quad) == 0;
#pragma unroll
  for (int i = 0; i < kDown * 4; ++i) {
    const int row = (y + i / 4 * kThreadsDown) * 4 + i % 4;
    if (row >= rows) break;
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int col = (x + j * kThreadsAcross) * 4;
      T* to = static_cast<T*>(g.c.data) + row * g.c.row + col;
      Quad out;
#pragma unroll
      for (int e = 0; e < 4; ++e) out.at[e] = narrow<T>(sums[i][j].at[e]);
      if (aligned && col + 4 <= cols) {
        store_pack(to, out, grid.overflows_cache);
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (col + e < cols) to[e] = out.at[e];
        }
      }
    }
  }
}

template <class T>
void sum_in_pieces(const GroupedProblem& p, int64_t spare_matrices, const Context& context) {
  const Pieces pieces(p, spare_matrices, context);
  InPieces::Grid::launch(TK_KERNEL(grouped_portable_kernel<T, Layout::kAcrossAcross, InPieces>), p,
                         InPieces::kThreads, 0, context, pieces);
  if (pieces.spare != nullptr) add_pieces(p, pieces, context);
}

template <class T>
void grouped_portable(const GroupedProblem& p, const Context& context) {
  using Wide = std::conditional_t<sizeof(T) == 8, PortableShape<64, 64, 16, 2, 1, 3>,
                                  PortableShape<64, 128, 16, 2, 2, 3>>;
  using Shallow = PortableShape<64, 128, 16, 2, 2, 5, Terms::kOneSlice>;
  constexpr int kSmallResident = sizeof(T) == 8 ? 6 : 12;
  using Small = PortableShape<32, 32, 32, 1, 1, kSmallResident>;
  using Narrow = PortableShape<64, 16, 32, 1, 1, kSmallResident>;

  // The padded area of a typical group, weighted by what a sum costs in each shape: a thread with
  // one square reads shared memory twice as often for each multiply-add.
  const int64_t rows =
      p.ragged == GroupedProblem::Ragged::kM ? p.m / greater(p.groups, 1) + 1 : p.m;
  auto cost = [&](auto shape, double weight) {
    return weight * round_up(rows, shape.kRows) * round_up(p.n, shape.kCols);
  };
  const double wide = cost(Wide{}, 1.0), small = cost(Small{}, 1.7), narrow = cost(Narrow{}, 1.8);

  with_layout(p, [&](auto layout) {
    auto launch = [&](auto shape) {
      using Shape = decltype(shape);
      Shape::Grid::launch(TK_KERNEL(grouped_portable_kernel<T, decltype(layout)::value, Shape>), p,
                          Shape::kThreads, 0, context);
    };
    if constexpr (std::is_same_v<T, float> && decltype(layout)::value != Layout::kAcrossAcross) {
      if (wide <= lesser(small, narrow) && p.k <= Shallow::kDepth) return launch(Shallow{});
      if (wide > lesser(small, narrow) && p.k <= kExactRun) {
        return small <= narrow ? launch(typename Small::InOneRun{})
                               : launch(typename Narrow::InOneRun{});
      }
    }
    if constexpr (std::is_same_v<T, float> && decltype(layout)::value == Layout::kAcrossAcross) {
      const double tiles = wide / (Wide::kRows * Wide::kCols) * p.groups * p.batch;
      const int enough = 2 * Wide::kResident * context.multiprocessors;
      const bool are_long = p.k > 4 * Pieces::kLeastTerms * p.groups;
      if ((wide <= lesser(small, narrow) || are_long) && tiles <= enough)
        return sum_in_pieces<T>(p, enough * p.groups / tiles, context);
    }
    wide <= lesser(small, narrow) ? launch(Wide{})
    : small <= narrow             ? launch(Small{})
                                  : launch(Narrow{});
  });
}

}  // namespace torchkeel::gpu

// Turns a mask of bools into a block mask, the only kind that tiles on tensor cores read. That
// takes an eighth of the memory, shows which blocks are empty or full, and is read once for all
// heads.
#include "cuda/attention/tuned.h"
#include "gpu/launch.cuh"

namespace torchkeel::cuda {
namespace {

constexpr int kThreads = 256, kBlock = Mask::kBlock, kPatternWords = kBlock * Mask::kWords;

// A dimension that the mask broadcasts over has one square.
struct Squares {
  int items, heads, down, across;
  int queries, keys;
};

// A block takes a square. What lies past the mask's edge repeats its last row or column.
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const Pairs dense, const Squares squares, int32_t* entries, uint32_t* patterns) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int line = blockIdx.x / squares.across, matrix = line / squares.down;
  const int top = line % squares.down * kBlock, left = blockIdx.x % squares.across * kBlock;
  const int number = int(Cover::kSome) + blockIdx.x;
  const char* columns[Mask::kWords];
#pragma unroll
  for (int i = 0; i < Mask::kWords; ++i) {
    columns[i] = dense.at(matrix / squares.heads, matrix % squares.heads, 0,
                          lesser(left + 32 * i + lane, squares.keys - 1));
  }
  bool has_any = false, has_all = true;
  // In each turn a warp finds 32 words, and each lane keeps one.
  constexpr int kRows = 32 / Mask::kWords;
  for (int row = kRows * warp; row < kBlock; row += kRows * kThreads / 32) {
    char seen[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int query = lesser(top + row + i / Mask::kWords, squares.queries - 1);
      seen[i] = __ldg(columns[i % Mask::kWords] + query * dense.query);
    }
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const uint32_t word = __ballot_sync(~0u, seen[i] != 0);
      if (lane == i) own = word;
    }
    patterns[int64_t{number} * kPatternWords + row * Mask::kWords + lane] = own;
    has_any |= own != 0, has_all &= own == ~0u;
  }
  has_any = __syncthreads_or(has_any), has_all = __syncthreads_and(has_all);
  if (threadIdx.x == 0)
    entries[blockIdx.x] = has_all ? int(Cover::kAll) : has_any ? number : int(Cover::kNone);
  for (int i = threadIdx.x; blockIdx.x == 0 && i < kPatternWords; i += kThreads) {
    patterns[i] = 0, patterns[kPatternWords + i] = ~0u;
  }
}

}  // namespace

AttentionProblem with_block_mask(AttentionProblem p, const Context& context) {
  if (!p.mask || p.mask.patterns != nullptr || p.batch == 0) return p;
  const Pairs dense = p.mask.entries;
  const int queries = dense.query ? lesser(p.q_rows, p.most_queries) : 1;
  const int keys = dense.key ? lesser(p.k_rows, p.most_keys) : 1;
  if (lesser(p.q_rows, p.most_queries) == 0 || lesser(p.k_rows, p.most_keys) == 0) return p;
  const Squares squares{dense.item ? p.batch : 1,
                        dense.head ? p.heads : 1,
                        ceil_div(queries, kBlock),
                        ceil_div(keys, kBlock),
                        queries,
                        keys};
  const int64_t line = squares.across, matrix = line * squares.down, item = matrix * squares.heads;
  const int count = gpu::checked_blocks(item * squares.items + int(Cover::kSome));
  auto* const patterns = context.allocator.get<uint32_t>(int64_t{count} * (kPatternWords + 1));
  auto* const entries = reinterpret_cast<int32_t*>(patterns + int64_t{count} * kPatternWords);
  gpu::launch_kernel(pack_kernel, count - int(Cover::kSome), kThreads, 0, context, dense, squares,
                     entries, patterns);
  auto stride = [](int64_t given, int64_t squares) { return given ? 4 * squares : 0; };
  p.mask = {{reinterpret_cast<const char*>(entries), stride(dense.item, item),
             stride(dense.head, matrix), stride(dense.query, line), stride(dense.key, 1)},
            patterns,
            count};
  return p;
}

}  // namespace torchkeel::cuda

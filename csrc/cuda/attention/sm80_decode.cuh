// Decoding over keys and values of 16 or 8 bits, on sm_80 and later. It is bound by memory.
//
// A tile has 16 rows, in which the heads that share a KV head lie side by side. Blocks share out
// the sequence's keys, and warps a block's. Each warp streams its keys through a ring of its own,
// so it waits for no other until the end. A second kernel merges the blocks' results. On Hopper,
// the blocks of a short cache do that themselves, as a cluster.
//
// A short call takes about 7 cycles for each instruction from a warp's start to its end.
#pragma once

#include "common/attention/faults.h"
#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm80_decode_products.cuh"
#include "cuda/cluster.cuh"

namespace torchkeel::cuda {
namespace decode {

constexpr int kRows = 16, kStages = 3, kMostWarps = 8;
static_assert(cluster::kMostBlocks <= kMostWarps);

template <class Stored, int kHead>
union WarpMemory {
  alignas(128) char ring[2 * kStages][Products<Stored, kHead>::Tile::kBytes];
  // Attention over the warp's keys. The padding spreads its writes over all banks.
  struct {
    float4 out[kRows][kHead / 4 + 2];
    RowSoftmax<float> softmax[kRows];
    RowSoftmax<float> of_block[kRows];  // once the first warp's `out` is the block's
  } result;
};

__device__ __forceinline__ int warps() { return blockDim.x / 32; }

// Four columns of one row's result.
struct Piece {
  float4 out;
  RowSoftmax<float> softmax;
};

// Of `piece(i)` for each i below `count`, which is a number of warps or of a cluster's blocks.
template <class Read>
__device__ __forceinline__ Piece merged(int count, float factor, Read piece) {
  Piece pieces[kMostWarps];
  gpu::OnlineSoftmax<float, FastMath> softmax;
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) {
    pieces[i] = i < count ? piece(i) : Piece{{}, {-kInfinity<float>, 0}};
    softmax.peak = fmaxf(softmax.peak, pieces[i].softmax.peak);
  }
  float4 out{};
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) {
    const float share = softmax.weight(pieces[i].softmax, factor);
    const float4 x = pieces[i].out;
    out = {out.x + share * x.x, out.y + share * x.y, out.z + share * x.z, out.w + share * x.w};
    softmax.sum += share;
  }
  // The sum is 0, or else about 1 or more, which the quick forms take without loss.
  const float by = softmax.sum == 0 ? 0 : FastMath::inverse(softmax.sum);
  return {{out.x * by, out.y * by, out.z * by, out.w * by},
          {softmax.peak, FastMath::log2(softmax.sum)}};
}

// Writes a piece to the output, or as a split's own where a second kernel merges them.
__device__ __forceinline__ void write(const AttentionLaunch& launch, const Work& w, int row,
                                      int col, const Piece& piece) {
  const AttentionProblem& p = launch.p;
  const int position = launch.tiling.position(w.row + row),
            head = launch.tiling.head(w, w.row + row);
  if (w.partial >= 0 && launch.partials.out != nullptr) {
    const int64_t index = launch.partial_index(w, position, head);
    *reinterpret_cast<float4*>(launch.partials.out + index * p.value_size + col) = piece.out;
    if (col == 0) launch.partials.softmax[index] = piece.softmax;
    return;
  }
  auto narrow = [&](float low, float high) {
    return p.dtype == DType::kFp16 ? pack_pair<fp16>(low, high) : pack_pair<bf16>(low, high);
  };
  *reinterpret_cast<uint2*>(row_at(p.out, w.s.q, position, head) + 2 * col) = {
      narrow(piece.out.x, piece.out.y), narrow(piece.out.z, piece.out.w)};
  if (col == 0)
    write_softmax(p, launch.scoring.factor, p.lse_index(w.s, position, head), piece.softmax);
}

// Whether this warp finds a bad index in its share of those of the sequence. The kernel looks for
// itself, since a guard's launch would slow a short call down.
template <bool kIsSimple>
__device__ __forceinline__ bool finds_fault(const AttentionLaunch& launch, const Work& w) {
  const AttentionProblem& p = launch.p;
  if ((kIsSimple || launch.tiling.is_simple()) && !p.pages)
    return has_bad_end(p, w.s.index, p.appended);
  if (!kIsSimple && p.q_starts) return false;
  const int page = find_bad_page(p, w.s, rows_in_use(p, w.s), w.split * blockDim.x + threadIdx.x,
                                 w.splits * blockDim.x);
  return __any_sync(~0u, page >= 0 || has_bad_bounds(p, w.s));
}

// Attention over one warp's keys, of which it has some in every step of the block.
template <class Stored, int kHead, bool kIsUsual>
__device__ __forceinline__ void attend(const AttentionLaunch& launch, const Work& w,
                                       WarpMemory<Stored, kHead>& memory, bool once) {
  using Products = decode::Products<Stored, kHead>;
  constexpr int kKeys = Products::kKeys;
  const AttentionProblem& p = launch.p;
  const int lane = threadIdx.x % 32;
  const typename Products::Tile ring{shared_address(memory.ring)};
  Blocks blocks = Blocks(w, kKeys).dealt_to(threadIdx.x / 32, warps());
  const uint64_t policy = cache_policy(once);

  // Each lane looks up a row, a step before it is fetched. The lanes have the keys, and then the
  // values.
  auto look_up = [&](int first) TK_INLINE_LAMBDA {
    return first < w.end ? p.slot<Family::kDecode>(w.s, lesser(first + lane % kKeys, w.end - 1))
                         : Slot{};
  };
  const Heads tensors[] = {lane < kKeys ? p.k : p.v, p.v};
  Slot slot = p.pages ? look_up(blocks->first) : Slot{};
  auto fetch = [&](int ahead, int stage) TK_INLINE_LAMBDA {
    const int first = blocks.ahead(ahead).first;
    if (first < w.end && !p.pages) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        (ring + (2 * stage + t))
            .template load_rows<32>(t ? p.v : p.k, w.s.k, {first, w.end}, w.head, p.width(t),
                                    policy);
      }
    } else if (first < w.end) {
      const Slot known = slot;
      slot = look_up(blocks.ahead(ahead + 1).first);
#pragma unroll
      for (int i = 0; i < 2 * kKeys; i += 4) {
        const auto address =
            reinterpret_cast<uintptr_t>(tensors[i / 32].at(known.item, known.row, w.head));
        const auto* from =
            reinterpret_cast<const char*>(__shfl_sync(~0u, address, i % 32 + lane / 8));
        const int row = i % kKeys + lane / 8;
        (ring + (2 * stage + i / kKeys))
            .load_row(row, from, first + row < w.end, p.width(i / kKeys), policy);
      }
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(stage, stage);

  ForwardRows<typename Products::Weight, kIsUsual> rows(launch.tiling, w, 0);
  const Products products(p, w, rows);
  rows.descale_values(p, w, w.head);
  if (finds_fault<kIsUsual>(launch, w)) rows.softmax[0].sum = rows.softmax[1].sum = kNan<float>;

  float sums[1][kHead / 2] = {};
  for (int stage = 0; blocks.more(); blocks.next()) {
    wait_copies<kStages - 1>();
    __syncwarp();
    float x[1][kKeys / 2] = {};
    products.multiply(x, ring + 2 * stage);
    using Pairs = std::conditional_t<kIsUsual, NoPairs, LoosePairs<kKeys / 2>>;
    rows.weigh(launch, w, *blocks, Pairs{p, rows, w, blocks->first}, x[0]);
    rows.correct(sums[0]);
    products.accumulate(sums, x, ring + (2 * stage + 1));
    __syncwarp();
    fetch(kStages, stage);
    if (++stage == kStages) stage = 0;
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const auto totals = rows.totals(launch, w, r, threadIdx.x < 32);
    const int row = lane / 4 + 8 * r;
    if (!rows.exists[r]) continue;
    if (first_col() == 0) memory.result.softmax[row] = totals.softmax;
#pragma unroll
    for (int e = 0; e < kHead / 2; ++e) {
      if (row_of(e) == r)
        reinterpret_cast<float*>(memory.result.out[row])[products.column(e)] =
            sums[0][e] * totals.normaliser;
    }
  }
}

template <class Stored, int kHead, bool kIsUsual>
__device__ __forceinline__ void serve(const AttentionLaunch& launch, const Work& w, bool once) {
  extern __shared__ __align__(128) char dynamic_shared[];
  auto* memory = reinterpret_cast<WarpMemory<Stored, kHead>*>(dynamic_shared);
  attend<Stored, kHead, kIsUsual>(launch, w, memory[threadIdx.x / 32], once);
  gpu::admit_successor();
  __syncthreads();
  auto for_pieces = [&](int first, int step, auto f) TK_INLINE_LAMBDA {
    for (int i = first; i < w.rows * kHead / 4; i += step) {
      const int row = i / (kHead / 4), col = i % (kHead / 4) * 4;
      if (col < launch.p.value_size) f(row, col);
    }
  };
  const float factor = launch.scoring.factor;
  const int blocks = cluster::size();
  auto& own = memory[0].result;
  for_pieces(threadIdx.x, blockDim.x, [&](int row, int col) TK_INLINE_LAMBDA {
    const Piece piece = merged(warps(), factor, [&](int i) TK_INLINE_LAMBDA {
      return Piece{memory[i].result.out[row][col / 4], memory[i].result.softmax[row]};
    });
    if (blocks == 1) return write(launch, w, row, col, piece);
    own.out[row][col / 4] = piece.out;
    if (col == 0) own.of_block[row] = piece.softmax;
  });
  if (blocks == 1) return;
  cluster::sync();
  for_pieces(w.split * blockDim.x + threadIdx.x, blocks * blockDim.x,
             [&](int row, int col) TK_INLINE_LAMBDA {
               write(launch, w, row, col, merged(blocks, factor, [&](int i) TK_INLINE_LAMBDA {
                       const auto* other = cluster::in_block(i, &own);
                       return Piece{other->out[row][col / 4], other->of_block[row]};
                     }));
             });
  cluster::await_readers();
}

// Wider rows leave no registers for a loop around all this.
template <int kHead>
constexpr bool kWalks = kHead <= 128;

// The commonest calls have an instance with no code for others: see ForwardRows. They have a simple
// Tiling, no plan, and scores that are the products.
template <class Stored, int kHead>
constexpr bool kHasUsual =
    kHead <= 128 && (sizeof(Stored) == 2 || (std::is_same_v<Stored, e4m3> && kHead == 128));

template <class Stored, int kHead, bool kIsUsual>
__global__ void __launch_bounds__(32 * kMostWarps)
    kernel(const __grid_constant__ AttentionLaunch launch, bool once) {
  Walk walk(launch.line, launch.p);
  Work w;
  // With a second way into it, compilers move nothing ahead of the loop. They would put it all
  // before the first fetch, and run out of registers.
  const bool walks = kWalks<kHead> && launch.line;
  if (!walks) {
    w = kIsUsual ? launch.tiling.work<true>(launch.p, blockIdx.x) : launch.split_work(blockIdx.x);
    goto found;
  }
  gpu::admit_successor();
  walk.approach_team(int(blockIdx.x) / launch.line.tiles);
  do {
    w = walk.next<true>(launch.tiling, blockIdx.x);
    __syncthreads();
  found:
    if (w.rows <= 0) return;
    serve<Stored, kHead, kIsUsual>(launch, w, once);
  } while (walks);
}

inline bool reads_once(const AttentionProblem& p) {
  const double bytes =
      1.0 * p.stored_size() * p.batch * mean_keys(p) * p.kv_heads * (p.head_size + p.value_size);
  return mean_queries(p) * p.group() <= kRows && gains_by_evicting_first(bytes);
}

// Among how many blocks a cluster shares a tile's keys, or at most 1 where that is slower. It
// spares a launch or two, but leaves multiprocessors idle. A block takes `keys` in a step.
inline int blocks_of_a_cluster(const AttentionProblem& p, int tiles, int keys,
                               const Context& context) {
  if (context.path < Path::kSm90 || p.splits > 0 || p.q_starts) return 1;
  // A cluster lies in one group of multiprocessors, so not all of those can be filled.
  const int most = lesser(cluster::kMostBlocks, context.multiprocessors * 3 / 4 / tiles);
  const int steps = ceil_div(int(mean_keys(p)), keys), blocks = lesser(most, steps);
  return steps <= blocks * greater(2, tiles * blocks / 8) ? blocks : 1;
}

}  // namespace decode

template <class Stored, int kHead>
Served attention_decode_sm80(const AttentionProblem& p, const Context& context) {
  using namespace decode;
  constexpr int kWarpBytes = sizeof(WarpMemory<Stored, kHead>),
                kKeys = Products<Stored, kHead>::kKeys;
  const Tiling whole(p, Owns::kQueries, kRows, p.group());
  const int tiles = whole.count();
  if (tiles == 0) return Served::kYes;
  auto kernel_for = [&](const AttentionLaunch& launch) {
    const bool is_usual =
        whole.is_simple() && !launch.plan && launch.scoring.is_plain() && !has_pairs(p);
    const auto chosen =
        is_usual ? kernel<Stored, kHead, kHasUsual<Stored, kHead>> : kernel<Stored, kHead, false>;
    allow_shared_memory(reinterpret_cast<const void*>(chosen), context.shared_bytes - 1024,
                        context);
    return chosen;
  };
  // A warp's step is a chain of dependent instructions, so it takes eight to draw all that one
  // multiprocessor can. Merging splits takes as long as about eight steps.
  const int most = clamped((context.shared_bytes - 2048) / kWarpBytes, 1, kMostWarps);
  const bool is_short =
      p.splits == 0 && tiles <= context.multiprocessors &&
      mean_keys(p) <= (4 * tiles > context.multiprocessors ? 8 : 2) * kKeys * most;
  if (const int blocks = is_short ? 1 : blocks_of_a_cluster(p, tiles, kKeys * most, context);
      blocks > 1) {
    const AttentionLaunch launch(p, Tiling(p, Owns::kQueries, kRows, p.group(), blocks, kKeys));
    cluster::launch(kernel_for(launch), tiles, blocks, 32 * most, most * kWarpBytes, context,
                    launch, reads_once(p));
    return Served::kAndGuarded;
  }
  // As two blocks, their starts and ends overlap.
  const int blocks_each = !is_short && most % 2 == 0 ? 2 : 1, warps = most / blocks_each;
  const Splits splits(p,
                      {kRows, p.group(), kKeys, blocks_each * context.multiprocessors,
                       (8 * tiles > context.multiprocessors ? 2 : 1) * kKeys * warps, !p.q_starts,
                       kWalks<kHead> && whole.is_simple()},
                      is_short ? 1 : p.splits, context);
  const AttentionLaunch launch(p, splits);
  launch_blocks(kernel_for(launch), splits.works, 32 * warps, warps * kWarpBytes, context, launch,
                reads_once(p));
  const Served served = splits.merge(p, context);
  return p.q_starts ? served : Served::kAndGuarded;
}

}  // namespace torchkeel::cuda

// Decoding in fp16 and bf16 on sm_80 and later. It is bound by memory.
//
// A tile has 16 rows, in which the heads that share a KV head lie side by side. Blocks share out
// the sequence's keys, and warps a block's. Each warp streams its keys through a ring of its own,
// so it waits for no other until the end. A second kernel merges the blocks' results. It starts
// early, and on an H100 takes about as long as merging in a cluster does.
#pragma once

#include "common/attention/faults.h"
#include "cuda/attention/forward_rows.cuh"
#include "cuda/attention/sm80_tile.cuh"
#include "gpu/attention/rows.h"
#include "gpu/early_launch.cuh"

namespace torchkeel::cuda {
namespace decode {

constexpr int kRows = 16, kKeys = 16, kStages = 3, kMostWarps = 8;

template <int kHead>
union WarpMemory {
  using Tile = sm80::SharedTile<kKeys, kHead>;

  alignas(128) char ring[2 * kStages][Tile::kBytes];
  // Attention over the warp's keys. The padding spreads its writes over all banks.
  struct {
    float out[kRows][kHead + 8];
    RowSoftmax<float> softmax[kRows];
  } result;
};

__device__ __forceinline__ int warps() { return blockDim.x / 32; }

// Four columns of one row's result.
struct Piece {
  float4 out;
  RowSoftmax<float> softmax;
};

template <class Memory>
__device__ __forceinline__ Piece merge_warps(const Memory* memory, float factor, int row, int col) {
  Piece pieces[kMostWarps];
  gpu::OnlineSoftmax<float, FastMath> softmax;
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) {
    const auto& from = memory[lesser(i, warps() - 1)].result;
    pieces[i] = {*reinterpret_cast<const float4*>(&from.out[row][col]), from.softmax[row]};
    softmax.peak = fmaxf(softmax.peak, pieces[i].softmax.peak);
  }
  float4 out{};
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) {
    if (i == warps()) break;
    const float share = softmax.weight(pieces[i].softmax, factor);
    const float4 x = pieces[i].out;
    out = {out.x + share * x.x, out.y + share * x.y, out.z + share * x.z, out.w + share * x.w};
    softmax.sum += share;
  }
  const float by = softmax.normaliser();
  return {{out.x * by, out.y * by, out.z * by, out.w * by}, softmax.result()};
}

// Writes a piece to the output, or as a split's own where a second kernel merges them.
template <class T>
__device__ __forceinline__ void write(const AttentionLaunch& launch, const Work& w, int row,
                                      int col, const Piece& piece) {
  const AttentionProblem& p = launch.p;
  const int position = launch.tiling.position(w.row + row),
            head = launch.tiling.head(w, w.row + row);
  int64_t index = p.lse_index(w.s, position, head);
  if (launch.partials.out != nullptr) {
    index += w.split * p.lse_count();
    *reinterpret_cast<float4*>(launch.partials.out + index * p.value_size + col) = piece.out;
    if (col == 0) launch.partials.softmax[index] = piece.softmax;
    return;
  }
  T* to = reinterpret_cast<T*>(row_at(p.out, w.s.q, position, head)) + col;
  *reinterpret_cast<uint2*>(to) = {pack_pair<T>(piece.out.x, piece.out.y),
                                   pack_pair<T>(piece.out.z, piece.out.w)};
  if (col == 0) write_softmax(p, launch.scoring.factor, index, piece.softmax);
}

// Whether this warp finds a bad index in its share of those of the sequence. The kernel looks for
// itself, since a guard's launch would slow a short call down.
__device__ __forceinline__ bool finds_fault(const AttentionLaunch& launch, const Work& w) {
  const AttentionProblem& p = launch.p;
  if (p.q_starts) return false;
  const int page = find_bad_page(p, w.s, rows_in_use(p, w.s), w.split * blockDim.x + threadIdx.x,
                                 launch.tiling.splits() * blockDim.x);
  return __any_sync(~0u, page >= 0 || has_bad_bounds(p, w.s));
}

// Attention over one warp's keys: kKeys in every step of the block.
template <class T, int kHead>
__device__ __forceinline__ void attend(const AttentionLaunch& launch, const Work& w,
                                       WarpMemory<kHead>& memory, bool once) {
  const AttentionProblem& p = launch.p;
  const int lane = threadIdx.x % 32;
  const typename WarpMemory<kHead>::Tile ring{shared_address(memory.ring)};
  Blocks blocks = Blocks(w, kKeys).dealt_to(threadIdx.x / 32, warps());
  const uint64_t policy = cache_policy(once);

  // Lanes 0 to 15 each look up a key, and the others its value, a step before it is fetched.
  const Heads tensor = lane < kKeys ? p.k : p.v;
  auto look_up = [&](int first) TK_INLINE_LAMBDA {
    return first < w.end ? p.slot<Family::kDecode>(w.s, lesser(first + lane % kKeys, w.end - 1))
                         : Slot{};
  };
  Slot slot = look_up(blocks->first);
  auto fetch = [&](int ahead, int stage) TK_INLINE_LAMBDA {
    const int first = blocks.first_after(ahead);
    if (first < w.end) {
      const auto address = reinterpret_cast<uintptr_t>(tensor.at(slot.item, slot.row, w.head));
      slot = look_up(blocks.first_after(ahead + 1));
#pragma unroll
      for (int i = 0; i < 2 * kKeys; i += 4) {
        const int row = i % kKeys + lane / 8;
        const auto* from = reinterpret_cast<const char*>(__shfl_sync(~0u, address, i + lane / 8));
        (ring + (2 * stage + i / kKeys))
            .load_row(row, from, first + row < w.end, p.width(i / kKeys), policy);
      }
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(stage, stage);

  ForwardRows rows(launch.tiling, w, 0);
  uint32_t queries[kHead / 4];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const char* from = row_at(p.q, w.s.q, rows.position[r], rows.head[r]) + 2 * first_col();
#pragma unroll
    for (int col = 0; col < kHead; col += 8) {
      const bool exists = rows.exists[r] && col < p.head_size;
      queries[col / 4 + r] = exists ? *reinterpret_cast<const uint32_t*>(from + 2 * col) : 0;
    }
  }

  if (finds_fault(launch, w)) rows.softmax[0].sum = rows.softmax[1].sum = kNan<float>;

  float sums[1][kHead / 2] = {};
  for (int stage = 0; blocks.more(); blocks.next()) {
    wait_copies<kStages - 1>();
    __syncwarp();
    float x[1][kKeys / 2] = {};
#pragma unroll
    for (int piece = 0; piece < kHead / 8; piece += 2) {
      uint32_t keys[4];
      load_matrices<false>(keys,
                           (ring + 2 * stage).at(lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
      mma<T>(x[0], queries + 2 * piece, keys[0], keys[1]);
      mma<T>(x[0] + 4, queries + 2 * piece, keys[2], keys[3]);
    }
    rows.weigh(launch, w, *blocks, x[0]);
    rows.correct(sums[0]);
    sm80::accumulate<T>(sums, x, ring + (2 * stage + 1), 0);
    __syncwarp();
    fetch(kStages, stage);
    if (++stage == kStages) stage = 0;
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const ForwardRows::Totals totals = rows.totals(r);
    const int row = lane / 4 + 8 * r;
    if (!rows.exists[r]) continue;
    if (first_col() == 0) memory.result.softmax[row] = totals.softmax;
#pragma unroll
    for (int e = 2 * r; e < kHead / 2; e += 4) {
      *reinterpret_cast<float2*>(&memory.result.out[row][first_col() + col_of(e)]) = {
          sums[0][e] * totals.normaliser, sums[0][e + 1] * totals.normaliser};
    }
  }
}

template <class T, int kHead>
__global__ void __launch_bounds__(32 * kMostWarps)
    kernel(const __grid_constant__ AttentionLaunch launch, bool once) {
  extern __shared__ __align__(128) char dynamic_shared[];
  auto* memory = reinterpret_cast<WarpMemory<kHead>*>(dynamic_shared);
  const Work w = launch.tiling.work(launch.p, blockIdx.x);
  if (w.rows <= 0) return;
  attend<T, kHead>(launch, w, memory[threadIdx.x / 32], once);
  gpu::admit_successor();
  __syncthreads();
  for (int i = threadIdx.x; i < w.rows * kHead / 4; i += blockDim.x) {
    const int row = i / (kHead / 4), col = i % (kHead / 4) * 4;
    if (col >= launch.p.value_size) continue;
    write<T>(launch, w, row, col, merge_warps(memory, launch.scoring.factor, row, col));
  }
}

struct Plan {
  int warps, splits;
};

inline Plan plan(const AttentionProblem& p, int tiles, int warp_bytes, const Context& context) {
  // A warp's step is a chain of dependent instructions, so it takes eight to draw all that one
  // multiprocessor can. Merging splits takes as long as about eight steps.
  const int most = clamped((context.shared_bytes - 2048) / warp_bytes, 1, kMostWarps);
  if (p.splits == 0 && tiles <= context.multiprocessors && mean_keys(p) <= 8 * kKeys * most) {
    return {most, 1};
  }
  // As two blocks, their starts and ends overlap.
  const int blocks_each = most % 2 == 0 ? 2 : 1;
  const int warps = most / blocks_each, workers = blocks_each * context.multiprocessors;
  if (p.splits > 0) return {warps, p.splits};
  if (mean_keys(p) <= 8 * kKeys * warps) return {warps, 1};

  // Where the lengths are on the device, one may be far longer than the rest, and many splits share
  // it out. Sequences of one length need only enough to fill their last wave.
  const int many = choose_splits(p, tiles, workers, 2 * kKeys * warps);
  if (2 * tiles <= workers || p.cache_ends || p.cache_begins || p.q_starts) return {warps, many};
  for (int splits = 1; splits < many; ++splits) {
    const int64_t blocks = int64_t{tiles} * splits;
    if (blocks >= 0.9 * round_up(blocks, workers)) return {warps, splits};
  }
  return {warps, many};
}

inline bool reads_once(const AttentionProblem& p) {
  const double bytes = 2.0 * p.batch * mean_keys(p) * p.kv_heads * (p.head_size + p.value_size);
  return mean_queries(p) * p.group() <= kRows && gains_by_evicting_first(bytes);
}

}  // namespace decode

template <class T, int kHead>
void attention_decode_sm80(const AttentionProblem& p, const Context& context) {
  using namespace decode;
  constexpr int kWarpBytes = sizeof(WarpMemory<kHead>);
  const int tiles = Tiling(p, Owns::kQueries, kRows, p.group()).count();
  if (tiles == 0) return;
  const auto [warps, splits] = plan(p, tiles, kWarpBytes, context);
  const AttentionLaunch launch{p, Scoring<float>(p.scores),
                               Tiling(p, Owns::kQueries, kRows, p.group(), splits, kKeys),
                               gpu::allocate_partials<float>(p, splits, context)};
  allow_shared_memory(reinterpret_cast<const void*>(kernel<T, kHead>), context.shared_bytes - 1024,
                      context);
  gpu::launch_kernel(kernel<T, kHead>, launch.tiling.count(), 32 * warps, warps * kWarpBytes,
                     context, launch, reads_once(p));
  if (splits > 1) gpu::merge_splits(p, launch.partials, splits, context);
}

}  // namespace torchkeel::cuda

// The gradient of a bias that varies with both query and key, in fp16 and bf16 on sm_90a.
//
// All turns of such a tile have the same bias, which is therefore read once. Two warpgroups have 64
// of its queries each. One warp loads both sides of their products, a chunk at a time, and another
// finds their turns, which takes about as long as a turn does.
#pragma once

#include "common/attention/bias_tiling.h"
#include "cuda/attention/backward_rows.cuh"
#include "cuda/attention/sm90_launch.cuh"

namespace torchkeel::cuda {
namespace sm90::bias {

constexpr int kSide = 128, kCount = kSide / 2, kConsumers = 256, kSlots = 5;
constexpr int kHalf = kCount / 2;  // registers hold the scores of half the keys at a time
constexpr int kChunkBytes = kSide * kChunkBytesPerRow;

using Position = RingPosition<kSlots>;

// A turn, whose work owns the queries. `rows` is 0 after a tile's last.
struct Turn {
  Work w;
  Statistics statistics[kSide];
};

struct Storage {
  char slots[kSlots][2][kChunkBytes];  // of the queries' side, and of the keys'
  float4 bias[kCount / 4][kConsumers];
  Turn turns[2];
  Ring<kSlots> ring;
  Ring<2, true> turn_ring;
};

struct Maps {
  CUtensorMap of[2][2];  // by side, and by tensor
};

// Calls `f` with the work of each turn of a tile.
template <class F>
__device__ __forceinline__ void for_each_turn(const AttentionProblem& p, const BiasTiling& tiling,
                                              const BiasTiling::Tile& tile, F f) {
  tiling.for_each_turn(p, tile, [&](const Work& keys, const Block& queries) TK_INLINE_LAMBDA {
    const Work w{keys.s,        p.keys_seen(keys.s), queries.head, 0,
                 queries.first, queries.size,        keys.row,     keys.row + keys.rows};
    f(w);
  });
}

__device__ __forceinline__ void load_tile(Storage& shared, Position& at, const AttentionProblem& p,
                                          const Maps& maps, const BiasTiling& tiling,
                                          const BiasTiling::Tile& tile) {
  for_each_turn(p, tiling, tile, [&](const Work& w) TK_INLINE_LAMBDA {
    const RaggedBox queries(w.s.q.begin + w.row, w.rows, kSide),
        keys(w.s.k.begin + w.begin, w.end - w.begin, kSide);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
#pragma unroll 1
      for (int col = 0; col < p.width(t); col += 64, at.advance()) {
        shared.ring.wait_drained(at);
        Barrier& filled = shared.ring.filled[at.stage];
        if (cute::elect_one_sync()) {
          filled.arrive_and_expect_tx(2 * kChunkBytes);
          load_box(maps.of[0][t], filled, shared.slots[at.stage][0], col, queries.skip, queries.end,
                   w.head, w.s.q.item);
          load_box(maps.of[1][t], filled, shared.slots[at.stage][1], col, keys.skip, keys.end,
                   w.head / p.group(), w.s.k.item);
        }
        __syncwarp();
      }
    }
  });
}

__device__ __forceinline__ void announce_turns(Storage& shared, RingPosition<2>& at,
                                               const AttentionLaunch& launch,
                                               const BiasTiling& tiling,
                                               const BiasTiling::Tile& tile) {
  const int lane = threadIdx.x % 32;
  auto announce = [&](const Work& w) TK_INLINE_LAMBDA {
    Statistics known[kSide / 32];
#pragma unroll
    for (int i = 0; i < kSide / 32; ++i) {
      const int row = 32 * i + lane;
      known[i] = row < w.rows ? launch.statistics()[launch.p.lse_index(w.s, w.row + row, w.head)]
                              : Statistics{kInfinity<float>, 0};
    }
    shared.turn_ring.wait_drained(at);
    Turn& turn = shared.turns[at.stage];
    if (lane == 0) turn.w = w;
#pragma unroll
    for (int i = 0; i < kSide / 32; ++i) turn.statistics[32 * i + lane] = known[i];
    shared.turn_ring.filled[at.stage].arrive(), at.advance();
  };
  for_each_turn(launch.p, tiling, tile, announce);
  announce(Work{});
}

// A turn's mask, and the bias that the thread keeps for itself in shared memory.
struct TurnPairs : MaskBits<Owns::kQueries, kHalf> {
  static constexpr bool kHasBias = true;

  const float4 (*kept)[kConsumers];

  __device__ __forceinline__ void add_bias(float* x, float gain) const {
#pragma unroll
    for (int e = 0; e < kHalf; e += 4) {
      const float4 bias = kept[e / 4][threadIdx.x];
      x[e] = fmaf(x[e], gain, bias.x), x[e + 1] = fmaf(x[e + 1], gain, bias.y);
      x[e + 2] = fmaf(x[e + 2], gain, bias.z), x[e + 3] = fmaf(x[e + 3], gain, bias.w);
    }
  }
};

// A warp's part in one tile.
template <class T, int kChunks, Scores kCase>
class Consumer {
 public:
  __device__ Consumer(const AttentionLaunch& launch, Storage& shared, int warp)
      : launch_(launch), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run(const BiasTiling::Tile& tile) {
    const AttentionProblem& p = launch_.p;
    float sums[kCount] = {};
    keep_bias(tile);
    for (;;) {
      shared_.turn_ring.wait_filled(turn_at_);
      const Turn& turn = shared_.turns[turn_at_.stage];
      const Work w = turn.w;
      BackwardRows<T, Pass::kBiasByQueries, kCase> rows(launch_, Unfolded{}, w, 16 * warp_);
      for (int r = 0; r < 2; ++r)
        rows.own[r] = turn.statistics[16 * warp_ + threadIdx.x % 32 / 4 + 8 * r];
      shared_.turn_ring.release(turn_at_), turn_at_.advance();
      if (__shfl_sync(~0u, w.rows, 0) == 0) break;
      const Block block{w.begin, kSide, w.head};
      // A loop over these would be unrolled too late to keep the sums in registers.
      auto add_half = [&](auto half) TK_INLINE_LAMBDA {
        const Block part = block.part(half * kSide / 2, kSide / 2);
        WarpgroupSums<T, kSide / 2> products[2];
        issue(products, half);
        const TurnPairs pairs{{p, rows, w, part, bool(p.mask)}, shared_.bias + half * kHalf / 4};
        await_batches<0>();
        products[0].fence(), products[1].fence();
        for (int i = 0; i < 2 * kChunks * half; ++i) shared_.ring.release(at_), at_.advance();
        rows.begin(launch_, w, {part, nullptr}, pairs, products[0].at);
        rows.finish(launch_, w, {part, nullptr}, pairs, products[0].at, products[1].at);
#pragma unroll
        for (int e = 0; e < kHalf; ++e) sums[half * kHalf + e] += products[1].at[e];
      };
      add_half(std::integral_constant<int, 0>{}), add_half(std::integral_constant<int, 1>{});
    }
    launch_.g.bias.dtype == DType::kFp32 ? write<float>(tile, sums) : write<T>(tile, sums);
  }

 private:
  __device__ __forceinline__ void keep_bias(const BiasTiling::Tile& tile) {
    const Sequence all{tile.item, {0, 0, tile.queries.end}, {0, 0, tile.keys.end}};
    const Work w{all, {}, tile.head, 0, tile.queries.begin, 0, 0, tile.keys.end};
    const OwnRows rows(Unfolded{}, w, 16 * warp_);
    float bias[kCount] = {};
    BlockPairs<T, Owns::kQueries, kCount>(launch_.p, rows, w, {tile.keys.begin, kSide}, false)
        .add_bias(bias, 0);
#pragma unroll
    for (int e = 0; e < kCount; e += 4)
      shared_.bias[e / 4][threadIdx.x] = {bias[e], bias[e + 1], bias[e + 2], bias[e + 3]};
  }

  // The scores, and the gradients of their weights.
  __device__ __forceinline__ void issue(WarpgroupSums<T, kSide / 2> (&products)[2], int half) {
    using Operand = SharedOperand<true, kSide>;
    Position at = at_;
    for (int i = 0; i < 2 * kChunks && half == 0; ++i) shared_.ring.wait_filled(at), at.advance();
    at = at_;
    begin_batch();
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i, at.advance()) {
      const auto& slot = shared_.slots[at.stage];
      products[i / kChunks].template multiply<64>(Operand(slot[0] + warp_ / 4 * kChunkBytes / 2),
                                                  Operand(slot[1] + half * kChunkBytes / 2),
                                                  i % kChunks > 0);
    }
    end_batch();
  }

  template <class Element>
  __device__ __forceinline__ void write(const BiasTiling::Tile& tile,
                                        const float (&sums)[kCount]) const {
    const BiasGradient& g = launch_.g.bias;
    const int first = tile.keys.begin + first_col(), keys = tile.keys.end - first;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = tile.queries.begin + 16 * warp_ + threadIdx.x % 32 / 4 + 8 * r;
      if (query >= tile.queries.end) continue;
      Element* to =
          reinterpret_cast<Element*>(g.data) + g.index(tile.item, tile.head, query, first);
      auto rounded = [&](int e) TK_INLINE_LAMBDA { return gpu::narrow<Element>(sums[2 * r + e]); };
      if (g.keys % 2 == 0) {
#pragma unroll
        for (int e = 0; e < kCount; e += 4) {
          const gpu::Pack<Element, 2> pair{rounded(e), rounded(e + 1)};
          if (col_of(e) < keys) *reinterpret_cast<gpu::Pack<Element, 2>*>(to + col_of(e)) = pair;
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) {
          const int e = i / 2 * 4 + i % 2;
          if (col_of(e) < keys) to[col_of(e)] = rounded(e);
        }
      }
    }
  }

  const AttentionLaunch& launch_;
  Storage& shared_;
  const int warp_;
  Position at_;
  RingPosition<2> turn_at_;
};

template <class T, int kChunks>
__global__ void __launch_bounds__(kConsumers + 128, 1)
    kernel(const __grid_constant__ AttentionLaunch launch, const __grid_constant__ Maps maps,
           const __grid_constant__ BiasTiling tiling, int tiles) {
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumers / 32), shared.turn_ring.init(kConsumers / 32);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kConsumers / 32) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    Position at;
    RingPosition<2> turn_at;
    const int job = warp - kConsumers / 32;
    for (unsigned i = blockIdx.x; i < tiles && job < 2; i += gridDim.x) {
      job == 0 ? load_tile(shared, at, launch.p, maps, tiling, tiling.tile(i))
               : announce_turns(shared, turn_at, launch, tiling, tiling.tile(i));
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    with_scores<T, 64 * kChunks, Form::kPairs>(launch, [&](auto scores) TK_INLINE_LAMBDA {
      // No call with a bias is plain.
      if constexpr (decltype(scores)::value != Scores::kPlain) {
        Consumer<T, kChunks, decltype(scores)::value> consumer(launch, shared, warp);
        for (unsigned i = blockIdx.x; i < tiles; i += gridDim.x) consumer.run(tiling.tile(i));
      }
    });
  }
}

}  // namespace sm90::bias

template <class T>
void bias_gradient_sm90(const AttentionProblem& p, const AttentionGradients& g,
                        const Context& context) {
  using namespace sm90::bias;
  const BiasTiling tiling(g.bias, kSide, kSide);
  const int tiles = gpu::checked_blocks(tiling.count());
  const AttentionLaunch launch(p, Tiling(p, Owns::kKeys, kSide, 1), g);
  Maps maps;
  for (int side = 0; side < 2; ++side) {
    for (int t = 0; t < 2; ++t) maps.of[side][t] = sm90::side_map(launch, side == 1, t, kSide);
  }
  launch_blocks(p.widest() <= 64 ? kernel<T, 1> : kernel<T, 2>,
                lesser(tiles, context.multiprocessors), kConsumers + 128, sizeof(Storage), context,
                launch, maps, tiling, tiles);
}

}  // namespace torchkeel::cuda

// Forward attention, batch prefill and split-KV decoding, on CK's pipeline that keeps the queries
// in registers and passes keys and values through shared memory.
//
// Each of a block's four waves owns 32 rows, or 16 when decoding. The blocks come from Tiling,
// because CK's own kernels need the longest sequence's length on the host.
#pragma once

#include "gpu/attention/rows.h"
#include "rocm/attention/mask.cuh"
#include "rocm/context.h"

namespace torchkeel::rocm {
namespace forward {

template <Family kFamily, class T, int kHead>
struct Tile {
  using Element = CkType<T>;
  static constexpr int kWaveRows = kFamily == Family::kDecode ? 16 : 32, kRows = 4 * kWaveRows;
  static constexpr int kKeys = 64, kDepth = 32;

  using Waves = ck::sequence<4, 1, 1>;
  using Instruction = ck::sequence<kWaveRows, kWaveRows, 16>;
  using Shape = ck::TileFmhaShape<ck::sequence<kRows, kKeys, kDepth, kHead, kDepth, kHead>, Waves,
                                  Instruction, Waves, Instruction, /*IsVLayoutRowMajor=*/true>;
  using Pipeline = ck::BlockFmhaPipelineQRKSVS<ck::BlockFmhaPipelineProblem<
      /*Q, K, V*/ Element, Element, Element, /*scores, softmax*/ float, float, /*bias*/ Element,
      /*random bits*/ uint8_t, /*lse*/ float, /*weights*/ Element, /*sums*/ float, /*out*/ Element,
      Shape, /*kIsGroupMode=*/false, ck::StandardAttention, CkMask, CkTraits<true>>>;
};

// The pipeline passes these to the mask's wrapper, which ignores them.
struct NoIndices {
  uint32_t batch_idx, qo_head_idx, kv_head_idx;
};

template <Family kFamily, class T, int kHead>
__global__ void __launch_bounds__(kThreads, kHead <= 128 ? 2 : 1)
    ck_kernel(const AttentionProblem p, const Tiling tiling, float factor, float one,
              const Partials<float> partials) {
  using Sizes = Tile<kFamily, T, kHead>;
  using Element = typename Sizes::Element;
  constexpr int kRows = Sizes::kRows, kKeys = Sizes::kKeys, kDepth = Sizes::kDepth;
  alignas(16) __shared__ char shared[Sizes::Pipeline::GetSmemSize()];

  const ForwardArguments block{p, tiling.work(p, blockIdx.x)};
  if (block.w.rows <= 0) return;
  const bool partial = kFamily == Family::kDecode && partials.out != nullptr;
  const auto q = window<Element, Order::kRowCol, kRows, kHead>(block.like_q(p.q));
  const auto k = window<Element, Order::kRowCol, kKeys, kDepth>(block.like_k<kFamily>(p.k));
  const auto v = window<Element, Order::kColRow, kHead, kDepth>(block.like_k<kFamily>(p.v));
  // A split's log-sum-exp stands for its peak.
  const FoldedRows totals = partial ? block.like_lse(partials.softmax, 1, sizeof(RowSoftmax<float>))
                                    : block.like_lse(p.lse, 1, sizeof(float));
  if (const int r = threadIdx.x; partial && r < block.w.rows) {
    reinterpret_cast<RowSoftmax<float>*>(totals.at(r))->log_sum = 0;
  }
  auto lse = window<float, Order::kRow, kRows>(totals);
  auto rebase = [by = partial ? float(kLog2E) / factor : 1.0f](float x) { return x * by; };
  // CK would scale a score in the multiply-add that subtracts its peak, which overflows if that is
  // large. So it gets scaled scores, and a scale of 1 that the compiler can't see through.
  auto scaled = [factor](float x) { return x * factor; };
  auto absent = no_window<kRows, kKeys>();
  const CkMask mask{block.mask()};
  const ck::identity same;
  ck::NullBlockDropout no_dropout;
  const auto sums = typename Sizes::Pipeline{}(
      q, same, k, same, v, same, /*bias*/ absent, same, /*random bits*/ absent, lse, rebase, scaled,
      same, same, mask, ck::EmptyPositionEncoding<float>{}, one, ck::StandardAttention{},
      ck::StandardAttentionParams<CkMask>(mask, one), NoIndices{}, shared, no_dropout);
  if constexpr (kFamily == Family::kDecode) {
    if (partial) {
      const int bytes = p.head_size * sizeof(float);
      return store<float, kRows, kHead>(block.like_lse(partials.out, p.head_size, bytes), sums);
    }
  }
  store<Element, kRows, kHead>(block.like_q(p.out), sums);
}

}  // namespace forward

// Says whether a log-sum-exp has stood for a softmax.
template <Family kFamily, class T, int kHead>
bool attention_ck(const AttentionProblem& p, const Context& context) {
  using Sizes = forward::Tile<kFamily, T, kHead>;
  constexpr bool kDecodes = kFamily == Family::kDecode;
  const int tiles = Tiling(p, Owns::kQueries, Sizes::kRows, p.group()).count();
  const int splits =
      kDecodes ? choose_splits(p, tiles, 2 * context.multiprocessors, 2 * Sizes::kKeys) : 1;
  const Tiling tiling(p, Owns::kQueries, Sizes::kRows, p.group(), splits, Sizes::kKeys);
  const Partials<float> partials = gpu::allocate_partials<float>(p, splits, context);
  gpu::launch_kernel(forward::ck_kernel<kFamily, T, kHead>, tiling.count(), kThreads, 0, context, p,
                     tiling, Scoring<float>(p.scores).factor, 1.0f, partials);
  if constexpr (kDecodes) {
    if (splits > 1) gpu::merge_splits(p, partials, splits, context);
  }
  return splits > 1 || p.softmax != nullptr;
}

}  // namespace torchkeel::rocm

// Backward attention on CK's pipeline that keeps a tile of keys and values in registers, and
// streams 16 queries at a time past them. BackwardPlan says how blocks share the work.
//
// CK's own kernel either adds to q's gradient from many blocks at once, in no fixed order, or keeps
// a copy of that gradient for every tile of keys.
#pragma once

#include "gpu/convert.cuh"
#include "gpu/linalg/staging.cuh"
#include "rocm/attention/mask.cuh"
#include "rocm/context.h"

namespace torchkeel::rocm {
namespace backward {

template <class T, int kHead>
struct Tile {
  using Element = CkType<T>;
  static constexpr int kQueries = kHead <= 64 ? 32 : 16, kKeys = kHead <= 128 ? 128 : 64;

  // The five products give the scores, dV, the weights' gradient, dK and dQ.
  using Across = ck::sequence<1, 4, 1>;
  using Down = ck::sequence<4, 1, 1>;
  using Deep = ck::sequence<16, 16, 32>;
  using Shallow = ck::sequence<16, 16, 16>;
  using Shape = ck::TileFmhaBwdShape<
      ck::sequence<kQueries, kKeys, kHead, kQueries, kHead, kQueries, 32, kHead, kHead>, Across,
      Deep, Down, Shallow, Across, Deep, Down, Shallow, Across, Deep>;
  using NoDropout = ck::BlockDropoutBwd<false, false, false>;
  using Pipeline = ck::BlockFmhaBwdDQDKDVPipelineKRKTRVR<ck::BlockFmhaBwdPipelineProblem<
      /*Q, K, V, operands*/ Element, Element, Element, Element, /*lse, sums, delta*/ float, float,
      float, /*bias*/ Element, /*random bits*/ uint8_t, /*out and the five gradients*/ Element,
      Element, Element, Element, Element, Element, Shape, /*kIsGroupMode=*/false,
      /*stores dQ rather than adds=*/false, CkMask, NoDropout, CkTraits<false>>>;
};

template <class T, int kHead>
__global__ void __launch_bounds__(kThreads, 1)
    ck_kernel(const AttentionProblem p, const AttentionGradients g, const BackwardPlan plan,
              const Scoring<float> scoring) {
  using Sizes = Tile<T, kHead>;
  using Element = typename Sizes::Element;
  constexpr int kQueries = Sizes::kQueries, kKeys = Sizes::kKeys;
  alignas(16) __shared__ char shared[Sizes::Pipeline::GetSmemSize()];

  const auto* statistics = static_cast<const RowStatistics<float>*>(g.statistics);
  const int split = blockIdx.x % plan.splits, rest = blockIdx.x / plan.splits;
  const int head = rest % p.heads;
  const Sequence s = p.sequence(rest / p.heads);
  for (int key = split * kKeys; key < s.k.length; key += plan.splits * kKeys) {
    const BackwardArguments tile{p, s, head, key, lesser(kKeys, s.k.length - key)};
    auto queries = [&](const Heads& tensor) {
      return window<Element, Order::kRowCol, kQueries, kHead>(tile.like_q(tensor));
    };
    auto keys = [&](const Heads& tensor) {
      return window<Element, Order::kRowCol, kKeys, kHead>(tile.like_k(tensor));
    };
    const auto lse = window<float, Order::kRow, kQueries>(tile.like_lse(p.lse, sizeof(float)));
    const auto delta = window<float, Order::kRow, kQueries>(
        tile.like_lse(&statistics->delta, sizeof(*statistics)));
    const auto dq =
        window<float, Order::kRowCol, kQueries, kHead>(tile.like_q(plan.q.share(split)));
    const auto absent = no_window<kQueries, kKeys>();
    typename Sizes::NoDropout no_dropout;
    const auto [dk, dv] = typename Sizes::Pipeline{}(
        queries(p.q), keys(p.k), keys(p.v), /*bias*/ absent, /*random bits*/ absent, queries(g.out),
        lse, delta, dq, /*the bias's gradient*/ absent,
        CkMask{tile.mask(), tile.query_begin(), tile.query_end()},
        ck::EmptyPositionEncoding<float>{}, scoring.scale, scoring.factor, scoring.boost,
        scoring.scale, shared, no_dropout);
    if (p.group() == 1) {
      store<Element, kKeys, kHead>(tile.like_k(g.k), dk);
      store<Element, kKeys, kHead>(tile.like_k(g.v), dv);
    } else {
      store<float, kKeys, kHead>(tile.like_k(plan.k.share(head % p.group())), dk);
      store<float, kKeys, kHead>(tile.like_k(plan.v.share(head % p.group())), dv);
    }
    __syncthreads();
  }
}

// For each four elements of a gradient.
template <class T>
struct AddShares {
  Shares from;
  Heads to;
  int rows, heads, quads;

  __device__ void operator()(int64_t index) const {
    const int64_t line = index / quads, token = line / heads, item = token / rows;
    const int quad = index - line * quads, head = line - token * heads, row = token - item * rows;
    float sums[4] = {};
    for (int share = 0; share < from.count; ++share) {
      const auto terms =
          reinterpret_cast<const gpu::Pack<float, 4>*>(from.share(share).at(item, row, head))[quad];
      for (int i = 0; i < 4; ++i) sums[i] += terms.at[i];
    }
    gpu::Pack<T, 4> result;
    for (int i = 0; i < 4; ++i) result.at[i] = gpu::narrow<T>(sums[i]);
    reinterpret_cast<gpu::Pack<T, 4>*>(to.at(item, row, head))[quad] = result;
  }
};

}  // namespace backward

template <class T, int kHead>
void attention_backward_ck(const AttentionProblem& p, const AttentionGradients& g,
                           const Context& context) {
  BackwardPlan plan(p, backward::Tile<T, kHead>::kKeys, context.multiprocessors);
  const int blocks = gpu::checked_blocks(plan.blocks(p));
  const int64_t items = p.q_starts ? 1 : p.batch;
  plan.q.first.data = context.zeroed<char>(plan.q.step * plan.splits);
  if (p.group() > 1) {
    plan.k.first.data = context.allocator.get<char>(items * plan.k.first.item);
    plan.v.first.data = context.allocator.get<char>(items * plan.v.first.item);
  }
  gpu::launch_kernel(backward::ck_kernel<T, kHead>, blocks, kThreads, 0, context, p, g, plan,
                     Scoring<float>(p.scores));
  auto add = [&](const Shares& from, const Heads& to, int rows, int heads) {
    const int quads = p.head_size / 4;
    gpu::for_each(items * rows * heads * quads, context,
                  backward::AddShares<T>{from, to, rows, heads, quads});
  };
  add(plan.q, g.q, p.q_rows, p.heads);
  if (p.group() == 1) return;
  add(plan.k, g.k, p.k_rows, p.kv_heads);
  add(plan.v, g.v, p.k_rows, p.kv_heads);
}

}  // namespace torchkeel::rocm

#include "cuda/attention/splits.h"

#include "common/attention/families.h"
#include "gpu/attention/guard.cuh"
#include "gpu/attention/rows.h"
#include "gpu/attention/scores.cuh"
#include "gpu/early_launch.cuh"

namespace torchkeel::cuda {
namespace {

// A plan has a thread for each part.
constexpr int kMostParts = 1024;
constexpr int kMergeWarps = gpu::faults::kThreads / 32, kMergeCols = 128;

// The most Works that a plan adds. Twice as many are splits. A kernel may have a block for each,
// and those that find none can delay its end.
int most_added(int tiles, int workers) { return (4 * tiles <= workers ? 1 : 4) * workers; }

struct Demand {
  int tiles, keys;
  int rows;  // of a tile

  __device__ int splits(int most_keys) const { return greater(ceil_div(keys, most_keys), 1); }
};

__device__ float warp_sum(float value) {
  for (int mask = 1; mask < 32; mask *= 2) value += gpu::exchange(value, mask);
  return value;
}

template <class T>
__device__ T warp_most(T value) {
  for (int mask = 1; mask < 32; mask *= 2) value = greater(value, gpu::exchange(value, mask));
  return value;
}

// How long the call takes if no Work has more than `most_keys`, in the time of a key. Called by a
// whole warp.
__device__ float estimate(const Demand* demands, int parts, int most_keys, int workers, int room) {
  constexpr int kStart = 96;
  float works = 0, added = 0, total = 0, longest = 0;
  for (int part = threadIdx.x % 32; part < parts; part += 32) {
    const Demand d = demands[part];
    const int splits = d.splits(most_keys);
    // A split's row is written and read again in float32, which is the traffic of two keys.
    const float each = float(d.keys) / splits + kStart + (splits > 1 ? 2 * d.rows : 0);
    works += d.tiles * splits, added += d.tiles * (splits - 1), total += d.tiles * splits * each;
    longest = fmaxf(longest, each);
  }
  works = warp_sum(works), added = warp_sum(added), total = warp_sum(total);
  longest = warp_most(longest);
  if (added > room) return kInfinity<float>;
  return fminf(ceilf(works / workers) * longest, fmaxf(total / workers, longest) + longest / 2);
}

// In the first block, each warp tries one number of splits for the longest sequence, and the plan
// takes the best. Each other block fills one of the `faults`.
__global__ void __launch_bounds__(kMostParts)
    plan_kernel(const AttentionProblem p, const Tiling tiling, const Workers workers, int room,
                const EvenPlan even, Share* plan, Faults faults) {
  __shared__ Demand demands[kMostParts];
  __shared__ float times[32];
  __shared__ int longest[32];
  __shared__ int3 totals[32];
  gpu::admit_successor();
  if (blockIdx.x > 0) {
    const int index = blockIdx.x - 1;
    const bool is_plain = tiling.is_simple() && !p.pages;
    const bool is_bad =
        is_plain ? has_bad_end(p, index, p.appended) : gpu::faults::finds(p, index, kMostParts);
    if (threadIdx.x == 0) faults.found[index] = is_bad;
    return;
  }
  const int part = threadIdx.x, lane = part % 32, warp = part / 32, parts = p.parts();
  Demand own{};
  int rows = 0;
  if (part < parts) {
    const Sequence s = tiling.is_simple() ? p.simple_sequence(part) : p.sequence(part);
    const Band band = p.keys_seen(s);
    const int tiles = tiling.first_tile(p, part + 1) - tiling.first_tile(p, part);
    rows = s.q.length * p.heads;
    own = {greater(tiles, 0) * tiling.heads(), rows > 0 ? band.length - band.first(0) : 0,
           lesser(s.q.length * workers.fold, workers.rows)};
  }
  if (even.holds(p)) {
    if (part <= parts) plan[part] = even.share(p, part);
    return;
  }
  demands[part] = own;
  if (const int keys = warp_most(own.keys); lane == 0) longest[warp] = keys;
  __syncthreads();

  const int of_all = warp_most(longest[lane]);
  auto most_keys = [&](int trial) {
    const int splits = trial < 16 ? trial + 1 : 16 + (trial - 15) * (kMostSplits - 16) / 16;
    return greater(ceil_div(of_all, splits), workers.least_keys);
  };
  if (const float time = estimate(demands, parts, most_keys(warp), workers.count, room); lane == 0)
    times[warp] = time;
  __syncthreads();
  if (32 * warp > parts) return;

  const int best = __ffs(__ballot_sync(~0u, -times[lane] == warp_most(-times[lane]))) - 1;
  const int splits = own.splits(most_keys(best)), merged = splits > 1 ? rows : 0;
  const int3 mine{own.tiles * splits, merged, merged * splits};
  int3 sum = mine;
  auto add = [&](bool counts, int3 more) {
    if (counts) sum.x += more.x, sum.y += more.y, sum.z += more.z;
  };
  for (int by = 1; by < 32; by *= 2) {
    add(lane >= by, {__shfl_up_sync(~0u, sum.x, by), __shfl_up_sync(~0u, sum.y, by),
                     __shfl_up_sync(~0u, sum.z, by)});
  }
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
  if (part > parts) return;
  for (int i = 0; i < warp; ++i) add(true, totals[i]);
  plan[part] = {sum.x - mine.x, sum.y - mine.y, sum.z - mine.z, part < parts ? splits : 0};
}

// A warp merges kMergeCols of a row. Unlike gpu::merge_splits, it learns which rows there are only
// on the device. Early splits have left L2 by now, so it asks for kAtOnce at a time.
template <int kAtOnce>
__global__ void __launch_bounds__(32 * kMergeWarps, 32 / kAtOnce)
    merge_kernel(const AttentionProblem p, const Share* plan, const Partials<float> partials,
                 float factor, const Faults faults) {
  using Four = gpu::Pack<float, 4>;
  const int lane = threadIdx.x % 32, col = blockIdx.y * kMergeCols + 4 * lane;
  // The plan was finished before the kernel that this follows let it start.
  const int count = plan[p.parts()].first_row;
  for (int row = blockIdx.x * kMergeWarps + threadIdx.x / 32; row < count;
       row += gridDim.x * kMergeWarps) {
    const int part = find_share(plan, p.parts(), &Share::first_row, row);
    if (faults.has(part) || (p.q_starts && faults.has(0))) continue;
    const Share share = plan[part];
    const Sequence s = p.sequence(part);
    const int within = row - share.first_row, stride = s.q.length * p.heads;
    const int head = within / s.q.length, position = within % s.q.length;
    char* const to = row_at(p.out, s.q, position, head) + col * size_of(p.dtype);
    const int64_t index = p.lse_index(s, position, head);

    gpu::await_predecessor();
    gpu::OnlineSoftmax<float, gpu::ExactMath<float>> softmax;
    Four sums{};
#pragma unroll 1
    for (int done = 0; done < share.splits; done += kAtOnce) {
      const int first = share.first_partial + within + done * stride,
                left = lesser(share.splits - done, kAtOnce);
      const RowSoftmax<float> own = partials.softmax[first + lesser(lane, left - 1) * stride];
      const float* from = partials.out + int64_t{first} * p.value_size + col;
      Four pieces[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, from += int64_t{stride} * p.value_size) {
        if (i < left && col < p.value_size) pieces[i] = *reinterpret_cast<const Four*>(from);
      }
      const float correction = softmax.raise(warp_most(own.peak), factor);
      const float weight = lane < left ? softmax.weight(own, factor) : 0;
      softmax.sum += warp_sum(weight);
      for (float& sum : sums.at) sum *= correction;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float its = __shfl_sync(~0u, weight, i);
        for (int j = 0; j < 4; ++j) sums.at[j] += its * pieces[i].at[j];
      }
    }
    for (float& sum : sums.at) sum *= softmax.normaliser();
    if (col == 0) write_softmax(p, factor, index, softmax.result());
    if (col >= p.value_size) continue;
    auto write = [&](auto type) TK_INLINE_LAMBDA {
      gpu::Pack<decltype(type), 4> narrow;
      for (int j = 0; j < 4; ++j) narrow.at[j] = gpu::narrow<decltype(type)>(sums.at[j]);
      *reinterpret_cast<decltype(narrow)*>(to) = narrow;
    };
    p.dtype == DType::kFp32 ? write(0.0f) : p.dtype == DType::kFp16 ? write(fp16{}) : write(bf16{});
  }
  for (int part = blockIdx.x; blockIdx.y == 0 && part < faults.count; part += gridDim.x) {
    if (faults.has(part)) gpu::await_predecessor(), gpu::faults::spoil_outputs(p, part);
  }
  gpu::await_predecessor();
}

// Sequences of one length need only enough splits to fill their last wave.
int for_equal_lengths(const AttentionProblem& p, int tiles, const Workers& workers) {
  const int many = choose_splits(p, tiles, workers.count, workers.least_keys);
  for (int splits = 1; splits < many && 2 * tiles > workers.count; ++splits) {
    const int64_t works = int64_t{tiles} * splits;
    if (works >= 0.9 * round_up(works, workers.count)) return splits;
  }
  return many;
}

int choose(const AttentionProblem& p, const Workers& workers, int wanted) {
  if constexpr (!keel::receipt::has_family(family_name(Family::kDecode))) return 1;
  if (wanted > 0) return wanted;
  if (mean_keys(p) <= 4 * workers.least_keys) return 1;
  const int tiles = Tiling(p, Owns::kQueries, workers.rows, workers.fold).count();
  if (!(p.cache_ends || p.cache_begins || p.q_starts)) return for_equal_lengths(p, tiles, workers);
  if (p.batch > 2 && p.parts() < kMostParts && tiles <= 32 * workers.count) return 0;
  return choose_splits(p, tiles, workers.count, workers.least_keys);
}

}  // namespace

Splits::Splits(const AttentionProblem& p, const Workers& workers, int wanted,
               const Context& context)
    : count_(choose(p, workers, wanted)),
      tiling(p, Owns::kQueries, workers.rows, workers.fold, greater(count_, 1), workers.step),
      works(tiling.count()) {
  if (count_ > 0) {
    partials = gpu::allocate_partials<float>(p, count_, context);
    return;
  }
  if (p.is_simple()) {
    const int splits = for_equal_lengths(p, works, workers);
    even = {splits, splits * workers.least_keys, workers.count, works / p.batch * splits};
  }
  const int room = most_added(works, workers.count);
  works += room;
  const int64_t tile_rows = lesser(workers.rows, int64_t{p.q_rows} * workers.fold);
  const int64_t rows = 2 * room * tile_rows;
  float* const memory =
      context.allocator.get<float>(rows * (p.value_size + 2) + 5 * (p.parts() + 1));
  partials = {memory, reinterpret_cast<RowSoftmax<float>*>(memory + rows * p.value_size)};
  plan = reinterpret_cast<Share*>(partials.softmax + rows);
  faults_ = {reinterpret_cast<int*>(plan + p.parts() + 1),
             workers.guard || may_have_bad_lengths(p) ? 0 : gpu::faults::blocks_for(p)};
  gpu::launch_kernel(plan_kernel, 1 + faults_.count, kMostParts, 0, context, p, tiling, workers,
                     room, even, plan, faults_);
}

gpu::Served Splits::merge(const AttentionProblem& p, const Context& context) const {
  if constexpr (keel::receipt::has_family(family_name(Family::kDecode))) {
    if (count_ > 1) gpu::merge_splits(p, partials, count_, context);
  }
  if (count_ > 0) return gpu::Served::kYes;
  const int blocks = lesser(ceil_div(p.lse_count(), kMergeWarps), 4 * context.multiprocessors);
  const dim3 grid(blocks, ceil_div(p.value_size, kMergeCols));
  // The first has so many registers that only two of its blocks run at once.
  const auto kernel =
      int(grid.x * grid.y) <= 2 * context.multiprocessors ? merge_kernel<16> : merge_kernel<8>;
  gpu::launch_early(kernel, grid, 32 * kMergeWarps, 0, context, p, static_cast<const Share*>(plan),
                    partials, Scoring<float>(p.scores).factor, faults_);
  return faults_.count > 0 ? gpu::Served::kAndGuarded : gpu::Served::kYes;
}

}  // namespace torchkeel::cuda

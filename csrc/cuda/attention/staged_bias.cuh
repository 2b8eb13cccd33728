// A bias of 16 bits whose keys are adjacent, on its way through a warp's own piece of shared
// memory. Loads of single numbers would take several times as long as the step that needs them.
//
// A query's part of a block may start anywhere, so the copy takes the aligned 16 bytes around it.
#pragma once

#include "cuda/attention/pairs.cuh"

namespace torchkeel::cuda {

// For a warp's 16 rows, which are of one head, and a block's 2 kCount columns.
template <class T, Owns kOwns, int kCount>
struct BiasStage {
  static constexpr bool kKeys = kOwns == Owns::kKeys;
  static constexpr int kQueries = kKeys ? 2 * kCount : 16,
                       kPieces = (kKeys ? 16 : 2 * kCount) / 8 + 1;
  static constexpr int kPitch = 16 * kPieces, kBytes = kQueries * kPitch;

  const AttentionProblem& p;
  const Work& w;
  char* const memory;
  const int row;  // the warp's first, in its sequence

  __device__ __forceinline__ bool serves() const {
    return sizeof(T) == 2 && p.scores.bias.key == 2;
  }

  // Four lanes take a query. Queries that lie 8 apart are aligned alike.
  __device__ __forceinline__ void fetch(const Block& block) const {
    const int lane = fresh_lane(), stride = p.scores.bias.query;
    const int queries = w.s.q.length - (kKeys ? block.first : row) - lane / 4;
    const int keys = w.s.k.length - (kKeys ? row : block.first);
    const char* from = corner_of(block) + int64_t{lane / 4} * stride;
    // In bytes from the first piece's start: where the keys start, and where the sequence's end.
    const int begin = reinterpret_cast<uintptr_t>(from) % 16, end = begin + 2 * keys;
    const int whole = lesser(end - 15, begin + kPitch - 16) - lane % 4 * 16;
    char* const to = memory + lane / 4 * kPitch;
    from -= begin;
#pragma unroll
    for (int query = 0; query < kQueries; query += 8) {
#pragma unroll
      for (int offset = 0; offset < kPitch; offset += 64) {
        if (query < queries && offset < whole) {
          copy_async(shared_address(to) + lane % 4 * 16 + query * kPitch + offset,
                     from + lane % 4 * 16 + int64_t{query} * stride + offset, 16);
        }
      }
    }
    commit_copies();
    // A last piece that is not whole could reach past the tensor.
    if (keys > kPitch / 2) return;
#pragma unroll 1
    for (int query = 0; query < lesser(queries, kQueries); query += 8) {
      for (int at = greater(end & ~15, begin) + lane % 4 * 2; at < lesser(end, kPitch); at += 8) {
        *reinterpret_cast<T*>(to + query * kPitch + at) =
            *reinterpret_cast<const T*>(from + int64_t{query} * stride + at);
      }
    }
  }

  // Once the copies have arrived, and the warp knows it. Pairs that don't exist get any number.
  __device__ __forceinline__ void add(const Block& block, float* x, float gain) const {
    const uint32_t corner = reinterpret_cast<uintptr_t>(corner_of(block)),
                   stride = p.scores.bias.query;
    const int lane = fresh_lane();
    if (sizeof(T) == 2 && (corner | stride) % 16 == 0) {
      const uint32_t own =
          shared_address(memory) + (kKeys ? (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16
                                          : lane % 16 * kPitch + lane / 16 * 16);
#pragma unroll
      for (int e = 0; e < kCount; e += 8) {
        uint32_t pairs[4];
        load_matrices<kKeys>(pairs, own + e / 8 * (kKeys ? 16 * kPitch : 32));
#pragma unroll
        for (int i = 0; i < 8; ++i)
          x[e + i] = fmaf(x[e + i], gain, half_of<T>(pairs[i / 2], i % 2));
      }
      return;
    }
    auto start = [&](int query, int key) TK_INLINE_LAMBDA {
      return memory + query * kPitch + (corner + query * stride) % 16 + 2 * key;
    };
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const char* const from =
          kKeys ? start(lane % 4 * 2 + e % 2, lane / 4) + e / 4 * 8 * kPitch + 16 * row_of(e)
                : start(lane / 4, lane % 4 * 2) + row_of(e) * 8 * kPitch + 2 * col_of(e);
      x[e] = fmaf(x[e], gain, gpu::widen(*reinterpret_cast<const T*>(from)));
    }
  }

  __device__ __forceinline__ const char* corner_of(const Block& block) const {
    return p.scores.bias.at(w.s.index, block.head, kKeys ? block.first : row,
                            kKeys ? row : block.first);
  }
};

// Like BlockPairs, for a bias of float32 or one that a BiasStage serves. The latter must have been
// fetched, and the `next` block's is then.
template <class T, Owns kOwns, int kCount, class Blocks>
struct StagedPairs : BlockPairs<T, kOwns, kCount> {
  const BiasStage<T, kOwns, kCount>& stage;
  const Blocks& next;

  __device__ __forceinline__ StagedPairs(const BiasStage<T, kOwns, kCount>& stage,
                                         const OwnRows& rows, const Block& block, bool is_cut,
                                         const Blocks& next)
      : BlockPairs<T, kOwns, kCount>(stage.p, rows, stage.w, block, is_cut),
        stage(stage),
        next(next) {}

  __device__ __forceinline__ void add_bias(float* x, float gain) const {
    if (stage.serves()) {
      wait_copies<0>();
      __syncwarp();
      stage.add(this->direct.block, x, gain);
      __syncwarp();
      if (next.more()) stage.fetch(*next);
    } else if (stage.p.scores.bias) {
      this->direct.template add<float>(x, gain);
    }
  }
};

}  // namespace torchkeel::cuda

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

  __device__ __forceinline__ void fetch(const Block& block) const {
    const int queries = w.s.q.length - (kKeys ? block.first : row);
    const int keys = lesser(w.s.k.length - (kKeys ? row : block.first), 8 * (kPieces - 1));
    const char* const corner = corner_of(block);
    const int lane = fresh_lane();
#pragma unroll
    for (int first = 0; first < kQueries * kPieces; first += 32) {
      const int i = first + lane, query = i / kPieces, offset = i % kPieces * 16;
      const char* const from = corner + int64_t{query} * int(p.scores.bias.query);
      const int before = reinterpret_cast<uintptr_t>(from) % 16, bytes = before + 2 * keys - offset;
      if (i < kQueries * kPieces && query < queries && keys > 0 && bytes > 0) {
        copy_async(shared_address(memory) + 16 * i, from - before + offset, lesser(bytes, 16));
      }
    }
    commit_copies();
  }

  // Once the copies have arrived, and the warp knows it. Pairs that don't exist get any number.
  __device__ __forceinline__ void add(const Block& block, float* x) const {
    const uint32_t corner = reinterpret_cast<uintptr_t>(corner_of(block));
    const int lane = fresh_lane(), own = lane / 4, other = lane % 4 * 2;
    // Queries that lie 8 apart are aligned alike.
    auto start = [&](int query, int key) TK_INLINE_LAMBDA {
      return memory + query * kPitch + (corner + query * uint32_t(p.scores.bias.query)) % 16 +
             2 * key;
    };
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const char* const from = kKeys
                                   ? start(other + e % 2, own) + e / 4 * 8 * kPitch + 16 * row_of(e)
                                   : start(own, other) + row_of(e) * 8 * kPitch + 2 * col_of(e);
      x[e] += gpu::widen(*reinterpret_cast<const T*>(from));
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

  __device__ __forceinline__ void add_bias(float* x) const {
    if (stage.serves()) {
      wait_copies<0>();
      __syncwarp();
      stage.add(this->direct.block, x);
      __syncwarp();
      if (next.more()) stage.fetch(*next);
    } else if (stage.p.scores.bias) {
      this->direct.template add<float>(x);
    }
  }
};

}  // namespace torchkeel::cuda

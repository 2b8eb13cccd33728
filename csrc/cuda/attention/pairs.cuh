// A mask and a bias, for scores in the registers of the tensor cores. Each struct here has
// `add_bias` and `hide`, for one block.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda {

struct NoPairs {
  template <class... Unused>
  __device__ __forceinline__ explicit NoPairs(const Unused&...) {}
  __device__ __forceinline__ void add_bias(float*) {}
  __device__ __forceinline__ void hide(float*, float) const {}
};

// Reads each pair where it lies, whatever its type. For decoding, which has few.
template <int kCount>
struct LoosePairs {
  const AttentionProblem& p;
  const OwnRows& rows;
  const Work& w;
  int first;

  __device__ __forceinline__ void add_bias(float* x) const {
    if (!p.scores.bias) return;
    for_each([&](int e, int head, int query, int key) TK_INLINE_LAMBDA {
      x[e] += gpu::load_as<float>(p.scores.bias_dtype,
                                  p.scores.bias.at(w.s.index, head, query, key), 0);
    });
  }

  __device__ __forceinline__ void hide(float* x, float value) const {
    if (!p.mask) return;
    for_each([&](int e, int head, int query, int key) TK_INLINE_LAMBDA {
      if (!p.mask.sees(w.s.index, head, query, key)) x[e] = value;
    });
  }

  template <class F>
  __device__ __forceinline__ void for_each(F f) const {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const int r = row_of(e);
      f(e, rows.head[r], lesser(rows.position[r], w.s.q.length - 1),
        lesser(first + first_col() + col_of(e), w.end - 1));
    }
  }
};

// For a block mask. Make it before waiting for the scores, since it starts the loads of the mask's
// bits, and with kEarly those of the bias. A block of keys must not cross a square of the mask.
template <class T, Owns kOwns, int kCount, bool kEarly = false>
class BlockPairs {
  static constexpr bool kKeys = kOwns == Owns::kKeys;
  static constexpr int kWords = ceil_div(kCount, 16);

 public:
  __device__ __forceinline__ BlockPairs(const AttentionProblem& p, const OwnRows& rows,
                                        const Work& w, const Block& block, bool is_cut)
      : p_(p), rows_(rows), w_(w), block_(block), is_cut_(is_cut) {
    if (is_cut) load_words();
    if (kEarly && has_narrow_bias()) load_narrow_bias();
  }

  __device__ __forceinline__ void add_bias(float* x) {
    if (has_narrow_bias()) {
      if (!kEarly) load_narrow_bias();
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if constexpr (sizeof(T) == 2) x[e] += gpu::widen(T{uint16_t(bias_[e / 2] >> e % 2 * 16)});
      }
    } else if (p_.scores.bias) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) x[e] += __ldg(bias_of<float>(e));
    }
  }

  __device__ __forceinline__ void hide(float* x, float value) const {
    if (!is_cut_) return;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const int col = col_of(e);
      if constexpr (kKeys) {
        if (row_of(e) != 0) continue;
        const uint32_t bits = __shfl_sync(~0u, words_[0][col / 32], col % 32 + first_col()) >>
                              rows_.position[0] % 32u;
        if ((bits & 1) == 0) x[e] = value;
        if ((bits & 1 << 8) == 0) x[e + 2] = value;
      } else {
        const int shift = first_col() + (kCount < 16 ? block_.first % 32 : 0);
        if ((words_[row_of(e)][col / 32] >> shift & 1u << col % 32) == 0) x[e] = value;
      }
    }
  }

 private:
  __device__ __forceinline__ int own(int r) const {
    return lesser(rows_.position[r], (kKeys ? w_.s.k : w_.s.q).length - 1);
  }
  __device__ __forceinline__ int streamed(int col) const {
    return lesser(block_.first + col, w_.end - 1);
  }

  // A query's words have a bit for each key. So where rows are keys, a lane loads for one column of
  // every 32 the word that has all of the warp's rows.
  __device__ __forceinline__ void load_words() {
#pragma unroll
    for (int r = 0; r < (kKeys ? 1 : 2); ++r) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        words_[r][i] = __ldg(
            kKeys ? &p_.mask.word_around(w_.s.index, block_.head,
                                         streamed(32 * i + threadIdx.x % 32), own(0))
                  : &p_.mask.word_around(w_.s.index, rows_.head[r], own(r), block_.first) + i);
      }
    }
  }

  __device__ __forceinline__ bool has_narrow_bias() const {
    return sizeof(T) == 2 && p_.scores.bias && p_.scores.bias_dtype != DType::kFp32;
  }

  __device__ __forceinline__ const char* bias_line(int r) const {
    const Pairs& bias = p_.scores.bias;
    return kKeys ? bias.at(w_.s.index, block_.head, 0, own(r))
                 : bias.at(w_.s.index, rows_.head[r], own(r), 0);
  }

  template <class Element>
  __device__ __forceinline__ const Element* bias_of(int e) const {
    const int stride = kKeys ? p_.scores.bias.query : p_.scores.bias.key;
    return reinterpret_cast<const Element*>(bias_line(row_of(e)) +
                                            int64_t{streamed(first_col() + col_of(e))} * stride);
  }

  __device__ __forceinline__ void load_narrow_bias() {
    const Pairs& bias = p_.scores.bias;
    const bool has_pairs =
        !kKeys && bias.key == 2 && block_.first + 2 * kCount <= w_.s.k.length &&
        (reinterpret_cast<uintptr_t>(bias.data) | bias.item | bias.head | bias.query) % 4 == 0;
    if (has_pairs) {
#pragma unroll
      for (int e = 0; e < kCount; e += 2) {
        const char* from = bias_line(row_of(e)) + 2 * (block_.first + first_col());
        bias_[e / 2] = __ldg(reinterpret_cast<const uint32_t*>(from + 2 * col_of(e)));
      }
    } else {
#pragma unroll
      for (int e = 0; e < kCount; e += 2) {
        bias_[e / 2] =
            __byte_perm(__ldg(bias_of<uint16_t>(e)), __ldg(bias_of<uint16_t>(e + 1)), 0x5410);
      }
    }
  }

  const AttentionProblem& p_;
  const OwnRows& rows_;
  const Work& w_;
  const Block block_;
  const bool is_cut_;
  uint32_t words_[2][kWords], bias_[kCount / 2];
};

template <Form kForm, class T, Owns kOwns, int kCount, bool kEarly = false>
using PairsOf =
    std::conditional_t<kForm == Form::kPairs, BlockPairs<T, kOwns, kCount, kEarly>, NoPairs>;

}  // namespace torchkeel::cuda

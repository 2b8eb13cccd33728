// A mask and a bias, for scores in the registers of the tensor cores. Each struct here has
// `hide`, and `add_bias`, which first multiplies the scores by a gain. Both are for one block.
#pragma once

#include "cuda/attention/fragments.cuh"

namespace torchkeel::cuda {

struct NoPairs {
  static constexpr bool kHasBias = false;

  template <class... Unused>
  __device__ __forceinline__ explicit NoPairs(const Unused&...) {}
  __device__ __forceinline__ void add_bias(float*, float) const {}
  __device__ __forceinline__ void hide(float*, float) const {}
};

// Reads each pair where it lies, whatever its type. For decoding, which has few.
template <int kCount>
struct LoosePairs {
  static constexpr bool kHasBias = true;

  const AttentionProblem& p;
  const OwnRows& rows;
  const Work& w;
  int first;

  __device__ __forceinline__ void add_bias(float* x, float gain) const {
    if (!p.scores.bias) return;
    for_each([&](int e, int head, int query, int key) TK_INLINE_LAMBDA {
      x[e] = x[e] * gain + gpu::load_as<float>(p.scores.bias_dtype,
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
      f(e, rows.head[r], rows.real_position<Owns::kQueries>(w, r),
        lesser(first + first_col() + col_of(e), w.end - 1));
    }
  }
};

// The bits of a block mask. Make it before waiting for the scores, since that starts its loads. A
// block of keys must not cross a square of the mask.
template <Owns kOwns, int kCount>
class MaskBits {
  static constexpr bool kKeys = kOwns == Owns::kKeys;
  static constexpr int kWords = ceil_div(kCount, 16);

 public:
  // A query's words have a bit for each key. So where rows are keys, a lane loads for one column of
  // every 32 the word that has all of the warp's rows.
  __device__ __forceinline__ MaskBits(const AttentionProblem& p, const OwnRows& rows, const Work& w,
                                      const Block& block, bool is_cut)
      : is_cut_(is_cut),
        shift_(kKeys ? rows.position[0] % 32u
                     : first_col() + (kCount < 16 ? block.first % 32 : 0)) {
    if (!is_cut) return;
#pragma unroll
    for (int r = 0; r < (kKeys ? 1 : 2); ++r) {
      const int own = rows.real_position<kOwns>(w, r);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int query = lesser(block.first + 32 * i + int(threadIdx.x % 32), w.end - 1);
        words_[r][i] =
            __ldg(kKeys ? &p.mask.word_around(w.s.index, block.head, query, own)
                        : &p.mask.word_around(w.s.index, rows.head[r], own, block.first) + i);
      }
    }
  }

  __device__ __forceinline__ void hide(float* x, float value) const {
    if (!is_cut_) return;
    if constexpr (kKeys) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (row_of(e) != 0) continue;
        const uint32_t bits =
            __shfl_sync(~0u, words_[0][col_of(e) / 32], col_of(e) % 32 + first_col()) >> shift_;
        if ((bits & 1) == 0) x[e] = value;
        if ((bits & 1 << 8) == 0) x[e + 2] = value;
      }
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        // The thread has two bits of each byte. Gathered, they become predicates many at a time.
        uint32_t own = 0;
#pragma unroll
        for (int i = 0; i < kWords; ++i) own |= (words_[r][i] >> shift_ & 0x03030303) << 2 * i;
#pragma unroll
        for (int bit = 0; bit < 32; ++bit) {
          const int e = bit % 8 / 2 * 16 + bit / 8 * 4 + 2 * r + bit % 2;
          if (e < kCount && (own & 1u << bit) == 0) x[e] = value;
        }
      }
    }
  }

 private:
  const bool is_cut_;
  const int shift_;
  uint32_t words_[2][kWords];
};

// A bias that each thread loads for itself, whatever its strides.
template <Owns kOwns, int kCount>
struct DirectBias {
  static constexpr bool kKeys = kOwns == Owns::kKeys;

  const AttentionProblem& p;
  const OwnRows& rows;
  const Work& w;
  const Block block;

  template <class Element>
  __device__ __forceinline__ void add(float* x, float gain) const {
    const Pairs& bias = p.scores.bias;
    const char* lines[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = rows.real_position<kOwns>(w, r);
      lines[r] =
          kKeys ? bias.at(w.s.index, block.head, 0, own) : bias.at(w.s.index, rows.head[r], own, 0);
    }
    if constexpr (sizeof(Element) == 2 && !kKeys) {
      const bool in_pairs =
          bias.key == 2 && block.first + 2 * kCount <= w.s.k.length &&
          (reinterpret_cast<uintptr_t>(bias.data) | bias.item | bias.head | bias.query) % 4 == 0;
      if (in_pairs) {
#pragma unroll
        for (int e = 0; e < kCount; e += 2) {
          const auto* from = reinterpret_cast<const gpu::Pack<Element, 2>*>(
              lines[row_of(e)] + 2 * (block.first + first_col()));
          const gpu::Pack<Element, 2> pair = from[col_of(e) / 2];
          for (int i = 0; i < 2; ++i) x[e + i] = fmaf(x[e + i], gain, gpu::widen(pair.at[i]));
        }
        return;
      }
    }
    const int stride = kKeys ? bias.query : bias.key, first = block.first + fresh_lane() % 4 * 2;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const int other = lesser(first + col_of(e), w.end - 1);
      const char* const from = lines[row_of(e)] + int64_t{other} * stride;
      x[e] = fmaf(x[e], gain, gpu::widen(*reinterpret_cast<const Element*>(from)));
    }
  }
};

template <class T, Owns kOwns, int kCount>
struct BlockPairs : MaskBits<kOwns, kCount> {
  static constexpr bool kHasBias = true;

  DirectBias<kOwns, kCount> direct;

  __device__ __forceinline__ BlockPairs(const AttentionProblem& p, const OwnRows& rows,
                                        const Work& w, const Block& block, bool is_cut)
      : MaskBits<kOwns, kCount>(p, rows, w, block, is_cut), direct{p, rows, w, block} {}

  __device__ __forceinline__ void add_bias(float* x, float gain) const {
    const ScoreOptions& given = direct.p.scores;
    if (!given.bias) return;
    sizeof(T) == 4 || given.bias_dtype == DType::kFp32 ? direct.template add<float>(x, gain)
                                                       : direct.template add<T>(x, gain);
  }
};

template <Form kForm, class T, Owns kOwns, int kCount>
using PairsOf = std::conditional_t<kForm == Form::kPairs, BlockPairs<T, kOwns, kCount>, NoPairs>;

}  // namespace torchkeel::cuda

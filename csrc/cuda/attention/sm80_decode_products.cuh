// The two products of decoding, for one warp with 16 queries in its registers.
#pragma once

#include "cuda/attention/sm80_products.cuh"
#include "cuda/bytes.cuh"

namespace torchkeel::cuda::decode {

template <class Stored, int kHead, bool kBytes = sizeof(Stored) == 1>
class Products {
 public:
  using Weight = Stored;
  static constexpr int kKeys = 16;  // of a step
  using Tile = sm80::SharedTile<Stored, kKeys, kHead>;

  __device__ __forceinline__ Products(const AttentionProblem& p, const Work& w,
                                      const OwnRows& rows) {
    rows.hold(queries_[0], p.q, w.s.q, p.head_size);
  }

  __device__ __forceinline__ void multiply(float (&x)[1][kKeys / 2], Tile keys) const {
    sm80::multiply(x, queries_, keys, 0);
  }

  __device__ __forceinline__ static void accumulate(float (&sums)[1][kHead / 2],
                                                    const float (&x)[1][kKeys / 2], Tile values) {
    sm80::accumulate(sums, x, values, 0);
  }

  // The column of the output that a thread's sum is of.
  __device__ __forceinline__ static int column(int e) { return first_col() + col_of(e); }

 private:
  uint32_t queries_[1][kHead / 4];
};

// Bytes are widened to fp16, which takes the fewest instructions, after a load that treats two as
// one number. That leaves a thread four adjacent terms of a key, where mma expects two and two, so
// the queries' terms are put in that order. And it parts the even columns of values from the odd.
template <class Stored, int kHead>
class Products<Stored, kHead, true> {
 public:
  using Weight = fp16;
  static constexpr int kKeys = 32;
  using Tile = sm80::SharedTile<Stored, kKeys, kHead>;

  // A power of two brings each query to the top of fp16's range, where bf16's digits are all kept.
  __device__ __forceinline__ Products(const AttentionProblem& p, const Work& w,
                                      const OwnRows& rows) {
    const bool is_fp16 = p.dtype == DType::kFp16;
    auto widen = [&](uint32_t pair) TK_INLINE_LAMBDA {
      return is_fp16 ? __half22float2(as_halves(pair))
                     : float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const char* from = row_at(p.q, w.s.q, rows.position[r], rows.head[r]) + 4 * first_col();
#pragma unroll
      for (int col = 0; col < kHead; col += 16) {
        const bool exists = rows.exists[r] && col < p.head_size;
        const uint2 four = exists ? *reinterpret_cast<const uint2*>(from + 2 * col) : uint2{};
        queries_[col / 4 + r] = four.x, queries_[col / 4 + r + 2] = four.y;
      }
      float largest = 0;
#pragma unroll
      for (int i = r; i < kHead / 4; i += 2) {
        const float2 pair = widen(queries_[i]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      for (int mask = 1; mask < 4; mask *= 2)
        largest = fmaxf(largest, gpu::exchange(largest, mask));
      const uint32_t exponent = greater(__float_as_uint(largest) >> 23, 30u);
      const float up = __uint_as_float((2 * 127 + 14 - exponent) << 23);
      descale_[r] = __uint_as_float((exponent - 14) << 23) * p.product_descale(w.s.index, w.head);
#pragma unroll
      for (int i = r; i < kHead / 4; i += 2) {
        const float2 pair = widen(queries_[i]);
        queries_[i] = pack_pair<fp16>(pair.x * up, pair.y * up);
      }
    }
  }

  __device__ __forceinline__ void multiply(float (&x)[1][kKeys / 2], Tile keys) const {
#pragma unroll
    for (int piece = 0; piece < kHead / 16; piece += 2) {
#pragma unroll
      for (int row = 0; row < kKeys; row += 16) {
        uint32_t right[4];
        keys.load_right(right, row, piece);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mma<fp16>(x[0] + row / 2 + i / 2 * 4, queries_ + 4 * (piece + i % 2),
                    halves_of<Stored, 0, 1>(right[i]), halves_of<Stored, 2, 3>(right[i]));
        }
      }
    }
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e) x[0][e] *= descale_[row_of(e)];
  }

  __device__ __forceinline__ static void accumulate(float (&sums)[1][kHead / 2],
                                                    const float (&x)[1][kKeys / 2], Tile values) {
    uint32_t left[kKeys / 4];
    pack<fp16>(left, x[0]);
#pragma unroll
    for (int row = 0; row < kKeys; row += 16) {
#pragma unroll
      for (int piece = 0; piece < kHead / 16; piece += 2) {
        uint32_t right[4];
        values.load_terms(right, row, piece);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          float* const to = sums[0] + 8 * piece + 4 * i;
          mma<fp16>(to, left + row / 4, halves_of<Stored, 0, 2>(right[i]),
                    halves_of<Stored, 0, 2>(right[i + 1]));
          mma<fp16>(to + 4, left + row / 4, halves_of<Stored, 1, 3>(right[i]),
                    halves_of<Stored, 1, 3>(right[i + 1]));
        }
      }
    }
  }

  __device__ __forceinline__ static int column(int e) {
    return e / 8 * 16 + 2 * (first_col() + e % 2) + e / 4 % 2;
  }

 private:
  uint32_t queries_[kHead / 4];
  float descale_[2];
};

}  // namespace torchkeel::cuda::decode

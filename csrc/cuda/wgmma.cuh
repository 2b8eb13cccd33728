// Hopper's matrix products, which a warpgroup of four warps issues together and waits for later.
//
// They read tiles in shared memory that are laid out as ampere.cuh says, with their depth along the
// rows or across them.
#pragma once

#include "common/bytes.h"
#include "cuda/ampere.cuh"

namespace torchkeel::cuda {

// A batch of products lies between these two.
__device__ __forceinline__ void begin_batch() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void end_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending of this warp's batches are unfinished. All four warps must come to
// the same wait, so none may lie in a branch that a warp takes for itself.
template <int kPending>
__device__ __forceinline__ void await_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from writing an operand's registers after the batch that reads them has begun.
template <int kCount>
__device__ __forceinline__ void fence(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

// An operand of wgmma in shared memory, whose chunks have kChunkRows rows. Along the depth, its
// rows are lines (rows of A, columns of B). Across it, its rows are terms.
template <bool kAlongDepth, int kChunkRows>
struct SharedOperand {
  static constexpr int kTransposed = !kAlongDepth;
  static constexpr int kChunkBytes = kChunkRows * kChunkBytesPerRow;
  // Of a descriptor. It says that eight rows take 1024 bytes, with the swizzle of 128.
  static constexpr uint32_t kHighWord = 0x40000040;

  uint32_t low_word;

  // In a cluster, an address has the block's rank in its upper bits.
  __device__ explicit SharedOperand(const void* first)
      : low_word((shared_address(first) & 0x3ffff) >> 4 | (kAlongDepth ? 1 : kChunkBytes >> 4)
                                                              << 16) {}

  // What the low word of a descriptor needs, to be that of the 16 terms from `term` on.
  __device__ static constexpr int offset(int term) {
    return (kAlongDepth ? term / 64 * kChunkBytes + term % 64 * 2 : term * kChunkBytesPerRow) >> 4;
  }
};

namespace wgmma {

// The sums are an instruction's first operands, so those after them have numbers that depend on how
// many they are.
#define TK_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TK_NAMES_16 TK_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TK_NAMES_32 \
  TK_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TK_NAMES_40 TK_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TK_NAMES_48 TK_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TK_NAMES_64 \
  TK_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TK_NAMES_72 TK_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TK_NAMES_80 TK_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TK_NAMES_96 \
  TK_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TK_NAMES_128                                                                         \
  TK_NAMES_96                                                                                \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"                                                                                     \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, "   \
  "%126, %127"

#define TK_SUMS_8(i)                                                                          \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define TK_SUMS_16(i) TK_SUMS_8(i), TK_SUMS_8(i + 8)
#define TK_SUMS_32(i) TK_SUMS_16(i), TK_SUMS_16(i + 16)
#define TK_SUMS_40(i) TK_SUMS_32(i), TK_SUMS_8(i + 32)
#define TK_SUMS_48(i) TK_SUMS_32(i), TK_SUMS_16(i + 32)
#define TK_SUMS_64(i) TK_SUMS_32(i), TK_SUMS_32(i + 32)
#define TK_SUMS_72(i) TK_SUMS_64(i), TK_SUMS_8(i + 64)
#define TK_SUMS_96(i) TK_SUMS_64(i), TK_SUMS_32(i + 64)
#define TK_SUMS_128(i) TK_SUMS_64(i), TK_SUMS_64(i + 64)

// Descriptors are put together here, or the compiler would keep each in registers throughout a
// loop. The operands of one product have the same high word.
#define TK_DESCRIBE(name, word, offset, high) \
  "add.u32 low, %" #word ", %" #offset "; mov.b64 " name ", {low, %" #high "};"
#define TK_BEGIN(add) "{.reg .pred p; .reg .b32 low; .reg .b64 a, b; setp.ne.b32 p, %" #add ", 0;"
#define TK_PRODUCT(type, cols, count) \
  "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type " {" TK_NAMES_##count "}, "

// d (+)= a b over the 16 terms from kTerm on. `a` is a SharedOperand, or four registers.
#define TK_ISSUE(T, type, cols, count, n0, n1, n2, n3, n4, n5, n6, n7, n8)                       \
  template <int kTerm, class A, class B>                                                         \
  __device__ __forceinline__ void issue(T, float (&d)[count], A a, B b, int add) {               \
    asm volatile(TK_BEGIN(n0) TK_DESCRIBE("a", n1, n2, n7) TK_DESCRIBE("b", n3, n4, n7)          \
                     TK_PRODUCT(type, cols, count) "a, b, p, 1, 1, %" #n5 ", %" #n6 ";}"         \
                 : TK_SUMS_##count(0)                                                            \
                 : "r"(add), "r"(a.low_word), "n"(A::offset(kTerm)), "r"(b.low_word),            \
                   "n"(B::offset(kTerm)), "n"(A::kTransposed), "n"(B::kTransposed),              \
                   "n"(B::kHighWord));                                                           \
  }                                                                                              \
  template <int kTerm, class B>                                                                  \
  __device__ __forceinline__ void issue(T, float (&d)[count], const uint32_t* a, B b, int add) { \
    asm volatile(TK_BEGIN(n0) TK_DESCRIBE("b", n5, n6, n8)                                       \
                     TK_PRODUCT(type, cols, count) "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4        \
                                                   "}, b, p, 1, 1, %" #n7 ";}"                   \
                 : TK_SUMS_##count(0)                                                            \
                 : "r"(add), "r"(a[kTerm / 4]), "r"(a[kTerm / 4 + 1]), "r"(a[kTerm / 4 + 2]),    \
                   "r"(a[kTerm / 4 + 3]), "r"(b.low_word), "n"(B::offset(kTerm)),                \
                   "n"(B::kTransposed), "n"(B::kHighWord));                                      \
  }
#define TK_WIDTH(cols, count, ...)                       \
  TK_ISSUE(fp16, "f16", cols, count, count, __VA_ARGS__) \
  TK_ISSUE(bf16, "bf16", cols, count, count, __VA_ARGS__)

TK_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15, 16)
TK_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23, 24)
TK_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39, 40)
TK_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47, 48)
TK_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55, 56)
TK_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71, 72)
TK_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79, 80)
TK_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103, 104)
TK_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135, 136)

// In FP8 it has 32 terms, which lie along the depth. Here two of them count as one. Its sums keep
// only about 14 bits, so callers add no more than 128 terms before they go on in float32.
#define TK_FP8_PRODUCT(type) \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32." type "." type " {" TK_NAMES_64 "}, "
#define TK_ISSUE_FP8(T)                                                                       \
  template <int kTerm, class A, class B>                                                      \
  __device__ __forceinline__ void issue(T, float (&d)[64], A a, B b, int add) {               \
    asm volatile(TK_BEGIN(64) TK_DESCRIBE("a", 65, 66, 69) TK_DESCRIBE("b", 67, 68, 69)       \
                     TK_FP8_PRODUCT(#T) "a, b, p, 1, 1;}"                                     \
                 : TK_SUMS_64(0)                                                              \
                 : "r"(add), "r"(a.low_word), "n"(A::offset(kTerm)), "r"(b.low_word),         \
                   "n"(B::offset(kTerm)), "n"(B::kHighWord));                                 \
  }                                                                                           \
  template <int kTerm, class B>                                                               \
  __device__ __forceinline__ void issue(T, float (&d)[64], const uint32_t* a, B b, int add) { \
    asm volatile(TK_BEGIN(64) TK_DESCRIBE("b", 69, 70, 71)                                    \
                     TK_FP8_PRODUCT(#T) "{%65, %66, %67, %68}, b, p, 1, 1;}"                  \
                 : TK_SUMS_64(0)                                                              \
                 : "r"(add), "r"(a[kTerm / 4]), "r"(a[kTerm / 4 + 1]), "r"(a[kTerm / 4 + 2]), \
                   "r"(a[kTerm / 4 + 3]), "r"(b.low_word), "n"(B::offset(kTerm)),             \
                   "n"(B::kHighWord));                                                        \
  }

TK_ISSUE_FP8(e4m3)
TK_ISSUE_FP8(e5m2)

}  // namespace wgmma

// A warpgroup's 64 by kCols of sums. Warp w holds rows 16 w on, as kCols / 8 of mma's fragments.
template <class T, int kCols>
struct WarpgroupSums {
  static constexpr int kCount = kCols / 2;

  float at[kCount];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = 0;
  }

  // Keeps the compiler from moving a use of the sums across the start or end of a batch.
  __device__ __forceinline__ void fence() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(at[i])::"memory");
  }

  // Issues sums (+)= a b over kDepth terms, within a batch. `a` is a SharedOperand, or it points to
  // registers: four for each 16 terms, as mma takes them.
  template <int kDepth, int kTerm = 0, class A, class B>
  __device__ __forceinline__ void multiply(A a, B b, bool add = true) {
    if constexpr (kTerm < kDepth) {
      wgmma::issue<kTerm>(T{}, at, std::conditional_t<std::is_pointer_v<A>, const uint32_t*, A>(a),
                          b, add);
      multiply<kDepth, kTerm + 16>(a, b);
    }
  }
};

}  // namespace torchkeel::cuda

// The instructions that the tensor-core kernels use on 16-bit types. Most need sm_80.
#pragma once

#include "common/math.h"
#include "gpu/convert.cuh"

namespace torchkeel::cuda {

// fp16, for a kernel that keeps to the instructions of sm_75.
struct turing : fp16 {};

template <class T>
constexpr bool kIsTuring = std::is_same_v<T, turing>;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The lane's number, for code in a loop that is short of registers. What follows from it is worked
// out anew each time, where the compiler would otherwise keep it all.
__device__ __forceinline__ int fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

// A tile in shared memory is a row of chunks, each 128 bytes wide. Swizzling the 16-byte pieces
// of a row spreads a column over all banks.
constexpr int kChunkBytesPerRow = 128;

// The offset in a chunk of the 16 bytes number `piece` of row `row`.
__device__ __forceinline__ int swizzled(int row, int piece) {
  return row * kChunkBytesPerRow + (piece ^ row % 8) * 16;
}

// Two floats, rounded to T, in one register.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_base_of_v<fp16, T>) {
    const __half2 halves = __floats2half2_rn(low, high);
    memcpy(&pair, &halves, sizeof(pair));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The reverse, for the low number or the high.
template <class T>
__device__ __forceinline__ float half_of(uint32_t pair, bool high) {
  if constexpr (std::is_same_v<T, bf16>)
    return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  return gpu::widen(fp16{uint16_t(high ? pair >> 16 : pair)});
}

// Starts a copy of 16 bytes, of which the first `bytes` are read and the rest are zeros.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// What L2 is to do with the lines that a copy reads: with `once`, it evicts them before any other.
__device__ __forceinline__ uint64_t cache_policy(bool once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

__device__ __forceinline__ void copy_async(uint32_t to, const void* from, int bytes,
                                           uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(bytes), "l"(policy)
      : "memory");
}

// The same for all 16 bytes or none, which takes a fraction of the instructions.
__device__ __forceinline__ void copy_or_clear(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "p;}" ::"r"(to),
      "l"(from), "r"(int(exists))
      : "memory");
}

__device__ __forceinline__ void copy_or_clear(uint32_t to, const void* from, bool exists,
                                              uint64_t policy) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3;}" ::"r"(to),
      "l"(from), "r"(int(exists)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A barrier of kThreads, of which some may only signal. 0 is also __syncthreads'.
template <int kThreads = 256>
__device__ __forceinline__ void signal_group(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads = 256>
__device__ __forceinline__ void await_group(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

__device__ __forceinline__ uint4 load_piece(uint32_t address) {
  uint4 piece;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
               : "r"(address)
               : "memory");
  return piece;
}

__device__ __forceinline__ void store_piece(uint32_t address, uint4 piece) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(piece.x),
               "r"(piece.y), "r"(piece.z), "r"(piece.w)
               : "memory");
}

// Reads four 8 by 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// c[16, 8] += a[16, 16] b[16, 8]. Lane l holds columns 2 (l % 4) and the next of c: c[0] and c[1]
// in row l / 4, c[2] and c[3] eight rows below.
template <class T>
__device__ __forceinline__ void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define TK_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsTuring<T>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
  } else if constexpr (std::is_same_v<T, fp16>) {
    TK_MMA("f16");
  } else {
    TK_MMA("bf16");
  }
#undef TK_MMA
}

}  // namespace torchkeel::cuda

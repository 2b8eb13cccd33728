// Large matrices on CUDA: copied into the output, where the vendor's routine works in place.
#pragma once

#include <library_types.h>

#include <climits>
#include <vector>

#include "cuda/linalg/large.h"
#include "cuda/linalg/subnormal_pivots.cuh"
#include "cuda/linalg/vendor.h"
#include "gpu/linalg/conditioning.cuh"
#include "gpu/linalg/large_eigh.cuh"
#include "gpu/linalg/staging.cuh"

namespace torchkeel::cuda {
namespace large {

using gpu::Context;
using Handle = VendorHandle;

template <class T>
inline constexpr cudaDataType kDataType = sizeof(T) == 4 ? CUDA_R_32F : CUDA_R_64F;

template <class T>
constexpr const char* by_type(const char* for_fp32, const char* for_fp64) {
  return sizeof(T) == 4 ? for_fp32 : for_fp64;
}

// The batched routines count a call's entries and workspace in 32 bits, and some put the batch on
// a 16-bit axis of their grid. So a call gets a piece of the batch that is well within both.
inline int64_t piece_size(int64_t entries_each) {
  return clamped((int64_t{1} << 28) / entries_each, 1, 16384);
}

inline void check_entries(int64_t rows, int64_t cols) {
  KEEL_CHECK(rows * cols <= INT_MAX, keel::kUnsupported, "cuSOLVER takes matrices of fewer than ",
             "2^31 entries, found ", rows, " by ", cols, ". Split the call, or use torch.linalg.");
}

inline void clear(void* memory, size_t bytes, const Context& context) {
  gpu::check(cudaMemsetAsync(memory, 0, bytes, context.stream), "clearing a workspace");
}

// cuSOLVER's results can depend on what its workspace held, so each call is given zeros.
class Workspace {
 public:
  explicit Workspace(const Context& context) : context_(context) {}

  void* zeroed(size_t bytes) {
    if (bytes > bytes_) memory_ = context_.allocator.get<char>(bytes_ = bytes);
    if (bytes > 0) clear(memory_, bytes, context_);
    return memory_;
  }

 private:
  const Context& context_;
  void* memory_ = nullptr;
  size_t bytes_ = 0;
};

template <class T>
void copy(const linalg::Problem& p, const linalg::Matrices& from, T* to, int64_t cols, bool lower,
          const Context& context) {
  gpu::for_each(p.batch * p.n * cols, context, gpu::CopyEntry<T>{from, to, p.n, cols, lower});
}

template <class T>
T** pointers_to(T* first, int64_t batch, int64_t stride, const Context& context) {
  T** pointers = context.allocator.get<T*>(batch);
  gpu::for_each(batch, context, gpu::PointAt<T>{pointers, first, stride});
  return pointers;
}

// This and the eigensolver itself open with: handle, options, job, triangle, n, A's type, A, its
// pitch, the values' type, the values, and the type to compute in.
inline constexpr Vendor<Handle, Handle, int, int, int64_t, cudaDataType, void*, int64_t,
                        cudaDataType, void*, cudaDataType, size_t*, size_t*, int64_t>
    kMeasureEigh{"cusolverDnXsyevBatched_bufferSize"};

// The largest order that the eigensolver takes differs between its releases, so this asks it.
template <class T>
void check_order(const linalg::EighProblem& p, const Context& context) {
  const HandleLease solver(HandleLease::kSolver, context);
  auto takes = [&](int64_t n) {
    constexpr cudaDataType type = kDataType<T>;
    size_t bytes = 0, host_bytes = 0;
    return n * n <= INT_MAX &&
           kMeasureEigh.status(solver.handle(), solver.options(), p.vectors != nullptr,
                               kLowerTriangle, n, type, p.values, n, type, p.values, type, &bytes,
                               &host_bytes, 1) != kInvalidValue;
  };
  if (takes(p.n)) return;
  int64_t largest = linalg::kLargestOnGpu;
  for (int64_t refused = p.n; refused - largest > 1;) {
    const int64_t middle = (largest + refused) / 2;
    (takes(middle) ? largest : refused) = middle;
  }
  keel::fail(keel::kUnsupported, p.vectors ? "linalg.eigh" : "linalg.eigvalsh",
             ": this torch's cuSOLVER takes matrices up to ", largest, " by ", largest, ", found ",
             p.n, " by ", p.n, ". Move A to the CPU.");
}

template <class T>
void eigh_in_place(const linalg::EighProblem& p, T* a, T* found, const Context& context) {
  constexpr Vendor<Handle, Handle, int, int, int64_t, cudaDataType, T*, int64_t, cudaDataType, T*,
                   cudaDataType, void*, size_t, void*, size_t, int*, int64_t>
      decompose{"cusolverDnXsyevBatched"};
  constexpr cudaDataType type = kDataType<T>;
  const int64_t n = p.n, piece = piece_size(n * n);
  const int job = p.vectors != nullptr;
  const HandleLease solver(HandleLease::kSolver, context);
  Workspace workspace(context);
  for (int64_t first = 0; first < p.batch; first += piece) {
    const int64_t count = lesser(piece, p.batch - first);
    T *matrices = a + first * n * n, *values = found + first * n;
    size_t bytes = 0, host_bytes = 0;
    kMeasureEigh(solver.handle(), solver.options(), job, kLowerTriangle, n, type, matrices, n, type,
                 values, type, &bytes, &host_bytes, count);
    std::vector<char> host(host_bytes);
    decompose(solver.handle(), solver.options(), job, kLowerTriangle, n, type, matrices, n, type,
              values, type, workspace.zeroed(bytes), bytes, host.data(), host_bytes, p.info + first,
              count);
  }
}

// Orders the vectors, and takes one Newton step, V (3 I - V'V) / 2, which squares what they lack in
// orthogonality and turns none of them out of its cluster of eigenvalues.
template <class T>
void polish(const linalg::EighProblem& p, const int* places, const Context& context) {
  // Each matrix is given as its address, its pitch, and the step to the next item's.
  constexpr Vendor<Handle, int, int, int, int, int, const T*, T*, int, int64_t, T*, int, int64_t,
                   const T*, T*, int, int64_t, int>
      gemm{by_type<T>("cublasSgemmStridedBatched", "cublasDgemmStridedBatched")};
  const int64_t n = p.n, entries = n * n, piece = lesser(piece_size(entries), p.batch);
  T *ordered = context.allocator.get<T>(2 * piece * entries), *gram = ordered + piece * entries;
  const HandleLease blas(HandleLease::kBlas, context);
  for (int64_t first = 0; first < p.batch; first += piece) {
    const int64_t count = lesser(piece, p.batch - first);
    T* vectors = static_cast<T*>(p.vectors) + first * entries;
    auto multiply = [&](int form, T* right, T* product) {
      const T one = 1, zero = 0;
      gemm(blas.handle(), form, kNotTransposed, n, n, n, &one, ordered, n, entries, right, n,
           entries, &zero, product, n, entries, count);
    };
    gpu::for_each(count * entries, context,
                  gpu::PlaceVector<T>{vectors, ordered, n, places + first * n});
    multiply(kTransposed, ordered, gram);
    gpu::for_each(count * entries, context, gpu::NewtonFactor<T>{gram, n, p.info + first});
    multiply(kNotTransposed, gram, vectors);
  }
}

template <class T>
void cholesky_in_place(const linalg::Problem& p, T* a, const Context& context) {
  const int n = p.n;
  const HandleLease solver(HandleLease::kSolver, context);
  if (p.batch == 1) {
    constexpr Vendor<Handle, int, int, T*, int, int*> measure{
        by_type<T>("cusolverDnSpotrf_bufferSize", "cusolverDnDpotrf_bufferSize")};
    constexpr Vendor<Handle, int, int, T*, int, void*, int, int*> factor{
        by_type<T>("cusolverDnSpotrf", "cusolverDnDpotrf")};
    int size = 0;
    measure(solver.handle(), kLowerTriangle, n, a, n, &size);
    void* workspace = Workspace(context).zeroed(size * sizeof(T));
    return factor(solver.handle(), kLowerTriangle, n, a, n, workspace, size, p.info);
  }
  constexpr Vendor<Handle, int, int, T**, int, int*, int> factor{
      by_type<T>("cusolverDnSpotrfBatched", "cusolverDnDpotrfBatched")};
  T** pointers = pointers_to(a, p.batch, p.n * n, context);
  for (int64_t first = 0, piece = piece_size(p.n * n); first < p.batch; first += piece) {
    factor(solver.handle(), kLowerTriangle, n, pointers + first, n, p.info + first,
           lesser(piece, p.batch - first));
  }
}

// cuSOLVER has no batched LU. cuBLAS's gives each matrix one block, so it needs many of them.
inline bool suits_batched_lu(const linalg::Problem& p) { return p.n < 512 && p.batch > p.n / 64; }

template <class T>
void solve_batched(const linalg::SolveProblem& p, T* a, const Context& context) {
  constexpr Vendor<Handle, int, T**, int, int*, int*, int> factor{
      by_type<T>("cublasSgetrfBatched", "cublasDgetrfBatched")};
  constexpr Vendor<Handle, int, int, int, T**, int, int*, T**, int, int*, int> substitute{
      by_type<T>("cublasSgetrsBatched", "cublasDgetrsBatched")};
  const int64_t n = p.n, piece = piece_size(n * greater(n, p.sides));
  T** matrices = pointers_to(a, p.batch, n * n, context);
  T** sides = pointers_to(static_cast<T*>(p.x), p.batch, n * p.sides, context);
  int* pivots = context.allocator.get<int>(lesser(piece, p.batch) * n);
  const HandleLease blas(HandleLease::kBlas, context);
  for (int64_t first = 0; first < p.batch; first += piece) {
    const int count = lesser(piece, p.batch - first);
    factor(blas.handle(), n, matrices + first, n, pivots, p.info + first, count);
    if (p.sides == 0) continue;
    int bad_argument = 0;
    substitute(blas.handle(), kNotTransposed, n, p.sides, matrices + first, n, pivots,
               sides + first, n, &bad_argument, count);
  }
}

template <class T>
void solve_each(const linalg::SolveProblem& p, T* a, const Context& context) {
  constexpr Vendor<Handle, int, int, T*, int, int*> measure{
      by_type<T>("cusolverDnSgetrf_bufferSize", "cusolverDnDgetrf_bufferSize")};
  constexpr Vendor<Handle, int, int, T*, int, void*, int*, int*> factor{
      by_type<T>("cusolverDnSgetrf", "cusolverDnDgetrf")};
  constexpr Vendor<Handle, int, int, int, T*, int, int*, T*, int, int*> substitute{
      by_type<T>("cusolverDnSgetrs", "cusolverDnDgetrs")};
  const int64_t n = p.n;
  int *pivots = context.allocator.get<int>(n + 1), *bad_argument = pivots + n, size = 0;
  const HandleLease solver(HandleLease::kSolver, context);
  measure(solver.handle(), n, n, a, n, &size);
  Workspace workspace(context);
  for (int64_t item = 0; item < p.batch; ++item, a += n * n) {
    factor(solver.handle(), n, n, a, n, workspace.zeroed(size * sizeof(T)), pivots, p.info + item);
    if (p.sides == 0) continue;
    substitute(solver.handle(), kNotTransposed, n, p.sides, a, n, pivots,
               static_cast<T*>(p.x) + item * n * p.sides, n, bad_argument);
  }
}

}  // namespace large

template <class T>
void LargeLinalg<T>::run(const linalg::EighProblem& p, const gpu::Context& context) {
  large::check_order<T>(p, context);
  const int64_t entries = p.n * p.n;
  T* a = p.vectors ? static_cast<T*>(p.vectors) : context.allocator.get<T>(p.batch * entries);
  T* found = context.allocator.get<T>(p.batch * p.n);
  int *exponents = context.allocator.get<int>(p.batch * (p.n + 1)), *places = exponents + p.batch;
  large::copy(p, p.a, a, p.n, /*lower=*/true, context);
  gpu::launch_kernel(gpu::condition_kernel<T>, p.batch, 1024, 0, context, a, p.n, exponents);
  large::clear(p.info, p.batch * sizeof(*p.info), context);
  large::eigh_in_place(p, a, found, context);
  gpu::for_each(p.batch * p.n, context, gpu::RestoreValue<T>{p, found, exponents, places});
  if (p.vectors != nullptr) large::polish<T>(p, places, context);
  // Even so cuSOLVER fails on the odd sparse, graded matrix. Our own solver is slow but doesn't.
  if (p.n <= 2048) gpu::large_eigh<T>(p, gpu::Items::kUnconverged, 16, context);
}

template <class T>
void LargeLinalg<T>::run(const linalg::CholeskyProblem& p, const gpu::Context& context) {
  large::check_entries(p.n, p.n);
  T* a = static_cast<T*>(p.factor);
  large::copy(p, p.a, a, p.n, /*lower=*/true, context);
  large::clear(p.info, p.batch * sizeof(*p.info), context);
  large::cholesky_in_place(p, a, context);
  gpu::for_each(p.batch * p.n * p.n, context, gpu::ClearUpper<T>{a, p.n});
  gpu::for_each(p.batch, context, gpu::CheckDiagonal<T>{a, p.n, p.info});
}

template <class T>
void LargeLinalg<T>::run(const linalg::SolveProblem& p, const gpu::Context& context) {
  large::check_entries(p.n, greater(p.n, p.sides));
  T* a = context.allocator.get<T>(p.batch * p.n * p.n);
  large::copy(p, p.a, a, p.n, /*lower=*/false, context);
  large::copy(p, p.b, static_cast<T*>(p.x), p.sides, /*lower=*/false, context);
  large::clear(p.info, p.batch * sizeof(*p.info), context);
  (large::suits_batched_lu(p) ? large::solve_batched<T> : large::solve_each<T>)(p, a, context);
  mend_subnormal_pivots(p, a, context);
}

}  // namespace torchkeel::cuda

// Grouped GEMM of 16-bit types on CK's pipeline for compute-bound products.
//
// A block takes 128 by 128 of C, 64 terms at a time, and each of its waves a quarter of that. CK's
// own grouped kernel wants a table of the groups from the host, so blocks find their tiles as the
// portable kernel's do.
#pragma once

#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"
#include "rocm/context.h"
#include "rocm/grouped/arguments.h"
#include "rocm/view.cuh"
// After rocm/ck.cuh.
#include <ck_tile/ops/gemm.hpp>

namespace torchkeel::rocm {
namespace grouped {

using gpu::Layout;
using RowMajor = ck::tensor_layout::gemm::RowMajor;
using ColumnMajor = ck::tensor_layout::gemm::ColumnMajor;

constexpr int kSide = 128, kDepth = 64;
using Grid = gpu::TileGrid<kSide, kSide, 8>;
using Shape = ck::TileGemmShape<ck::sequence<kSide, kSide, kDepth>, ck::sequence<2, 2, 1>,
                                ck::sequence<32, 32, 16>>;

// With C transposed in the registers, a thread has four adjacent elements of a row.
template <class Element, bool kAlongA, bool kAlongB>
using Pipeline = ck::GemmPipelineAgBgCrCompV3<ck::UniversalGemmPipelineProblem<
    Element, Element, float, Shape,
    ck::TileGemmUniversalTraits</*kPadM=*/false, /*kPadN=*/false, /*kPadK=*/false,
                                /*DoubleSmemBuffer=*/false,
                                std::conditional_t<kAlongA, RowMajor, ColumnMajor>,
                                std::conditional_t<kAlongB, ColumnMajor, RowMajor>, RowMajor,
                                /*TransposeC=*/true>>>;

template <class Element, bool kAlong>
__device__ __forceinline__ auto slices(const EvenRows& operand) {
  return window<Element, Order::kRowCol, kAlong ? kSide : kDepth, kAlong ? kDepth : kSide>(operand);
}

template <class T, Layout kLayout>
__global__ void __launch_bounds__(kThreads, 2) ck_kernel(const GroupedProblem p, const Grid grid) {
  using Element = CkType<T>;
  constexpr bool kAlongA = kLayout != Layout::kAcrossAcross,
                 kAlongB = kLayout == Layout::kAlongAlong;
  using Multiply = Pipeline<Element, kAlongA, kAlongB>;
  alignas(16) __shared__ char shared[Multiply::GetSmemSize()];

  Gemm g;
  if (!grid.find<T, kLayout>(p, g)) return;
  auto sums = Multiply::BlockGemm::MakeCBlockTile();
  ck::clear_tile(sums);
  for (int first = 0; first < g.k; first += gpu::kMatrixRun) {
    if (first > 0) __syncthreads();
    const Gemm run = g.terms(first, gpu::kMatrixRun, sizeof(T));
    const GemmArguments part(run, kAlongA, kAlongB);
    // This form of the pipeline takes at least two slices. Past the end it is given zeros.
    const auto found =
        Multiply{}(slices<Element, kAlongA>(part.a), slices<Element, kAlongB>(part.b),
                   greater(ceil_div(int(run.k), kDepth), 2), shared);
    ck::tile_elementwise_inout([](float& sum, float more) { sum += more; }, sums, found);
  }
  store<Element, kSide, kSide>(GemmArguments(g, kAlongA, kAlongB).c, sums);
}

}  // namespace grouped

template <class T>
void grouped_ck(const GroupedProblem& p, const Context& context) {
  gpu::with_layout(p, [&](auto layout) {
    grouped::Grid::launch(grouped::ck_kernel<T, decltype(layout)::value>, p, kThreads, 0, context);
  });
}

}  // namespace torchkeel::rocm

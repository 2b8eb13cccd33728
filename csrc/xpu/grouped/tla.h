// Grouped GEMM in 16-bit types on SYCL-TLA's main loops.
//
// A work-group finds its tile from the offsets, as on every GPU, and gives it to the main loop as a
// whole product. So there is no set-up kernel and no table of pointers, and the loop's own bounds
// keep it within the group. The Xe loop and the device-agnostic one get the same arguments, and
// their sums are stored by the same code.
#pragma once

#include "xpu/grouped/main_loops.h"
// SYCL-TLA has its own meanings for some of the words that these define.
#include "gpu/convert.cuh"
#include "gpu/grouped/long_sums.cuh"
#include "gpu/grouped/tiles.cuh"
#include "xpu/context.h"

namespace torchkeel::xpu {
namespace tla {

using Grid = gpu::TileGrid<kTileRows, kTileCols, 4>;

template <class T>
using ElementOf = std::conditional_t<std::is_same_v<T, fp16>, cute::half_t, cute::bfloat16_t>;

// `line` steps from one row of A, or column of B, to the next, and `term` along the sum.
template <bool kAlongDepth>
auto strides_of(int64_t line, int64_t term) {
  if constexpr (kAlongDepth) {
    return cute::make_stride(line, cute::_1{}, cute::_0{});
  } else {
    return cute::make_stride(cute::_1{}, term, cute::_0{});
  }
}

template <template <class...> class Loop, class T, gpu::Layout kLayout>
__global__ void kernel(const GroupedProblem p, const Grid grid) {
  using Element = ElementOf<T>;
  Gemm g;
  if (!grid.find<T, kLayout>(p, g)) return;
  const auto a = strides_of<kLayout != gpu::Layout::kAcrossAcross>(g.a.row, g.a.col);
  const auto b = strides_of<kLayout == gpu::Layout::kAlongAlong>(g.b.col, g.b.row);
  using Chosen = Loop<Element, std::decay_t<decltype(a)>, std::decay_t<decltype(b)>>;
  const int thread = threadIdx.x, rows = g.m, cols = g.n;

  const typename Chosen::Mma mma;
  auto sums = cute::partition_fragment_C(mma, TileArea{});
  cute::clear(sums);
  auto add = [&](int terms) TK_INLINE_LAMBDA {
    // A block load can't describe a matrix with no rows.
    if (terms == 0) return;
    Chosen::run(
        {static_cast<const Element*>(g.a.data), a, static_cast<const Element*>(g.b.data), b},
        cute::make_shape(rows, cols, terms, 1), thread, sums);
    g = g.terms(terms, g.k, sizeof(T));
  };
  gpu::sum_in_runs<gpu::kMatrixRun, decltype(cute::size(sums))::value>(sums.data(), g.k, add);

  const auto places = mma.get_slice(thread).partition_C(cute::make_identity_tensor(TileArea{}));
#pragma unroll
  for (int i = 0; i < cute::size(sums); ++i) {
    const int row = cute::get<0>(places(i)), col = cute::get<1>(places(i));
    if (row < rows && col < cols)
      static_cast<T*>(g.c.data)[row * g.c.row + col] = gpu::narrow<T>(sums(i));
  }
}

}  // namespace tla

template <class T>
void grouped_tla(const GroupedProblem& p, const Context& context) {
  using namespace tla;
  gpu::with_layout(p, [&](auto layout) {
    constexpr gpu::Layout kLayout = decltype(layout)::value;
    if (context.path == Path::kXe) {
      Grid::launch(gpu::ManyRegisters{TK_KERNEL(kernel<XeLoop, T, kLayout>)}, p, kThreads, 0,
                   context);
    } else {
      Grid::launch(TK_KERNEL(kernel<AgnosticLoop, T, kLayout>), p, kThreads, 0, context);
    }
  });
}

}  // namespace torchkeel::xpu

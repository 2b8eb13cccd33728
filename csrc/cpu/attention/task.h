// What forward and backward tasks on the CPU share: the owned rows, panel by panel, and the walk
// over the streamed ones. Each step is loaded once and then meets every panel, from L2.
#pragma once

#include "cpu/attention/engine.h"
#include "cpu/attention/scores.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
class TiledTask {
 public:
  using Products = Engine<Isa, Real>;
  static constexpr int kWidth = Products::kWidth, kStep = Products::kStep;
  static constexpr int kMostOwned = 512;

  // As many rows as stay in L2 with their sums, but few enough that every thread has several tasks.
  static int rows_per_task(const AttentionProblem& p, int64_t all_rows, const Context& context) {
    const int64_t fitting = kMostOwned * 128 * sizeof(float) / (p.head_size * sizeof(Real));
    const int64_t shared = context.threads == 1 ? all_rows : all_rows / (4 * context.threads);
    return clamped(round_up(lesser(fitting, shared), kWidth), kWidth, kMostOwned);
  }

 protected:
  using S = Simd<Isa, Real>;
  using Math = VectorScores<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  static constexpr int kLanes = S::kLanes, kVectors = kWidth / kLanes;

  // What one vector's lanes need to know of their rows. Lanes past the last row see nothing.
  struct Lanes {
    Ints position, first, end;
    Vec slope;
    Ints salt;
    // Forward: the softmax's peak and sum. Backward: a query's statistics.
    Vec a, b;
  };

  // A part of a step that one panel sees something of.
  struct Part {
    int panel, lanes;
    int offset;  // in the step
    int first, count;
    bool is_edge;  // whether some lane doesn't see all of it
  };

  TiledTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
            const Scoring<Real>& scoring)
      : p_(p),
        tiling_(tiling),
        scoring_(scoring),
        engine_(arena, p),
        panels_(tiling.rows() / kWidth),
        sums_size_(round_up(p.head_size, 32) * kWidth),
        lanes_(arena.take<Lanes>(panels_ * kVectors)),
        rows_(arena.take<Real>(kLanes * Rows<Isa, Real>::stride(p.head_size))) {}

  // A tensor's owned rows. Each panel has the same size.
  struct Panels {
    typename Products::Panel at[kMostOwned / kWidth];
  };

  Panels take_panels(Arena& arena) const {
    Panels panels{};
    for (int i = 0; i < panels_; ++i) panels.at[i] = engine_.take_panel(arena);
    return panels;
  }

  Real* take_sums(Arena& arena) const { return arena.take<Real>(panels_ * sums_size_); }
  void clear(const Work& w, Real* sums) const {
    std::memset(sums, 0, ceil_div(w.rows, kWidth) * sums_size_ * sizeof(Real));
  }

  // Calls `f(lanes, lane, position, head)` for each owned row, once its lane is filled in.
  template <class F>
  void describe_rows(const Work& w, F f) const {
    std::memset(lanes_, 0, round_up(w.rows, kWidth) / kLanes * sizeof(Lanes));
    for_each_row(w, [&](Lanes& lanes, int i, int position, int head) {
      lanes.position[i] = position;
      lanes.first[i] = w.band.first(position), lanes.end[i] = w.band.end(position);
      f(lanes, i, position, head);
    });
  }

  template <class F>
  void for_each_row(const Work& w, F f) const {
    for (int r = 0; r < w.rows; ++r) {
      f(lanes_[r / kLanes], r % kLanes, tiling_.position(w.row + r), tiling_.head(w, w.row + r));
    }
  }

  char* own_row(const Work& w, const Heads& tensor, const Extent& extent, int r) const {
    return row_at(tensor, extent, tiling_.position(w.row + r), tiling_.head(w, w.row + r));
  }

  void load_own(const Work& w, Panels& to, const Heads& tensor, const Extent& extent) const {
    const char* rows[kWidth];
    for (int r = 0; r < w.rows; r += kWidth) {
      const int count = lesser(kWidth, w.rows - r);
      for (int i = 0; i < count; ++i) rows[i] = own_row(w, tensor, extent, r + i);
      engine_.load_panel(to.at[r / kWidth], rows, count);
    }
  }

  // Calls `f` with the part of the `count` streamed rows from `first` on that each panel sees.
  template <class F>
  void for_each_part(const Work& w, int first, int count, F f) const {
    for (int r = 0; r < w.rows; r += kWidth) {
      const int lanes = lesser(kWidth, w.rows - r);
      const int top = tiling_.position(w.row + r), bottom = tiling_.position(w.row + r + lanes - 1);
      const int begin = greater(w.band.first(top), first),
                end = lesser(w.band.end(bottom), first + count);
      if (begin >= end) continue;
      const int offset = (begin - first) / Products::kAlign * Products::kAlign;
      f(Part{r / kWidth, lanes, offset, first + offset, end - first - offset,
             first + offset < w.band.first(bottom) || end > w.band.end(top)});
    }
  }

  TK_INLINE static Ints sees(const Lanes& lanes, int position) {
    const Ints at = Ints{} + position;
    return (at >= lanes.first) & (at < lanes.end);
  }

  // Writes sums, each row's multiplied by what `factor(lanes)` gives for it.
  template <class Factor>
  void store(const Work& w, const Heads& tensor, const Extent& extent, Real* sums,
             Factor factor) const {
    const int stride = Rows<Isa, Real>::stride(p_.head_size);
    for (int r = 0; r < w.rows; r += kLanes) {
      Real* column = sums + r / kWidth * sums_size_ + r % kWidth;
      scale(column, factor(lanes_[r / kLanes]));
      MatrixOps<Isa, Real>::template transpose<true>(rows_, stride, column, kWidth, p_.head_size,
                                                     kLanes);
      for (int i = 0; i < lesser(kLanes, w.rows - r); ++i) {
        Rows<Isa, Real>::store(own_row(w, tensor, extent, r + i), p_.dtype, rows_ + i * stride,
                               p_.head_size);
      }
    }
  }

  TK_INLINE void scale(Real* column, Vec factor) const {
    for (int d = p_.head_size; d > 0; --d, column += kWidth)
      S::store(column, S::load(column) * factor);
  }

  const AttentionProblem& p_;
  const Tiling& tiling_;
  const Scoring<Real>& scoring_;
  const Products engine_;
  const int panels_, sums_size_;
  Lanes* const lanes_;
  Real* const rows_;
};

}  // namespace torchkeel::cpu

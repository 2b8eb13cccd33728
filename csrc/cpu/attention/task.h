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
  // How many streamed rows go into one running sum.
  static constexpr int kSettleAfter = 64 * kStep;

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
    Ints position, head, first, end;
    Vec slope;
    Ints salt;
    Vec peak;
    Vec sum, settled_peak, settled_sum;  // forward
    Vec lse, delta;                      // backward, where the rows are queries
  };

  // A part of a step that one panel sees something of.
  struct Part {
    int panel, lanes;
    int offset;  // in the step
    int first, count;
    int open_begin, open_end;  // the rows of it that every lane sees

    bool is_edge() const { return open_end - open_begin < count; }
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

  // The error of a running sum grows with the number of its terms. So a long one has two levels:
  // now and then `recent` is added to `settled`, and starts again.
  struct Sums {
    Real *recent, *settled;
  };

  Sums take_sums(Arena& arena, int64_t most_streamed) const {
    const int size = panels_ * sums_size_;
    return {arena.take<Real>(size), arena.take<Real>(most_streamed < kSettleAfter ? 0 : size)};
  }

  void clear(const Work& w, Real* sums) const {
    std::memset(sums, 0, ceil_div(w.rows, kWidth) * sums_size_ * sizeof(Real));
  }

  // First multiplies each settled row by what `correct(lanes)` gives for it.
  template <class Correct>
  void settle(const Work& w, const Sums& sums, Correct correct) const {
    if (!has_settled_) clear(w, sums.settled);
    for (int r = 0; r < w.rows; r += kLanes) {
      const Vec correction = correct(lanes_[r / kLanes]);
      for (int d = 0, at = r / kWidth * sums_size_ + r % kWidth; d < p_.head_size;
           ++d, at += kWidth) {
        S::store(sums.settled + at,
                 S::load(sums.settled + at) * correction + S::load(sums.recent + at));
      }
    }
    clear(w, sums.recent);
  }

  // Where the whole of a sum is. If the task has settled, it must first do so once more.
  Real* total(const Sums& sums) const { return has_settled_ ? sums.settled : sums.recent; }

  // Calls `f(lanes, lane, position, head)` for each owned row, once its lane is filled in.
  template <class F>
  void describe_rows(const Work& w, F f) const {
    std::memset(lanes_, 0, round_up(w.rows, kWidth) / kLanes * sizeof(Lanes));
    for (int r = 0; r < w.rows; ++r) {
      Lanes& lanes = lanes_[r / kLanes];
      const int i = r % kLanes, position = tiling_.position(w.row + r),
                head = tiling_.head(w, w.row + r);
      lanes.position[i] = position, lanes.head[i] = head;
      lanes.first[i] = w.band.first(position), lanes.end[i] = w.band.end(position);
      f(lanes, i, position, head);
    }
  }

  TK_INLINE char* own_row(const Heads& tensor, const Extent& extent, unsigned r) const {
    const Lanes& lanes = lanes_[r / kLanes];
    return row_at(tensor, extent, lanes.position[r % kLanes], lanes.head[r % kLanes]);
  }

  // Lists the owned rows from `begin` to `end`, and returns the end of the list.
  const char** list_own(const char** to, const Heads& tensor, const Extent& extent, int begin,
                        int end) const {
    for (int r = begin; r < end; ++r) *to++ = own_row(tensor, extent, r);
    return to;
  }

  void load_own(const Work& w, Panels& to, int panel, const Heads& tensor,
                const Extent& extent) const {
    const char* rows[kWidth];
    const int begin = panel * kWidth, end = lesser(begin + kWidth, w.rows);
    list_own(rows, tensor, extent, begin, end);
    engine_.load_panel(to.at[panel], rows, end - begin);
  }

  // Loads each step of the two streamed tensors, whose rows `locate(position, one, other)` finds,
  // and calls `f` with its parts. Meanwhile the next step is fetched, after up to 2 * kMostOwned
  // rows that `also(list, is_first, is_last)` lists. Calls `settle_all` when the sums need it.
  template <class Locate, class Also, class Settle, class F>
  void stream(const Work& w, typename Products::Block (&blocks)[2], int products_per_part,
              Locate locate, Also also, Settle settle_all, F f) {
    const char* list[2 * kMostOwned + 2 * kStep];
    const char** rows = list;
    auto find = [&](int first) {
      const int count = clamped(w.end - first, 0, kStep);
      for (int i = 0; i < count; ++i) locate(first + i, rows[i], rows[count + i]);
      return count;
    };
    for (int first = w.begin, count = find(first); count > 0; first += kStep) {
      for (int t = 0; t < 2; ++t) engine_.load_block(blocks[t], rows + t * count, count);
      rows = also(list, first == w.begin, first + count == w.end);
      const int next = find(first + kStep);
      engine_.fetch({list, int(rows - list) + 2 * next, p_.head_size * size_of(p_.dtype)},
                    products_per_part * ceil_div(w.rows, kWidth));
      for_each_part(w, first, count, f);
      if ((unsettled_ += count) >= kSettleAfter) settle_all(), has_settled_ = true, unsettled_ = 0;
      count = next;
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
      const int start = first + offset, seen = end - start;
      const int open = clamped(w.band.first(bottom) - start, 0, seen);
      f(Part{r / kWidth, lanes, offset, start, seen, open,
             clamped(w.band.end(top) - start, open, seen)});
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
        Rows<Isa, Real>::store(own_row(tensor, extent, r + i), p_.dtype, rows_ + i * stride,
                               p_.head_size);
      }
    }
  }

  TK_INLINE void scale(Real* column, Vec factor) const {
#pragma GCC unroll 4
    for (int d = p_.head_size; d > 0; --d, column += kWidth)
      S::store(column, S::load(column) * factor);
  }

  const AttentionProblem& p_;
  const Tiling& tiling_;
  const Scoring<Real>& scoring_;
  Products engine_;
  const int panels_, sums_size_;
  Lanes* const lanes_;
  Real* const rows_;
  int unsettled_ = 0;
  bool has_settled_ = false;
};

}  // namespace torchkeel::cpu

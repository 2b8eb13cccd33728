// What forward and backward tasks on the CPU share: the owned rows, panel by panel, and the walk
// over the streamed ones. Each step is loaded once and then meets every panel, from L2.
#pragma once

#include "cpu/attention/engine.h"
#include "cpu/attention/pairs.h"
#include "cpu/attention/scores.h"

namespace torchkeel::cpu {

template <class Isa, class Real, Owns kOwns = Owns::kQueries>
class TiledTask {
 public:
  using Products = Engine<Isa, Real>;
  static constexpr int kWidth = Products::kWidth, kStep = Products::kStep;
  static constexpr int kMostOwned = 512;
  // How many streamed rows go into one running sum.
  static constexpr int kSettleAfter = 64 * kStep;

  // With their sums.
  TK_INLINE static int rows_in_l2(const AttentionProblem& p) {
    return lesser(int(kMostOwned * 128 * sizeof(float) / (p.widest() * sizeof(Real))), kMostOwned);
  }

  // As many rows as stay in L2, but few enough that every thread has several tasks.
  static int rows_per_task(const AttentionProblem& p, int64_t all_rows, const Context& context) {
    const int64_t shared = context.threads == 1 ? all_rows : all_rows / (4 * context.threads);
    return clamped(round_up(lesser(shared, rows_in_l2(p)), kWidth), kWidth, kMostOwned);
  }

 protected:
  using S = Simd<Isa, Real>;
  using Math = VectorMath<Isa, Real>;
  using Vec = typename S::Vec;
  using Ints = typename S::Ints;
  using Masking = PanelMask<Isa, Real, kOwns, kWidth, kStep>;
  static constexpr int kLanes = S::kLanes, kVectors = kWidth / kLanes;

  // What one vector's lanes need to know of their rows. Lanes past the last row see nothing.
  struct Lanes {
    Ints position, head, first, end;
    Scorer<Math> scorer;
    Vec peak;
    Vec sum, settled_peak, settled_sum;  // forward
    Vec lse, delta;                      // backward, where the rows are queries
  };

  // A part of a step that one panel sees something of.
  struct Part {
    int panel, lanes;
    int offset;  // in the step
    int first, count;
    int head;        // where the streamed rows are queries
    Range open;      // the rows of it that every lane sees, counted from `first`
    bool is_masked;  // by more than each lane's range

    bool is_edge() const { return open.end - open.begin < count; }
  };

  TiledTask(Arena& arena, const AttentionProblem& p, const Tiling& tiling,
            const Scoring<Real>& scoring)
      : p_(p),
        tiling_(tiling),
        scoring_(scoring),
        engine_(arena, p),
        panels_(tiling.rows() / kWidth),
        lanes_(arena.take<Lanes>(panels_ * kVectors)),
        rows_(arena.take<Real>(kLanes * Rows<Isa, Real>::stride(p.widest()))),
        mask_(arena.take<Masking>(p.mask ? 1 : 0)),
        bias_(arena.take<Real>(p.scores.bias ? kStep * kWidth : 0)),
        widened_(arena.take<char>(p.has_bytes() ? kStep * p.widest() * size_of(p.dtype) : 0)) {}

  // A tensor's owned rows. Each panel has the same size.
  struct Panels {
    typename Products::Panel at[kMostOwned / kWidth];
    int width;
  };

  Panels take_panels(Arena& arena, int width) const {
    Panels panels{{}, width};
    for (int i = 0; i < panels_; ++i) panels.at[i] = engine_.take_panel(arena, width);
    return panels;
  }

  // The error of a running sum grows with the number of its terms. So a long one has two levels:
  // now and then `recent` is added to `settled`, and starts again.
  struct Sums {
    Real *recent, *settled;
    int width;

    // Where owned row r's column starts.
    TK_INLINE int at(int r) const { return r / kWidth * kWidth * round_up(width, 32) + r % kWidth; }
  };

  Sums take_sums(Arena& arena, int width, int64_t most_streamed) const {
    const int size = panels_ * kWidth * round_up(width, 32);
    return {arena.take<Real>(size), arena.take<Real>(most_streamed < kSettleAfter ? 0 : size),
            width};
  }

  void clear(const Work& w, const Sums& sums, Real* level) const {
    std::memset(level, 0, sums.at(round_up(w.rows, kWidth)) * sizeof(Real));
  }

  // First multiplies each settled row by what `correct(lanes)` gives for it.
  template <class Correct>
  void settle(const Work& w, const Sums& sums, Correct correct) const {
    if (!has_settled_) clear(w, sums, sums.settled);
    for (int r = 0; r < w.rows; r += kLanes) {
      const Vec correction = correct(lanes_[r / kLanes]);
      for (int d = 0, at = sums.at(r); d < sums.width; ++d, at += kWidth) {
        S::store(sums.settled + at,
                 S::load(sums.settled + at) * correction + S::load(sums.recent + at));
      }
    }
    clear(w, sums, sums.recent);
  }

  // Calls `f(lanes, lane, position, head)` for each owned row, once its lane is filled in.
  template <class F>
  void describe_rows(const Work& w, F f) const {
    std::memset(lanes_, 0, round_up(w.rows, kWidth) / kLanes * sizeof(Lanes));
    for (int r = 0; r < w.rows; ++r) {
      Lanes& lanes = lanes_[r / kLanes];
      const int i = r % kLanes, position = tiling_.position(w.row + r),
                head = tiling_.head(w, w.row + r);
      lanes.position[i] = position, lanes.head[i] = head;
      const Range seen = w.seen_by(position);
      lanes.first[i] = seen.begin, lanes.end[i] = seen.end;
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
    engine_.load_panel(to.at[panel], rows, end - begin, to.width);
  }

  // Loads each block of the two streamed tensors, whose rows `locate(position, head, one, other)`
  // finds, and calls `f` with its parts. Meanwhile the next block is fetched, after up to
  // 2 * kMostOwned rows that `also(list, is_first, is_last)` lists. Calls `settle_all` when the
  // sums need it.
  template <class Locate, class Also, class Settle, class F>
  void stream(const Work& w, typename Products::Block (&loaded)[2], int products_per_part,
              Locate locate, Also also, Settle settle_all, F f) {
    const char* list[2 * kMostOwned + 2 * kStep];
    const char** rows = list;
    Blocks<kOwns> blocks(w, kStep);
    auto find = [&] {
      const int count = blocks.more() ? blocks.count() : 0;
      for (int i = 0; i < count; ++i) {
        locate(blocks->first + i, blocks->head, rows[i], rows[count + i]);
      }
      return count;
    };
    tiling_.seek(p_, w, blocks);
    for (int count = find(), unsettled = 0, done = 0; blocks.more(); ++done) {
      const Block block = *blocks;
      for (int t = 0; t < 2; ++t) {
        if (p_.has_bytes()) widen(rows + t * count, count, p_.width(t));
        engine_.load_block(loaded[t], rows + t * count, count);
      }
      blocks.next();
      rows = also(list, done == 0, !tiling_.seek(p_, w, blocks));
      const int next = find();
      engine_.fetch({list, int(rows - list) + 2 * next, p_.widest() * p_.stored_size()},
                    products_per_part * ceil_div(w.rows, kWidth));
      for_each_part(w, block, f);
      if ((unsettled += count) >= kSettleAfter) settle_all(), has_settled_ = true, unsettled = 0;
      count = next;
    }
    if (has_settled_) settle_all();
  }

  // Replaces a block's rows of 8 bits by copies that the engine takes.
  void widen(const char** rows, int count, int width) const {
    for (int i = 0; i < count; ++i) {
      char* const copy = widened_ + i * width * size_of(p_.dtype);
      Rows<Isa, Real>::widen(copy, p_.dtype, rows[i], p_.bytes, width);
      rows[i] = copy;
    }
  }

  // Calls `f` with the part of a block that each panel sees.
  template <class F>
  void for_each_part(const Work& w, const Block& block, F f) const {
    for (int r = 0; r < w.rows; r += kWidth) {
      const int lanes = lesser(kWidth, w.rows - r);
      const int top = tiling_.position(w.row + r), bottom = tiling_.position(w.row + r + lanes - 1);
      Range seen = block.share_of(w.seen_by_any(top, bottom)), open = w.seen_by_all(top, bottom);
      if (seen.begin >= seen.end) continue;
      auto aligned = [&] {
        const int offset = seen.begin / Products::kAlign * Products::kAlign;
        return block.part(offset, seen.end - offset);
      };
      Block part = aligned();
      const Cover cover = p_.mask ? tiling_.cover(p_, w, r, r + lanes - 1, part) : Cover::kAll;
      if (cover == Cover::kNone) continue;
      if (cover == Cover::kSome) {
        const auto found = mask_->load(p_.mask, {w.s.index, lanes, part}, own_from(r));
        if (seen = block.share_of(found.any); seen.begin >= seen.end) continue;
        part = aligned();
        open = {greater(open.begin, found.all.begin), lesser(open.end, found.all.end)};
      }
      f(Part{r / kWidth, lanes, part.first - block.first, part.first, part.size, part.head,
             part.share_of(open), cover == Cover::kSome});
    }
  }

  // Whether the vector that starts at `lane` of the panel sees row `i` of a part.
  TK_INLINE Ints sees(const Part& part, const Lanes& lanes, int lane, int i) const {
    const Ints at = Ints{} + (part.first + i), within = (at >= lanes.first) & (at < lanes.end);
    return part.is_masked ? within & mask_->sees(lane, part.first + i) : within;
  }

  // Fills `bias_`, which is laid out as the part's scores are.
  void load_bias(const Work& w, const Part& part) {
    if (!scoring_.has(feature::kBias)) return;
    for_each_bias(w, part,
                  [to = bias_](int64_t at, Vec bias) TK_INLINE_LAMBDA { S::store(to + at, bias); });
  }

  // Calls `f(place among the part's scores, vector)`.
  template <class F>
  void for_each_bias(const Work& w, const Part& part, F f) {
    BiasRows<Isa, Real>::template load<kOwns>(
        scoring_.given, {w.s.index, part.lanes, {part.first, part.count, part.head}},
        own_from(part.panel * kWidth),
        [f](int64_t i, int64_t lane, Vec bias) TK_INLINE_LAMBDA { f(i * kWidth + lane, bias); });
    if constexpr (!Isa::kHasTileUnit && kOwns == Owns::kQueries) fetch_next_bias(w, part);
  }

  // Each query has a short run of it, far from the next one's, which the CPU doesn't foresee.
  void fetch_next_bias(const Work& w, const Part& part) {
    const Pairs& bias = p_.scores.bias;
    if (bias.query == 0 || bias.key != size_of(p_.scores.bias_dtype)) return;
    const bool is_last = (part.panel + 1) * kWidth >= w.rows;
    const int row = is_last ? 0 : (part.panel + 1) * kWidth, count = lesser(kWidth, w.rows - row);
    const int first = part.first - part.offset + (is_last ? kStep : 0);
    if (first >= w.end) return;
    for (int i = 0; i < count; ++i) {
      const auto query = own_from(row)(i);
      next_bias_[i] = bias.at(w.s.index, query.head, query.position, first);
    }
    engine_.fetch_soon({next_bias_, count, lesser(kStep, w.end - first) * bias.key});
  }

  // Gives the position and head of a panel's lanes.
  TK_INLINE auto own_from(int row) const {
    struct Row {
      int position, head;
    };
    return [lanes = lanes_ + row / kLanes](unsigned i) TK_INLINE_LAMBDA {
      return Row{int(lanes[i / kLanes].position[i % kLanes]),
                 int(lanes[i / kLanes].head[i % kLanes])};
    };
  }

  // Writes sums, each row's multiplied by what `factor(lanes)` gives for it.
  template <class Factor>
  void store(const Work& w, const Heads& tensor, const Extent& extent, const Sums& sums,
             Factor factor) const {
    const int stride = Rows<Isa, Real>::stride(sums.width);
    for (int r = 0; r < w.rows; r += kLanes) {
      Real* column = (has_settled_ ? sums.settled : sums.recent) + sums.at(r);
      scale(column, sums.width, factor(lanes_[r / kLanes]));
      MatrixOps<Isa, Real>::template transpose<true>(rows_, stride, column, kWidth, sums.width,
                                                     kLanes);
      for (int i = 0; i < lesser(kLanes, w.rows - r); ++i) {
        Rows<Isa, Real>::store(own_row(tensor, extent, r + i), p_.dtype, rows_ + i * stride,
                               sums.width);
      }
    }
  }

  TK_INLINE static void scale(Real* column, int width, Vec factor) {
#pragma GCC unroll 4
    for (; width > 0; --width, column += kWidth) S::store(column, S::load(column) * factor);
  }

  const AttentionProblem& p_;
  const Tiling& tiling_;
  const Scoring<Real>& scoring_;
  Products engine_;
  const int panels_;
  Lanes* const lanes_;
  Real* const rows_;
  Masking* const mask_;  // of the current part
  Real* const bias_;     // likewise
  const char* next_bias_[kWidth];
  char* const widened_;
  bool has_settled_ = false;
};

}  // namespace torchkeel::cpu

// Rows of a tensor whose type is known only at run time, and the memory that they are copied into.
// Attention converts every row as it copies it, so one kernel serves fp16, bf16 and fp32.
#pragma once

#include "common/attention/tiling.h"
#include "cpu/context.h"
#include "cpu/matrix_ops.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
struct Rows {
  using Ops = MatrixOps<Isa, Real>;

  // Pads with zeros to a whole vector.
  static void load(Real* to, DType dtype, const char* from, int count) {
    typed(dtype, [&](auto type) {
      Ops::template copy<true>(to, 0, reinterpret_cast<const decltype(type)*>(from), 0, 1, count);
    });
  }

  static void store(char* to, DType dtype, const Real* from, int count) {
    typed(dtype, [&](auto type) {
      Ops::template copy<false>(reinterpret_cast<decltype(type)*>(to), 0, from, 0, 1, count);
    });
  }

  // From 8 bits to `dtype`, which holds each value exactly.
  static void widen(char* to, DType dtype, const char* from, ByteType bytes, int count) {
    if constexpr (std::is_same_v<Real, float>) {
      typed(dtype, [&](auto wide) {
        with_byte_type(bytes, [&](auto type) {
          Ops::template copy<false>(reinterpret_cast<decltype(wide)*>(to), 0,
                                    reinterpret_cast<const decltype(type)*>(from), 0, 1, count);
        });
      });
    }
  }

  // Rows are often far apart, or in pages, where the hardware's prefetcher can't follow.
  TK_INLINE static void prefetch(const char* row, int bytes) {
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
  }

  // Calls `copy(i, row)` for each of `count` rows, fetching a few rows ahead.
  template <class Copy>
  TK_INLINE static void each(const char* const* rows, int count, int bytes, Copy copy) {
    constexpr int kAhead = 8;
    for (int i = -kAhead; i < count; ++i) {
      if (i + kAhead < count) prefetch(rows[i + kAhead], bytes);
      if (i >= 0) copy(i, rows[i]);
    }
  }

  // An odd number of cache lines, so that a column doesn't fall into a few sets of the cache.
  TK_INLINE static int stride(int count) {
    return (ceil_div(count * sizeof(Real), 64) | 1) * 64 / sizeof(Real);
  }

  // Calls `f` with a value of the type that `dtype` stands for.
  template <class F>
  TK_INLINE static void typed(DType dtype, F f) {
    if constexpr (std::is_same_v<Real, float>) {
      switch (dtype) {
        case DType::kFp16:
          return f(fp16{});
        case DType::kBf16:
          return f(bf16{});
        case DType::kFp32:
        case DType::kFp64:
          break;
      }
    }
    f(Real{});
  }
};

// Fetches rows into L2 one line at a time, for a loop to call while it computes on earlier ones.
template <class Isa>
class RowFetcher {
 public:
  RowFetcher() = default;

  TK_INLINE RowFetcher(const char* const* rows, int count, int64_t bytes)
      : next_(rows), last_(rows + count), bytes_(bytes) {}

  TK_INLINE void step() {
    if (__builtin_expect(at_ >= end_, 0)) {
      if (next_ == last_) return;
      at_ = *next_++, end_ = at_ + bytes_;
    }
    __builtin_prefetch(at_, 0, 2);
    at_ += 64;
  }

  TK_INLINE int64_t lines() const { return (last_ - next_) * ceil_div(bytes_, 64); }

 private:
  const char *at_ = nullptr, *end_ = nullptr;
  const char *const *next_ = nullptr, *const *last_ = nullptr;
  int64_t bytes_ = 0;
};

// Hands out parts of a worker's scratch memory. With none, it only adds their sizes up.
class Arena {
 public:
  TK_INLINE explicit Arena(char* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  TK_INLINE T* take(int64_t count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), size_t{64});
    return reinterpret_cast<T*>(start_ + offset);
  }

  TK_INLINE size_t used() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

// Waking a thread costs about as much as this many multiply-adds.
TK_INLINE int64_t useful_threads(const AttentionProblem& p) {
  return lesser(p.lse_count() * (mean_keys(p) + 8) * p.widest() / (1 << 16), 1e6);
}

// Tasks are numbered sequence by sequence, and this gives the one that takes a turn. Where
// sequences share a bias that is most of what they read, all meet each piece of it while it is in
// cache.
TK_INLINE int64_t task_of_turn(const AttentionProblem& p, int64_t turn, int64_t tasks) {
  const Pairs& bias = p.scores.bias;
  if (!bias || bias.item != 0 || bias.query == 0 || p.q_starts) return turn;
  const double of_rows = (1.0 * p.q_rows + p.k_rows) * (p.head_size + p.value_size);
  if (1.0 * p.q_rows * p.k_rows < of_rows) return turn;
  return turn % p.batch * (tasks / p.batch) + turn / p.batch;
}

// Calls `Task(arena, arguments...).run(work)` for each of the tiling's tiles.
template <class Task, class... Arguments>
void run_tiles(const Context& context, const AttentionProblem& p, const Tiling& tiling,
               const Arguments&... arguments) {
  Arena sizes(nullptr);
  Task(sizes, p, tiling, arguments...);
  for_each_task(context, useful_threads(p), tiling.count(), sizes.used(),
                [&](int64_t turn, char* scratch) {
                  const Work work = tiling.work(p, task_of_turn(p, turn, tiling.count()));
                  Arena arena(scratch);
                  if (work.rows > 0) Task(arena, p, tiling, arguments...).run(work);
                });
}

}  // namespace torchkeel::cpu

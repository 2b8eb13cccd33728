// Adds new tokens to a cache on the CPU. A task is one token of one sequence.
#pragma once

#include "common/attention/append.h"
#include "cpu/attention/rows.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
class Appender {
  using Io = Rows<Isa, Real>;

 public:
  Appender(const AttentionProblem& p, const AppendProblem& a) : p_(p), a_(a) {}

  void run(int index, int i) {
    if (i < p_.appended) {
      const Slot slot = a_.destination(p_, index, i);
      if (a_.pairs > 0) load_angles(a_.angles(p_, index, i));
      for (int head = 0; head < p_.kv_heads && slot.item >= 0; ++head) {
        const char* key = a_.k.at(index, i, head);
        if (a_.pairs > 0) key = rotate(rotated_, key);
        scatter(p_.k.at(slot.item, slot.row, head), a_.k_cache_step, key, p_.head_size);
        scatter(p_.v.at(slot.item, slot.row, head), a_.v_cache_step, a_.v.at(index, i, head),
                p_.value_size);
      }
    }
    if (a_.pairs == 0 || i >= p_.q_rows) return;
    load_angles(a_.query_angles(p_, index, i));
    for (int head = 0; head < p_.heads; ++head)
      rotate(a_.rotated_q.at(index, i, head), p_.q.at(index, i, head));
  }

 private:
  void load_angles(int64_t offset) {
    load_any(cos_, a_.cos + offset), load_any(sin_, a_.sin + offset);
  }

  void load_any(Real* to, const char* from) const {
    if (std::is_same_v<Real, float> || a_.angle_dtype == DType::kFp64) {
      return Io::load(to, a_.angle_dtype, from, a_.pairs);
    }
    float narrow[kMostHeadSize];
    Rows<Isa, float>::load(narrow, a_.angle_dtype, from, a_.pairs);
    for (int i = 0; i < a_.pairs; ++i) to[i] = narrow[i];
  }

  char* rotate(char* to, const char* from) const {
    Real x[kMostHeadSize], y[kMostHeadSize];
    Io::load(x, p_.dtype, from, p_.head_size);
    std::memcpy(y, x, p_.head_size * sizeof(Real));
    for (int d = 0; d < 2 * a_.pairs; ++d) {
      const AppendProblem::Rotation r = a_.rotation(d);
      y[d] = x[d] * cos_[r.pair] + r.sign * x[r.partner] * sin_[r.pair];
    }
    Io::store(to, p_.dtype, y, p_.head_size);
    return to;
  }

  void scatter(char* to, int64_t step, const char* from, int width) const {
    const int size = size_of(p_.dtype), run = step == 1 ? width : 1;
    for (int d = 0; d < width; d += run)
      std::memmove(to + d * step * size, from + d * size, run * size);
  }

  const AttentionProblem& p_;
  const AppendProblem& a_;
  Real cos_[kMostHeadSize / 2], sin_[kMostHeadSize / 2];
  alignas(Real) char rotated_[kMostHeadSize * sizeof(Real)];
};

template <class Isa, class Real>
void attention_append(const AttentionProblem& p, const AppendProblem& a, const Context& context) {
  const int tokens = greater(p.appended, a.pairs > 0 ? p.q_rows : 0);
  const int64_t count = int64_t{p.batch} * tokens;
  for_each_task(context, count / 16, count, 0, [&](int64_t task, char*) {
    Appender<Isa, Real>(p, a).run(task / tokens, task % tokens);
  });
}

}  // namespace torchkeel::cpu

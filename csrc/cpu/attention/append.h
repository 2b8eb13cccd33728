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

  void run(const AppendProblem::Token& token) {
    const int index = token.index, i = token.i;
    if (index < 0) return;
    if (i < p_.appended) {
      const Slot slot = a_.destination(p_, index, i);
      if (a_.pairs > 0) load_angles(a_.angles(p_, index, i));
      for (int head = 0; head < p_.kv_heads && slot.item >= 0; ++head) {
        write(p_.k.at(slot.item, slot.row, head), a_.k_cache_step, token.in(a_.k, head),
              p_.head_size, a_.pairs > 0, a_.divisor(p_.k_descale, index, head));
        write(p_.v.at(slot.item, slot.row, head), a_.v_cache_step, token.in(a_.v, head),
              p_.value_size, false, a_.divisor(p_.v_descale, index, head));
      }
    }
    if (a_.pairs == 0 || i >= p_.q_rows) return;
    load_angles(a_.query_angles(p_, index, i));
    for (int head = 0; head < p_.heads; ++head) {
      rotate(token.in(p_.q, head));
      Io::store(token.in(a_.rotated_q, head), p_.dtype, values_, p_.head_size);
    }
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

  // Into `values_`.
  void rotate(const char* from) {
    Real x[kMostHeadSize];
    Io::load(x, p_.dtype, from, p_.head_size);
    std::memcpy(values_, x, p_.head_size * sizeof(Real));
    for (int d = 0; d < 2 * a_.pairs; ++d) {
      const AppendProblem::Rotation r = a_.rotation(d);
      values_[d] = x[d] * cos_[r.pair] + r.sign * x[r.partner] * sin_[r.pair];
    }
  }

  // Writes a row of a cache, whose elements are `step` apart.
  void write(char* to, int64_t step, const char* from, int width, bool rotates, float divisor) {
    if (rotates) rotate(from);
    if (p_.has_bytes()) {
      if (!rotates) Io::load(values_, p_.dtype, from, width);
      for (int d = 0; d < width; ++d) to[d * step] = quantised(p_.bytes, values_[d], divisor);
      return;
    }
    if (rotates) Io::store(rotated_, p_.dtype, values_, width), from = rotated_;
    const int size = size_of(p_.dtype), run = step == 1 ? width : 1;
    for (int d = 0; d < width; d += run)
      std::memmove(to + d * step * size, from + d * size, run * size);
  }

  const AttentionProblem& p_;
  const AppendProblem& a_;
  Real cos_[kMostHeadSize / 2], sin_[kMostHeadSize / 2], values_[kMostHeadSize];
  alignas(Real) char rotated_[kMostHeadSize * sizeof(Real)];
};

template <class Isa, class Real>
void attention_append(const AttentionProblem& p, const AppendProblem& a, const Context& context) {
  for_each_task(context, a.tokens(p) / 16, a.tokens(p), 0,
                [&](int64_t task, char*) { Appender<Isa, Real>(p, a).run(a.token(p, task)); });
}

}  // namespace torchkeel::cpu

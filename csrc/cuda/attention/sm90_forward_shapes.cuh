// Chooses the shape of forward attention on sm_90a.
//
// A block has only one warpgroup where more would find no rows, or would leave multiprocessors
// idle. The shapes that a batch's size chooses between have the same step, and so give the same
// bits.
#pragma once

#include "cuda/attention/sm90_forward.cuh"

namespace torchkeel::cuda {
namespace sm90 {

// Steps of 144 keys are the widest that registers hold beside the queries. They are 3 to 5% faster,
// once that outweighs the part of a tile's last block that has no keys.
inline bool gains_by_wide_steps(const AttentionProblem& p) {
  if (mean_seen(p) >= 2500) return true;
  if (!p.is_simple() || p.cache_ends || p.left < p.k_rows) return false;
  // In keys, over the last tiles of a sequence.
  auto cost = [&](int step) {
    int total = 0;
    for (int rows = 0; rows < lesser(p.q_rows, 2500); rows += 128)
      total += ceil_div(clamped(p.k_rows - rows + p.right, 0, p.k_rows), step) * (step + 16);
    return total;
  };
  return cost(144) < cost(128);
}

template <Form kForm, class T, bool kIsBare>
struct Choice {
  // Only the commonest form has shapes for each size of problem.
  static constexpr bool kIsCommon = kForm == Form::kPlain;

  const AttentionProblem& p;
  const Context& context;

  Served serve(Widths<64> sizes) const {
    if constexpr (kIsCommon) {
      // Small tiles are worth more than one round where they are short, or unequal.
      const int rounds = p.k_rows <= 128 ? 3 : is_triangle(p) ? 2 : 1;
      if (small_tiles() <= 3 * rounds * context.multiprocessors) return run<1, 64, 3>(sizes);
    }
    if constexpr (kForm == Form::kPlain || kForm == Form::kPaged) {
      // Where tiles of 256 rows are mostly full, and enough to go round.
      const bool fills = mean_queries(p) > 384 || (!p.q_starts && ceil_div(p.q_rows, 128) == 2);
      if (fills && p.lse_count() >= (p.right == 0 ? 256 : 192) * context.multiprocessors)
        return run<4, 64>(sizes);
    }
    return run<2, 64, 2>(sizes);
  }

  Served serve(Widths<128> sizes) const {
    if constexpr (kForm == Form::kCache) {
      if (has_few_rows()) return run<1, 64, 2>(sizes);
    } else if constexpr (kForm == Form::kPlain) {
      auto narrow = [&](auto sizes) {
        return mean_queries(p) > 64 && !is_small(2) ? run<4, 64>(sizes) : run<1, 64, 2>(sizes);
      };
      if (p.widest() <= 96) return p.widest() <= 80 ? narrow(Widths<80>{}) : narrow(Widths<96>{});
    }
    if constexpr (kIsCommon && kIsBare) {
      if (gains_by_wide_steps(p)) return is_small() ? run<1, 144>(sizes) : run<2, 144>(sizes);
    }
    if constexpr (kIsCommon) {
      if (is_small()) return run<1, 128>(sizes);
    }
    return run<2, 128>(sizes);
  }

  Served serve(Widths<256> sizes) const {
    if constexpr (kForm == Form::kCache || kIsCommon) {
      if (kIsCommon ? is_small() : has_few_rows()) return run<1, 64>(sizes);
    }
    return run<2, 64>(sizes);
  }

  template <class Sizes>
  Served serve(Sizes sizes) const {
    return run<2, Sizes::kValue <= 128 ? 128 : 64 / Sizes::kSlices>(sizes);
  }

 private:
  int small_tiles() const { return Tiling(p, Owns::kQueries, 64, 1).count(); }

  // Whether blocks of one warpgroup take all in one round. In one sequence's triangle, that is a
  // long tile and a short one.
  bool is_small(int resident = 1) const {
    const int each = p.batch == 1 && is_triangle(p) ? 2 : 1;
    return small_tiles() <= each * resident * context.multiprocessors;
  }

  bool has_few_rows() const { return !p.q_starts && int64_t{p.q_rows} * p.group() <= 64; }

  template <int kGroups, int kStep, int kResident = 1, class Sizes>
  Served run(Sizes) const {
    using Shape = ForwardShape<Sizes, kForm, kGroups, kStep, kResident>;
    return forward<T, std::conditional_t<kIsBare, Bare<Shape>, Shape>>(p, context);
  }
};

}  // namespace sm90

template <Form kForm, class T, int kHead>
Served attention_sm90(const AttentionProblem& p, const Context& context) {
  using namespace sm90;
  if constexpr (kForm == Form::kCache && kHead <= 128) {
    if (!reads_a_cache(p)) return attention_sm90<Form::kPaged, T, kHead>(p, context);
  }
  return with_widths<kHead, kForm>(p, [&](auto sizes) {
    if constexpr (kForm == Form::kPlain || (kForm != Form::kPairs && kHead == 128)) {
      if (Scoring<float>(p.scores).is_plain())
        return Choice<kForm, T, true>{p, context}.serve(sizes);
    }
    return Choice<kForm, T, false>{p, context}.serve(sizes);
  });
}

template <class T, int kHead>
Served attention_bytes_sm90(const AttentionProblem& p, const Context& context) {
  using namespace sm90;
  constexpr int kStep = kHead <= 128 ? 128 : 64;
  if constexpr (kHead == 128 && std::is_same_v<T, bf16>) {
    if (p.bytes == ByteType::kE4m3 && p.query_bytes == p.bytes)
      return forward<T, ForwardShape<Widths<kHead>, Form::kCache, 2, kStep, 1, Operands::kFp8>>(
          p, context);
  }
  return forward<T, ForwardShape<Widths<kHead>, Form::kCache, 2, kStep, 1, Operands::kWidened>>(
      p, context);
}

}  // namespace torchkeel::cuda

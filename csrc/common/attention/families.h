// Which family's kernel serves a call. A call needs only its own family, but where the build has
// one that suits its shape better, that one is used.
#pragma once

#include <keel/receipt.h>

#include "common/attention/problem.h"
#include "common/kernel_name.h"

namespace torchkeel {

constexpr const char* family_name(Family family) {
  constexpr const char* kNames[] = {"attention_forward", "attention_prefill", "attention_decode",
                                    "attention_backward"};
  return kNames[static_cast<int>(family)];
}

// Masks, a bias and sinks need this one as well.
inline constexpr const char* kMasksFamily = "attention_masks";

// Calls `f` with the family, as an integral_constant.
template <class F>
void with_family(const AttentionProblem& p, bool has_few_queries, F&& f) {
  using keel::receipt::has_family;
  const Family tiled = p.pages ? Family::kPrefill : Family::kForward;
  // Backward must find the very products that forward did, and decoding sums them in another order.
  // Its merge reads every row.
  const bool decodes =
      p.scores.dropout == 0 && !p.softmax && !p.q_used && (has_few_queries || p.splits > 1);
  if (has_family(family_name(Family::kDecode)) && (decodes || !has_family(family_name(tiled)))) {
    return f(std::integral_constant<Family, Family::kDecode>{});
  }
  p.pages ? f(std::integral_constant<Family, Family::kPrefill>{})
          : f(std::integral_constant<Family, Family::kForward>{});
}

}  // namespace torchkeel

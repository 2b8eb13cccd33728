// What the receipt put into this library, for `if constexpr` in dispatch code.
#pragma once

#include <string_view>

namespace keel::receipt {
namespace detail {

struct Omission {
  std::string_view family, remedy;
};

// Defines kUnits and kOmissions. Each ends with an empty entry, as an array can't have none.
#include "keel_receipt.inc"

// Each `take` removes the first dot-separated word of `unit`, and says whether it was `value`.
constexpr std::string_view next_word(std::string_view& unit) {
  const std::string_view word = unit.substr(0, unit.find('.'));
  unit.remove_prefix(word.size() < unit.size() ? word.size() + 1 : word.size());
  return word;
}

constexpr bool take(std::string_view& unit, std::string_view value) {
  return next_word(unit) == value;
}

constexpr bool take(std::string_view& unit, int value) {
  int number = 0;
  for (const char digit : next_word(unit)) number = number * 10 + (digit - '0');
  return number == value;
}

}  // namespace detail

// Empty if the build has `family`. Otherwise a sentence that says which receipts have it.
constexpr std::string_view remedy(std::string_view family) {
  for (const detail::Omission& omission : detail::kOmissions) {
    if (omission.family == family) return omission.remedy;
  }
  return "";
}

constexpr bool has_family(std::string_view family) { return remedy(family).empty(); }

// Whether `kernel` was compiled for these values of its axes, given in the catalogue's order:
// has("attention_forward_sm90", "bf16", 128).
template <class... Values>
constexpr bool has(std::string_view kernel, Values... values) {
  for (std::string_view unit : detail::kUnits) {
    if (detail::take(unit, kernel) && (detail::take(unit, values) && ...)) return true;
  }
  return false;
}

}  // namespace keel::receipt

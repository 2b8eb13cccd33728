// Errors that reach Python as their own text. Knows nothing of torch, so kernels may use it.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace keel {

// Every C++ error arrives in Python as a plain RuntimeError. The loader's `translate` looks for
// these openings, and gives the error a more specific class.
inline constexpr const char* kUnsupported = "unsupported: ";
inline constexpr const char* kOutOfMemory = "out of memory: ";

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  auto append = [&text](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      text += std::to_string(part);
    } else {
      text += std::string_view(part);
    }
  };
  (append(parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw std::runtime_error(concat(parts...));
}

}  // namespace keel

// Raises unless `condition` holds. The message's parts are evaluated only if it doesn't.
#define KEEL_CHECK(condition, ...)               \
  do {                                           \
    if (!(condition)) ::keel::fail(__VA_ARGS__); \
  } while (false)

// torch's exceptions, and the macros that throw them.
#pragma once

#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/macros/Macros.h>
#include <torch/headeronly/version.h>

#include <cassert>
#include <cstdio>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace keel::compat {

// Not in c10: an exception is matched by its name, and torch would take ours for its own.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  const char* what_without_backtrace() const noexcept { return what(); }
  std::string msg() const { return what(); }
  // The class in Python's builtins.
  virtual const char* python_class() const { return "RuntimeError"; }
};

#define KEEL_COMPAT_ERROR(Name, Python)                           \
  struct Name : Error {                                           \
    explicit Name(const std::string& text = "") : Error(text) {}  \
    const char* python_class() const override { return #Python; } \
  }
KEEL_COMPAT_ERROR(IndexError, IndexError);
KEEL_COMPAT_ERROR(NotImplementedError, NotImplementedError);
KEEL_COMPAT_ERROR(TypeError, TypeError);
KEEL_COMPAT_ERROR(ValueError, ValueError);

template <class T>
void print(std::ostream& out, const T& value) {
  out << value;
}

template <class T>
void print(std::ostream& out, const std::vector<T>& values) {
  for (size_t i = 0; i < values.size(); ++i) print(out << (i ? " " : ""), values[i]);
}

template <class T>
void print(std::ostream& out, const std::optional<T>& value) {
  value ? print(out, *value) : print(out, "std::nullopt");
}

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  (::keel::compat::print(out, parts), ...);
  return out.str();
}

// Out of line, so that a check costs a hot function one branch.
template <class Kind, class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const char* fallback,
                                                       const Parts&... parts) {
  throw Kind(sizeof...(Parts) ? ::keel::compat::str(parts...) : fallback);
}

// What LOG and CHECK write to.
struct Line {
  ~Line() noexcept(false) {
    if (throws) throw Error(text.str());
    if (shows) std::fprintf(stderr, "%s\n", text.str().c_str());
  }
  bool throws, shows = true;
  std::ostringstream text;
};

[[noreturn]] void shim_failed(const char* shim);

}  // namespace keel::compat

namespace c10 {
using keel::compat::Error;
using keel::compat::IndexError;
using keel::compat::NotImplementedError;
using keel::compat::str;
using keel::compat::TypeError;
using keel::compat::ValueError;
}  // namespace c10

namespace torch {
using namespace at;
}

#define KEEL_SHIM(shim, ...) (shim(__VA_ARGS__) ? ::keel::compat::shim_failed(#shim) : void())

// Sources rely on these being a whole `if`, which needs no semicolon after it.
#define TORCH_CHECK_WITH(Kind, condition, ...)                                              \
  if (C10_UNLIKELY(!(condition))) {                                                         \
    ::keel::compat::fail<::c10::Kind>("Expected " #condition " to be true, but got false.", \
                                      ##__VA_ARGS__);                                       \
  }
#define TORCH_INTERNAL_ASSERT(condition, ...)                                                      \
  if (C10_UNLIKELY(!(condition))) {                                                                \
    ::keel::compat::fail<::c10::Error>("", #condition " INTERNAL ASSERT FAILED at " __FILE__, ":", \
                                       __LINE__, ". ", ##__VA_ARGS__);                             \
  }

#define TORCH_CHECK(...) TORCH_CHECK_WITH(Error, __VA_ARGS__)
#define TORCH_CHECK_INDEX(...) TORCH_CHECK_WITH(IndexError, __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(...) TORCH_CHECK_WITH(NotImplementedError, __VA_ARGS__)
#define TORCH_CHECK_TYPE(...) TORCH_CHECK_WITH(TypeError, __VA_ARGS__)
#define TORCH_CHECK_VALUE(...) TORCH_CHECK_WITH(ValueError, __VA_ARGS__)
#define TORCH_SYM_CHECK(...) TORCH_CHECK(__VA_ARGS__)
#define TORCH_CHECK_ARG(condition, position, ...) \
  TORCH_CHECK(condition, "invalid argument ", position, ": ", __VA_ARGS__)
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...) \
  while (false) TORCH_INTERNAL_ASSERT(__VA_ARGS__)

#define KEEL_COMPAT_COMPARE(a, sign, b) \
  TORCH_CHECK((a)sign(b), "Check failed: " #a " " #sign " " #b " (", (a), " vs. ", (b), ").")
#define TORCH_CHECK_EQ(a, b) KEEL_COMPAT_COMPARE(a, ==, b)
#define TORCH_CHECK_NE(a, b) KEEL_COMPAT_COMPARE(a, !=, b)
#define TORCH_CHECK_LE(a, b) KEEL_COMPAT_COMPARE(a, <=, b)
#define TORCH_CHECK_LT(a, b) KEEL_COMPAT_COMPARE(a, <, b)
#define TORCH_CHECK_GE(a, b) KEEL_COMPAT_COMPARE(a, >=, b)
#define TORCH_CHECK_GT(a, b) KEEL_COMPAT_COMPARE(a, >, b)

#define KEEL_COMPAT_STATEMENT(...) \
  do {                             \
    __VA_ARGS__;                   \
  } while (false)
#define AT_ASSERT(...) KEEL_COMPAT_STATEMENT(TORCH_INTERNAL_ASSERT(__VA_ARGS__))
#define AT_ASSERTM(...) AT_ASSERT(__VA_ARGS__)
#define AT_ERROR(...) KEEL_COMPAT_STATEMENT(throw ::c10::Error(::c10::str(__VA_ARGS__)))
#define C10_THROW_ERROR(Kind, message) throw ::c10::Kind(message)

#ifndef CHECK
#define CHECK(condition) \
  while (!(condition)) ::keel::compat::Line{true}.text << "Check failed: " #condition " "
#endif
#define LOG(severity) ::keel::compat::Line{#severity[0] == 'F', #severity[0] != 'I'}.text

#define TORCH_WARN(...) \
  aoti_torch_warn(__func__, __FILE__, __LINE__, ::c10::str(__VA_ARGS__).c_str());
#define TORCH_WARN_ONCE(...)                                                   \
  [[maybe_unused]] static const bool C10_CONCATENATE(warned, __LINE__) = [&] { \
    TORCH_WARN(__VA_ARGS__);                                                   \
    return true;                                                               \
  }()

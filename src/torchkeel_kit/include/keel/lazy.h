// The table of functions through which a LAZY library is called. Knows nothing of torch.
//
//   struct Heavy {                                    // in a header that both sides include
//     static constexpr uint32_t kVersion = 1;
//     keel::lazy::Function<float*, int64_t> sort;
//   };
//   KEEL_LAZY_DECLARE(heavy, Heavy);
//
//   KEEL_LAZY_EXPORT(heavy, keel::lazy::entry<sort>);  // in the lazy library
//   heavy->sort(values, count);                        // in an ordinary one
#pragma once

#include <keel/error.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <type_traits>

namespace keel::lazy {

// Where a function leaves the text of its error. No exception crosses the table.
struct ErrorSink {
  void (*report)(void* owner, const char* message);
  void* owner;
};

// One C function pointer. It has no default, so a table that leaves one out doesn't compile.
template <class... Arguments>
class Function {
  static_assert((std::is_trivially_copyable_v<std::remove_reference_t<Arguments>> && ...),
                "a lazy function takes only numbers, pointers and plain structs");

 public:
  using Pointer = void (*)(ErrorSink, Arguments...);

  constexpr Function(Pointer pointer) : pointer_(pointer) {}

  void operator()(Arguments... arguments) const {
    std::exception_ptr error;
    auto report = [](void* owner, const char* message) {
      *static_cast<std::exception_ptr*>(owner) =
          std::make_exception_ptr(std::runtime_error(message));
    };
    pointer_({report, &error}, arguments...);
    if (error) std::rethrow_exception(error);
  }

 private:
  Pointer pointer_;
};

namespace detail {

template <auto kFunction, class... Arguments>
constexpr auto guarded(void (*)(Arguments...)) {
  return +[](ErrorSink sink, Arguments... arguments) {
    try {
      kFunction(arguments...);
    } catch (const std::exception& error) {
      sink.report(sink.owner, error.what());
    }
  };
}

}  // namespace detail

// A table's entry for `kFunction`, which returns nothing and may throw.
template <auto kFunction>
inline constexpr auto entry = detail::guarded<kFunction>(kFunction);

// The one symbol that a lazy library exports.
struct Table {
  static constexpr uint32_t kFormat = 1;

  uint32_t format;  // of this struct
  uint32_t version, bytes;
  const char* build;
  const void* functions;
};

// What a caller knows of a lazy library. keel_add_library generates the definition.
struct Library {
  const char* file;  // from the caller's folder; empty if it is linked in
  const char* symbol;
  const char* build;  // the distribution, its version and the backend
  std::atomic<const Table*> table;
};

// The library's absolute path. Empty if it is linked in.
std::string path_of(const Library& library);

// Loads the library unless another thread has, and checks its table. A failure is not remembered.
const Table* load(Library& library, uint32_t version, uint32_t bytes);

template <class Functions>
struct Stubs {
  using Type = Functions;

  // Loads the library at first use. Raises an `unsupported` error if that can't be done.
  const Functions* get() const {
    const Table* table = library.table.load(std::memory_order_acquire);
    if (table == nullptr) table = load(library, Functions::kVersion, sizeof(Functions));
    return static_cast<const Functions*>(table->functions);
  }

  const Functions* operator->() const { return get(); }

  std::string path() const { return path_of(library); }

  Library& library;
};

}  // namespace keel::lazy

// Declares the stubs `name` of the CMake target `name`. Only callers are given the definition of
// keel_lazy_<name>, so a lazy library that calls its own stubs fails to link and can't recurse.
#define KEEL_LAZY_DECLARE(name, Functions)           \
  extern "C" ::keel::lazy::Library keel_lazy_##name; \
  inline constexpr ::keel::lazy::Stubs<Functions> name { keel_lazy_##name }

// Defines the table, from one entry for each of its functions, in order.
#define KEEL_LAZY_EXPORT(name, ...)                                                              \
  constexpr decltype(name)::Type keel_lazy_functions_##name{__VA_ARGS__};                        \
  extern "C" [[gnu::visibility("default")]] const ::keel::lazy::Table keel_lazy_table_##name = { \
      ::keel::lazy::Table::kFormat, decltype(name)::Type::kVersion,                              \
      sizeof(keel_lazy_functions_##name), KEEL_LAZY_BUILD, &keel_lazy_functions_##name}

// What a CPU kernel is given besides its problem: the path to take, and torch's threads.
#pragma once

#include <atomic>
#include <cstddef>

#include "common/grouped/problem.h"
#include "cpu/arch/isas.h"

namespace torchkeel::cpu {

template <class List>
struct Paths;

template <class... Isa>
struct Paths<IsaList<Isa...>> {
  static constexpr const char* kNames[] = {Isa::kName...};
  static constexpr CpuFeatures kNeeds[] = {Isa::kNeeds...};
};

// A place in `Isas`. A path may run the kernels of each instruction set whose features it has.
enum class Path : int {};
inline constexpr auto& kPathNames = Paths<Isas>::kNames;
inline constexpr auto& kPathNeeds = Paths<Isas>::kNeeds;

// Offers `f` each instruction set of a path, the most preferred first, until it returns true.
template <class F, class Isa, class... Better>
bool with_isa(Path path, F&& f, IsaList<Isa, Better...>) {
  if constexpr (sizeof...(Better) > 0) {
    if (with_isa(path, f, IsaList<Better...>{})) return true;
  }
  return (Isa::kNeeds & ~kPathNeeds[static_cast<int>(path)]) == 0 && f(Isa{});
}

template <class F>
bool with_isa(Path path, F&& f) {
  return with_isa(path, f, Isas{});
}

// The best path that this CPU has and TORCHKEEL_CPU allows.
Path choose_path();

struct Context {
  Path path;
  int threads;
  // Calls `work(worker, argument)` once for each worker below `workers`, on torch's threads.
  void (*run_workers)(int workers, void (*work)(int, void*), void* argument);
  // torch's own GEMM over `batch` products, whose matrices lie the given strides apart.
  void (*library_gemm)(DType, const Gemm&, int64_t batch, const int64_t (&strides)[3]);
};

// Uninitialised memory, aligned to a cache line. A little of it lies on the stack, since an aligned
// allocation would be a twentieth of a small call.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  TK_INLINE char* get() const { return memory_; }

 private:
  alignas(64) char little_[4096];
  char* const memory_;
};

// Says that all of this memory is about to be written. malloc maps a large block afresh each time,
// and the faults of its small pages can take longer than the products that fill them.
void expect_writes(void* memory, size_t bytes);

// Calls `task(index, scratch)` for each index below `count`. Workers take the next index as they
// come free, which balances uneven tasks. `task` must not throw: its message would be lost.
template <class Task>
void for_each_task(const Context& context, int64_t workers, int64_t count, size_t scratch_bytes,
                   const Task& task) {
  if (count == 0) return;
  workers = clamped(workers, 1, lesser(context.threads, count));
  scratch_bytes = round_up(scratch_bytes, size_t{64});
  const Scratch scratch(workers * scratch_bytes);
  std::atomic<int64_t> next{0};
  auto work = [&](int worker) {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      task(i, scratch.get() + worker * scratch_bytes);
    }
  };
  if (workers == 1) return work(0);
  context.run_workers(
      workers, [](int worker, void* f) { (*static_cast<decltype(work)*>(f))(worker); }, &work);
}

}  // namespace torchkeel::cpu

// The CPU's lazy library: chooses the instruction set, and shares a batch among torch's threads.
#include <keel/receipt.h>

#include <algorithm>

#include "common/kernel_name.h"
#include "common/linalg/cholesky.h"
#include "common/linalg/eigh.h"
#include "common/linalg/solve.h"
#include "common/linalg/table.h"
#include "cpu/linalg/lanes.h"

namespace torchkeel::linalg {
namespace {

// About 20 microseconds' work, in cells times order: less would not repay waking a thread.
constexpr int64_t kWorkPerThread = 16 << 10;

template <class Algorithm, class Isa, class T>
void share(const typename Algorithm::Problem& p, const Context& context) {
  constexpr int kLanes = Isa::kBytes / sizeof(T);
  const int64_t tasks = Algorithm::tasks(p), cells = Algorithm::cells(p);
  const int64_t groups = ceil_div(tasks, kLanes), work = cells * (p.n + kLanes);
  // Threads that took tiny groups one by one would fight over the counter and the outputs' lines.
  const int64_t run = ceil_div(kWorkPerThread, work), runs = ceil_div(groups, run);
  cpu::for_each_task(context, runs, runs, cells * Isa::kBytes, [&](int64_t index, char* scratch) {
    const int64_t end = lesser(tasks, (index + 1) * run * kLanes);
    for (int64_t first = index * run * kLanes; first < end; first += kLanes) {
      cpu::LinalgLanes<Isa, T>::run(p, first, lesser(kLanes, end - first), scratch);
    }
  });
}

template <class Algorithm, class T>
void choose(const typename Algorithm::Problem& p, const Context& context) {
  cpu::with_isa(context.path, [&](auto isa) {
    using Isa = decltype(isa);
    constexpr bool kIsBuilt = keel::receipt::has(KernelName("linalg", Isa::kKernels), kTypeName<T>);
    if constexpr (kIsBuilt) share<Algorithm, Isa, T>(p, context);
    return kIsBuilt;
  });
}

template <class Algorithm>
void run(const typename Algorithm::Problem& p, const Context& context) {
  KEEL_CHECK(p.n <= kLargestOnCpu, keel::kUnsupported, "the CPU's kernels take matrices up to ",
             kLargestOnCpu, " by ", kLargestOnCpu, ", found ", p.n,
             ". Call torchkeel.linalg, which hands larger ones to torch.");
  (p.dtype == DType::kFp32 ? choose<Algorithm, fp32> : choose<Algorithm, fp64>)(p, context);
}

void require_waiting(const Context&) {}

void any_failed(const Problem& p, const Context&, bool* failed) {
  *failed = std::any_of(p.info, p.info + p.batch, [](int32_t code) { return code != 0; });
}

}  // namespace

namespace lazy {
using keel::lazy::entry;
KEEL_LAZY_EXPORT(linalg, entry<run<Eigh>>, entry<run<Cholesky>>, entry<run<Solve>>,
                 entry<require_waiting>, entry<any_failed>);
}  // namespace lazy

}  // namespace torchkeel::linalg

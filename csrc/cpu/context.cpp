// Compiled with no instruction-set flags: with them, the detection itself could raise SIGILL.
#include "cpu/context.h"

#include <keel/path_cap.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "cpu/arch/detect.h"

namespace torchkeel::cpu {
namespace {

char* allocate(size_t bytes) {
  void* memory = std::aligned_alloc(64, round_up(bytes, size_t{64}));
  KEEL_CHECK(memory != nullptr, keel::kOutOfMemory, "could not allocate ", bytes,
             " bytes of working space on cpu. Free some memory, or use fewer threads.");
  return static_cast<char*>(memory);
}

}  // namespace

Path choose_path() {
  static const CpuFeatures present = detect_features();
  int path = keel::path_cap("TORCHKEEL_CPU", kPathNames);
  while ((kPathNeeds[path] & ~present) != 0) --path;
  return static_cast<Path>(path);
}

void expect_writes(void* memory, size_t bytes) {
  // glibc reuses smaller blocks, whose pages are then present.
  constexpr uintptr_t kLeast = 32 << 20, kHugePage = 2 << 20;
  if (bytes < kLeast) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory), first = round_up(start, kHugePage);
  // It is only advice, so a system without huge pages may refuse it.
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

Scratch::Scratch(size_t bytes) : memory_(bytes <= sizeof(little_) ? little_ : allocate(bytes)) {}

Scratch::~Scratch() {
  if (memory_ != little_) std::free(memory_);
}

}  // namespace torchkeel::cpu

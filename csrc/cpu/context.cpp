// Compiled with no instruction-set flags: with them, the detection itself could raise SIGILL.
#include "cpu/context.h"

#include <keel/path_cap.h>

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

Scratch::Scratch(size_t bytes) : memory_(bytes <= sizeof(little_) ? little_ : allocate(bytes)) {}

Scratch::~Scratch() {
  if (memory_ != little_) std::free(memory_);
}

}  // namespace torchkeel::cpu

#pragma once
#include <cstdlib>
namespace torchkeel::cuda {
inline int variant(const char* name) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : 0;
}
}  // namespace torchkeel::cuda

// KEEL_CPU, TORCHKEEL_CUDA and their like: the highest path that a library may take.
#pragma once

#include <keel/error.h>
#include <strings.h>

#include <cstdlib>

namespace keel {

// The index in `names` of the path that `variable` names; the last one if it is unset.
template <int kCount>
int path_cap(const char* variable, const char* const (&names)[kCount]) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return kCount - 1;
  for (int i = 0; i < kCount; ++i) {
    if (strcasecmp(value, names[i]) == 0) return i;
  }
  std::string listed;
  for (const char* name : names) listed += concat(listed.empty() ? "" : ", ", name);
  fail(variable, " is '", value, "'. Unset it, or choose from: ", listed, ".");
}

}  // namespace keel

#include "heavy.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

template <class T>
void scale(T* values, int64_t count);

namespace {

// Makes each load visible, and long enough for other threads to arrive in the midst of it.
const bool ready = [] {
  if (const char* log = std::getenv("DEMO_LOAD_LOG")) {
    FILE* file = std::fopen(log, "a");
    std::fputs("load\n", file);
    std::fclose(file);
    usleep(300'000);
  }
  return true;
}();

void scale_if_ready(float* values, int64_t count) {
  KEEL_CHECK(ready, "called before the library was initialised");
  scale(values, count);
}

}  // namespace

KEEL_LAZY_EXPORT(heavy, keel::lazy::entry<scale_if_ready>);

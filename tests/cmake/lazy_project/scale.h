#pragma once

#include "heavy.h"

template <class T>
void scale(T* values, int64_t count) {
  KEEL_CHECK(count > 0, "twice: x is empty.");
  for (int64_t i = 0; i < count; ++i) values[i] *= factor();
}

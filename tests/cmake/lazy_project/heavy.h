#pragma once

#include <keel/lazy.h>

struct Heavy {
  static constexpr uint32_t kVersion = 1;
  keel::lazy::Function<float*, int64_t> scale;
};
KEEL_LAZY_DECLARE(heavy, Heavy);

int factor();

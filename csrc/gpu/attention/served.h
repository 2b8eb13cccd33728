// What a backend's tuned kernels did with a call of attention.
#pragma once

namespace torchkeel::gpu {

enum class Served {
  kNo,
  kButForLargePeaks,  // see Scope in rows.h
  kYes,
  kAndGuarded,  // in forward, they also saw to bad indices
  kAndBias,     // in backward, they also found the bias's gradient
};

}  // namespace torchkeel::gpu

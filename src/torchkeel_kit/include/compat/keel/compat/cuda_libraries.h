// <ATen/cuda/CUDAContext.h> brings NVIDIA's libraries too. A port calls those that torch has
// loaded.
#pragma once

#include <cublas_v2.h>
#include <cusparse.h>
#include <keel/compat/cuda.h>
#include <keel/compat/torch.h>

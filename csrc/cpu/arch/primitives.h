// The Primitives of the architecture that is being compiled for.
#pragma once

#include "cpu/primitives.h"

#if defined(__x86_64__)
#include "cpu/arch/x86_64/primitives.h"
#elif defined(__aarch64__)
#include "cpu/arch/aarch64/primitives.h"
#endif

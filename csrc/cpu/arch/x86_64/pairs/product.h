// A product of up to 32 by 32 sums of bf16 terms, on the unit that this file is compiled for.
//
// While a Scope is alive, construct a Product, call `add_terms` one or more times, and `finish`
// with the same sums. It may write all 32 by 32, whatever its rows and columns. In `add_terms`,
// `ahead` takes `pace` steps for each 32 terms, and kPassing says that A need not be kept in L1.
#pragma once

#if defined(__AMX_BF16__)
#include "cpu/arch/x86_64/pairs/tile_product.h"
#else
#include "cpu/arch/x86_64/pairs/vector_product.h"
#endif

// What an architecture supplies to the tilings of cpu/pairs/, for the unit that is being compiled:
//
// S, kGroup: its vectors of float, and the terms that lie side by side in B.
// pack_lines<side>(to, line_at, lines, depth): packs rows of A, or columns of B, into an even
// number
//   of panels. The terms of line i lie side by side at `line_at(i)`.
// pack_terms<side>(to, term_at, lines, depth): the same, where term k of all lines is at
// `term_at(k)`. put(to, rows): rounds kGroup terms of one vector's columns into their place in B.
// Product: up to 32 by 32 sums. While a Scope is alive, construct one, call `add_terms` one or more
//   times, and `finish` with the same sums. It may write all 32 by 32, whatever its rows and
//   columns. In `add_terms`, `ahead` takes `pace` steps for each 32 terms, and kPassing says that A
//   need not be kept in L1.
#pragma once

#if defined(__aarch64__)
#include "cpu/arch/aarch64/pairs/product.h"
#elif defined(__AMX_BF16__)
#include "cpu/arch/x86_64/pairs/tile_product.h"
#else
#include "cpu/arch/x86_64/pairs/vector_product.h"
#endif

// The inner loop of a whole register tile on NEON, in assembly: it needs all 32 registers, and gcc
// spills. v0 to v23 are 6 rows of 4 vectors of sums, v24 to v29 hold A, and v30 and v31 hold B.
// A is loaded by vectors, along whichever way it lies, and each product takes a lane of one.
#pragma once

#include "cpu/primitives.h"

namespace torchkeel::cpu {

template <class Isa, class Real>
struct NeonTile {
  using Sums = typename GenericPrimitives<Isa, Real>::Vec[6][4];

  // Sets `sums` to a b. `terms` is a multiple of the lanes, above 0, and `a_row` or `a_col` is 1.
  TK_INLINE static void whole_tile(Sums& sums, const Real* a, int64_t a_row, int64_t a_col,
                                   const Real* b, int64_t b_row, int64_t terms) {
    const int64_t far = (a_col == 1 ? a_row : a_col) * sizeof(Real);
    asm volatile(R"(
        .macro product sum, b, a, lane
          .if %c[size] == 4
            fmla v\sum\().4s, v\b\().4s, v\a\().s[\lane]
          .else
            fmla v\sum\().2d, v\b\().2d, v\a\().d[\lane]
          .endif
        .endm
        // A column of sums, given each row's register and lane.
        .macro column b, s0, s1, s2, s3, s4, s5, a0, l0, a1, l1, a2, l2, a3, l3, a4, l4, a5, l5
          product \s0, \b, \a0, \l0; product \s1, \b, \a1, \l1; product \s2, \b, \a2, \l2
          product \s3, \b, \a3, \l3; product \s4, \b, \a4, \l4; product \s5, \b, \a5, \l5
        .endm
        .macro term factors:vararg
          ldp q30, q31, [%[b]]
          column 30, 0, 4, 8, 12, 16, 20, \factors
          column 31, 1, 5, 9, 13, 17, 21, \factors
          ldp q30, q31, [%[b], 32]
          add %[b], %[b], %[b_row]
          column 30, 2, 6, 10, 14, 18, 22, \factors
          column 31, 3, 7, 11, 15, 19, 23, \factors
        .endm
        .macro each_sum what
          .irp i, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23
            \what \i
          .endr
        .endm
        .macro clear i; movi v\i\().2d, 0; .endm
        .macro keep i; str q\i, [%[sums], 16 * \i]; .endm

        each_sum clear
        cmp %[a_col], 1
        b.ne 2f
      1:
        ldr q24, [%[a]];            ldr q25, [%[a], %[far]];  ldr q26, [%[a], %[far2]]
        ldr q27, [%[a], %[far3]];   ldr q28, [%[a], %[far4]]; ldr q29, [%[a], %[far5]]
        add %[a], %[a], 16
        .irp k, 0, 1, 2, 3
          .if \k * %c[size] < 16
            term 24, \k, 25, \k, 26, \k, 27, \k, 28, \k, 29, \k
          .endif
        .endr
        subs %[terms], %[terms], 16 / %c[size]
        b.ne 1b
        b 3f
      2:
        .rept 2
          .if %c[size] == 4
            ldr q24, [%[a]]; ldr d25, [%[a], 16]
            term 24, 0, 24, 1, 24, 2, 24, 3, 25, 0, 25, 1
          .else
            ldp q24, q25, [%[a]]; ldr q26, [%[a], 32]
            term 24, 0, 24, 1, 25, 0, 25, 1, 26, 0, 26, 1
          .endif
          add %[a], %[a], %[far]
        .endr
        subs %[terms], %[terms], 2
        b.ne 2b
      3:
        each_sum keep
        .irp name, product, column, term, each_sum, clear, keep
          .purgem \name
        .endr
      )"
                 : [a] "+&r"(a), [b] "+&r"(b), [terms] "+&r"(terms)
                 : [sums] "r"(sums), [a_col] "r"(a_col), [b_row] "r"(b_row * sizeof(Real)),
                   [far] "r"(far), [far2] "r"(2 * far), [far3] "r"(3 * far), [far4] "r"(4 * far),
                   [far5] "r"(5 * far), [size] "i"(sizeof(Real))
                 : "cc", "memory", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9",
                   "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20",
                   "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31");
  }
};

}  // namespace torchkeel::cpu

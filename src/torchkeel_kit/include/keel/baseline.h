// `keel build` puts this before every source. Code that runs on every CPU must not be compiled for
// a better one. SSE3 passes, since conda-forge's compilers turn it on and torch needs it too.

#if defined(__x86_64__) && !defined(KEEL_CPU_IS_CHECKED) &&                                 \
    (defined(__SSSE3__) || defined(__POPCNT__) || defined(__BMI__) || defined(__BMI2__) ||  \
     defined(__LZCNT__) || defined(__MOVBE__) || defined(__AES__) || defined(__PCLMUL__) || \
     defined(__SSE4A__) || defined(__ADX__) || defined(__SHA__) || defined(__GFNI__))
// clang-format off
#error "A flag such as -march or -mavx2 makes this file need more than a plain x86-64 CPU, so the package would die of SIGILL on others. Remove that flag, and list the file under EACH_CPU in keel_add_library. If your own code checks the CPU before it calls into this file, define KEEL_CPU_IS_CHECKED for this file alone."
// clang-format on
#endif

#if defined(__aarch64__) && !defined(KEEL_CPU_IS_CHECKED) &&                        \
    (defined(__ARM_FEATURE_ATOMICS) || defined(__ARM_FEATURE_DOTPROD) ||            \
     defined(__ARM_FEATURE_SVE) || defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC) || \
     defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC))
// clang-format off
#error "A flag such as -march or -mcpu makes this file need more than a plain ARMv8-A CPU, so the package would die of SIGILL on others. Remove that flag. If your own code checks the CPU before it calls into this file, define KEEL_CPU_IS_CHECKED for this file alone."
// clang-format on
#endif

# The lazy library of torchkeel.linalg. Its bindings, ops/linalg.cpp, belong to the library `ops`.
if(KEEL_BACKEND STREQUAL "cuda")
  set(linalg_sources
    csrc/cuda/linalg/library.cpp csrc/cuda/linalg/vendor.cpp csrc/cuda/linalg/failures.cu)
else()
  set(linalg_sources csrc/cpu/linalg/library.cpp csrc/cpu/context.cpp)
endif()

keel_add_library(linalg BACKEND ${KEEL_BACKEND} LAZY SOURCES ${linalg_sources}
  CATALOGUE csrc/kernels.toml FAMILIES linalg)

target_include_directories(linalg PRIVATE csrc)
# As for `ops`. With errno, a square root could not be a vector instruction.
target_compile_options(linalg PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=fast;-fno-strict-aliasing;-fno-math-errno>")

# Builds one backend, named by KEEL_BACKEND. Kernel templates are listed in csrc/kernels.toml.
cmake_minimum_required(VERSION 3.25...4.3)
project(torchkeel LANGUAGES CXX)

find_package(Keel CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/cmake" NO_DEFAULT_PATH)

include(csrc/linalg.cmake)

set(bindings csrc/ops/attention.cpp csrc/ops/grouped.cpp csrc/ops/linalg.cpp csrc/ops/path.cpp)

if(KEEL_BACKEND STREQUAL "cuda")
  keel_add_library(ops BACKEND cuda TORCH_MIN 2.10 CATALOGUE csrc/kernels.toml USES cutlass
    SOURCES ${bindings} csrc/cuda/context.cpp csrc/cuda/tensor_map.cpp
            csrc/cuda/attention/dispatch.cpp csrc/cuda/grouped/dispatch.cpp)
else()
  keel_add_library(ops BACKEND ${KEEL_BACKEND} TORCH_MIN 2.10 CATALOGUE csrc/kernels.toml
    SOURCES ${bindings} csrc/cpu/context.cpp csrc/cpu/attention/dispatch.cpp
            csrc/cpu/grouped/driver.cpp)
  keel_install_loader()
endif()

target_include_directories(ops PRIVATE csrc)
# The vector kernels write a multiply-add as a * b + c, and view scratch memory as several types.
target_compile_options(ops PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=fast;-fno-strict-aliasing>")

# Builds one backend, named by KEEL_BACKEND.
cmake_minimum_required(VERSION 3.25...4.3)
project(keel_template LANGUAGES CXX)

# `keel build` names its own kit. Any other build, such as pip's, takes the `keel` that is on PATH.
if(NOT DEFINED ENV{Keel_ROOT})
  find_program(KEEL keel)
  if(KEEL)
    # These variables are how pip hides installed packages from a build.
    set(keel "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE "${KEEL}")
    execute_process(COMMAND ${keel} path cmake OUTPUT_VARIABLE Keel_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
    execute_process(COMMAND ${keel} path python OUTPUT_VARIABLE KEEL_PYTHON OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
endif()
find_package(Keel CONFIG)
if(NOT Keel_FOUND)
  message(FATAL_ERROR "This project is built with `keel`, which is not on PATH. Install it with "
                      "`pip install ./wheels/kit` in a clone of torchkeel's repository.")
endif()

if(KEEL_BACKEND STREQUAL "cuda")
  keel_add_library(ops BACKEND cuda TORCH_MIN 2.10 SOURCES csrc/ops.cpp csrc/swiglu_cuda.cu)
else()
  keel_add_library(ops BACKEND cpu TORCH_MIN 2.10 SOURCES csrc/ops.cpp EACH_CPU csrc/swiglu_cpu.cpp)
  keel_install_loader()
endif()

# Builds one backend, named by KEEL_BACKEND.
cmake_minimum_required(VERSION 3.25...4.3)
project(keel_template LANGUAGES CXX)

find_package(Keel CONFIG REQUIRED)

if(KEEL_BACKEND STREQUAL "cuda")
  keel_add_library(ops BACKEND cuda TORCH_MIN 2.10 SOURCES csrc/ops.cpp csrc/swiglu_cuda.cu)
else()
  keel_add_library(ops BACKEND cpu TORCH_MIN 2.10 SOURCES csrc/ops.cpp csrc/swiglu_cpu.cpp)
  keel_install_loader()
endif()

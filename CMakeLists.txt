# Builds one backend, named by KEEL_BACKEND. Its folder in csrc/ has its libraries in backend.cmake,
# and its kernel templates in kernels.toml.
cmake_minimum_required(VERSION 3.25...4.3)
project(torchkeel LANGUAGES CXX)

find_package(Keel CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/cmake" NO_DEFAULT_PATH)

set(backend_file "${PROJECT_SOURCE_DIR}/csrc/${KEEL_BACKEND}/backend.cmake")
if(NOT EXISTS "${backend_file}")
  file(GLOB known RELATIVE "${PROJECT_SOURCE_DIR}/csrc" csrc/*/backend.cmake)
  list(TRANSFORM known REPLACE "/.*" "")
  list(JOIN known ", " known)
  message(FATAL_ERROR "KEEL_BACKEND is '${KEEL_BACKEND}'. Choose from: ${known}.")
endif()

# Every backend compiles these into its library `ops`, which calls its lazy library `linalg`.
set(bindings csrc/common/attention/tiling.cpp
  csrc/ops/attention.cpp csrc/ops/grouped.cpp csrc/ops/linalg.cpp csrc/ops/path.cpp)

# What all of our libraries are compiled with.
function(torchkeel_flags)
  foreach(library IN LISTS ARGN)
    target_include_directories(${library} PRIVATE csrc)
    # The vector kernels write a multiply-add as a * b + c, and view scratch memory as several types.
    target_compile_options(${library} PRIVATE
      "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Werror=switch;-ffp-contract=fast;-fno-strict-aliasing>"
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")
  endforeach()
endfunction()

include("${backend_file}")

# With errno, a square root could not be a vector instruction.
target_compile_options(linalg PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>")

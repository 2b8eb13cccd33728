# The Keel package: builds torch extensions on the stable ABI. docs/kit.md is its reference.
#
#   find_package(Keel CONFIG REQUIRED)
#   keel_add_library(ops BACKEND cuda TORCH_MIN 2.10 SOURCES ... USES cutlass)

if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR "Keel needs CMake 3.25 or later, and this is ${CMAKE_VERSION}.")
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Keel builds for Linux only, and this build is for ${CMAKE_SYSTEM_NAME}.")
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.25)

set(KEEL_BACKEND "cpu" CACHE STRING "The backend that this build is for; `keel build` sets it")

include("${CMAKE_CURRENT_LIST_DIR}/KeelHost.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelPlan.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelCpu.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelLink.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelBackends.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelRocm.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelXpu.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelReproducible.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelLazy.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KeelLibrary.cmake")

cmake_policy(POP)

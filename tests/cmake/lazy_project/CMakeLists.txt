cmake_minimum_required(VERSION 3.25)
project(demo VERSION 1.2 LANGUAGES CXX)
find_package(Keel CONFIG REQUIRED)
include_directories(.)

keel_add_library(heavy BACKEND cpu LAZY SOURCES heavy.cpp both.cpp
  CATALOGUE kernels.toml FAMILIES scaling)
keel_add_library(ops BACKEND cpu SOURCES ops.cpp both.cpp CATALOGUE kernels.toml)
keel_install_loader()

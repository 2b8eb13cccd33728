# The same compilers and glibc floor as `keel build` has for wheels.
cxx_compiler:
  - gxx
cxx_compiler_version:
  - "13"
cuda_compiler:
  - cuda-nvcc
cuda_compiler_version:
  - "12.9"
c_stdlib:
  - sysroot
c_stdlib_version:
  - "2.28"
# conda-build would choose make, which no recipe lists. It overrides this variable in `script_env`.
CMAKE_GENERATOR:
  - Ninja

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

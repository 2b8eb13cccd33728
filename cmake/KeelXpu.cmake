# The xpu backend. The C++ compiler is oneAPI's icpx, which compiles every source as SYCL.

macro(_keel_enable_xpu)
  _keel_require_compiler(xpu "oneAPI's icpx" IntelLLVM 2025.1 icpx)
endmacro()

function(_keel_backend_xpu target)
  if(plan_flags MATCHES "intel_gpu_")
    find_program(KEEL_OCLOC ocloc DOC "Intel's offline GPU compiler")
    if(NOT KEEL_OCLOC)
      message(FATAL_ERROR "Machine code for Intel GPUs needs ocloc, and none is on PATH. Install "
        "intel-ocloc, or build SPIR-V alone, with KEEL_XPU_TARGETS=spir64.")
    endif()
  endif()
  # icpx defaults to fast math, which ignores NaN and infinity, and lets a GPU divide inexactly.
  set(both -fsycl ${plan_flags} -fp-model=precise -foffload-fp32-prec-div
    -foffload-fp32-prec-sqrt -fno-sycl-instrument-device-code)
  target_compile_definitions(${target} PRIVATE USE_XPU)
  target_compile_options(${target} PRIVATE ${both} -fno-sycl-id-queries-fit-in-int)
  # A device builds only the images of the kernels that it runs, so one that needs fp64 or matrix
  # engines doesn't keep the others from a GPU without them. torch may not have loaded Intel's
  # own C libraries.
  target_link_options(${target} PRIVATE ${both} -fsycl-device-code-split=per_kernel -no-intel-lib)
  target_compile_options(${target} PRIVATE -no-intel-lib)
  # Some GPUs would otherwise address a tensor with 32 bits, and so wrap round past 4 GB.
  _keel_xpu_targets(gpus)
  foreach(gpu IN LISTS gpus)
    if(gpu STREQUAL "spir64")
      set(option -ze-intel-greater-than-4GB-buffer-required)
    else()
      set(option "\"-internal_options -cl-intel-greater-than-4GB-buffer-required\"")
    endif()
    target_link_options(${target} PRIVATE "SHELL:-Xsycl-target-backend=${gpu} ${option}")
  endforeach()
endfunction()

# With several targets, an option must say which one it is for.
function(_keel_xpu_targets out)
  string(REGEX MATCHALL "spir64|intel_gpu_[a-z0-9_]+" gpus "${plan_flags}")
  set(${out} ${gpus} PARENT_SCOPE)
endfunction()

function(_keel_runtime_xpu out)
  _keel_compiler_prefix(prefix)
  file(GLOB found RELATIVE "${prefix}/lib" "${prefix}/lib/libsycl.so.*")
  list(FILTER found INCLUDE REGEX "^libsycl\\.so\\.[0-9]+$")
  if(NOT found)
    message(FATAL_ERROR "The xpu backend needs the SYCL runtime of icpx, and ${prefix}lib has no "
                        "libsycl.so. Reinstall oneAPI's compiler.")
  endif()
  list(GET found -1 soname)
  string(REGEX MATCH "^[0-9]+" year "${CMAKE_CXX_COMPILER_VERSION}")
  set(${out} oneAPI ${year} ${soname} PARENT_SCOPE)
endfunction()

function(_keel_use_sycl-tla target)
  target_compile_definitions(${target} PRIVATE CUTLASS_ENABLE_SYCL SYCL_INTEL_TARGET)
  set(extensions split_barrier 2d_block_io subgroup_matrix_multiply_accumulate)
  list(TRANSFORM extensions PREPEND +SPV_INTEL_)
  list(JOIN extensions , extensions)
  _keel_xpu_targets(gpus)
  foreach(gpu IN LISTS gpus)
    target_link_options(${target} PRIVATE
      "SHELL:-Xspirv-translator=${gpu} -spirv-ext=${extensions}")
  endforeach()
endfunction()

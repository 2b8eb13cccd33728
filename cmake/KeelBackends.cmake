# What each backend and vendor library adds to the shared flags. Each touches only its target.
#
# A backend has a macro _keel_enable_<backend> and a function _keel_backend_<backend>. A vendor
# library has a pin in third_party/pins.toml and, if it needs flags, a function _keel_use_<name>.

macro(_keel_enable_cpu)
endmacro()

function(_keel_backend_cpu target)
endfunction()

macro(_keel_enable_cuda)
  if(NOT CMAKE_CUDA_COMPILER_LOADED)
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      unset(CMAKE_CUDA_COMPILER CACHE)
      message(FATAL_ERROR "The cuda backend needs nvcc, and none that works was found. Set CUDACXX "
                          "to its path, or use `keel build --backend cuda`, which installs one.")
    endif()
    enable_language(CUDA)
  endif()
endmacro()

function(_keel_backend_cuda target)
  # A static runtime with hidden symbols serves torch built with CUDA 12 and with CUDA 13.
  # Architectures are given source by source: a tuned kernel compiles for fewer than the rest.
  set_target_properties(${target} PROPERTIES
    CUDA_RUNTIME_LIBRARY Static
    CUDA_ARCHITECTURES OFF
    CUDA_VISIBILITY_PRESET hidden)
  target_compile_features(${target} PRIVATE cuda_std_17)
  target_compile_definitions(${target} PRIVATE USE_CUDA)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
endfunction()

function(_keel_use_cutlass target)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
endfunction()

# What each backend and vendor library adds to the shared flags. Each touches only its target.
#
# A backend has a macro _keel_enable_<backend> and a function _keel_backend_<backend>. It may have
# _keel_device_sources_<backend>, which is given the sources with device code, and
# _keel_runtime_<backend>, which names the vendor's runtime for the manifest. A vendor library has a
# pin in third_party/pins.toml and, if it needs flags, a function _keel_use_<name>.
# KeelRocm.cmake and KeelXpu.cmake have those of their backends.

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
  # A sixth smaller, and still LZ4, which every CUDA 12 driver reads.
  # The option is undocumented, so only a compiler that is known to take it gets it.
  if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^12\\.9\\.")
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-level=12>")
  endif()
endfunction()

function(_keel_runtime_cuda out)
  string(REGEX MATCH "^[0-9]+" major "${CMAKE_CUDA_COMPILER_VERSION}")
  set(${out} CUDA ${major} PARENT_SCOPE)
endfunction()

function(_keel_use_cutlass target)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
endfunction()

# Stops unless the C++ compiler is `id` in version `oldest` or later.
function(_keel_require_compiler backend name id oldest example)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL id OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
    message(FATAL_ERROR "The ${backend} backend needs ${name} ${oldest} or later as the C++ "
      "compiler, and this is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to "
      "${example} and configure a new build folder, or use `keel build --backend ${backend}`, "
      "which installs one.")
  endif()
endfunction()

# The folder that the C++ compiler's `bin` is in.
function(_keel_compiler_prefix out)
  file(REAL_PATH "${CMAKE_CXX_COMPILER}" compiler)
  cmake_path(SET prefix NORMALIZE "${compiler}/../..")
  set(${out} "${prefix}" PARENT_SCOPE)
endfunction()

# Where the project has `host-requires`, CMake looks for libraries in their folder, the project and
# the toolchain, and nowhere else on the machine. `keel build` makes this the toolchain file, so
# that it holds before the project's first line.

if(NOT "$ENV{KEEL_HOST_PREFIX}" STREQUAL "")
  # A recipe's build has installed them itself.
  if(DEFINED ENV{CONDA_BUILD})
    set(KEEL_HOST_PREFIX "$ENV{PREFIX}")
    file(GLOB _keel_roots "$ENV{BUILD_PREFIX}/*/sysroot" "$ENV{BUILD_PREFIX}/targets/*")
  else()
    set(KEEL_HOST_PREFIX "$ENV{KEEL_HOST_PREFIX}")
    file(GLOB _keel_roots "$ENV{KEEL_TOOLCHAIN}/*/sysroot" "$ENV{KEEL_TOOLCHAIN}/targets/*")
  endif()
  set(CMAKE_FIND_ROOT_PATH "${KEEL_HOST_PREFIX}" ${_keel_roots}
    "${CMAKE_CURRENT_LIST_DIR}" "${CMAKE_SOURCE_DIR}" "${CMAKE_BINARY_DIR}")
  list(PREPEND CMAKE_PREFIX_PATH "${KEEL_HOST_PREFIX}")
  set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
  foreach(_keel_kind IN ITEMS INCLUDE LIBRARY PACKAGE)
    set(CMAKE_FIND_ROOT_PATH_MODE_${_keel_kind} ONLY)
  endforeach()
  set(CMAKE_FIND_USE_PACKAGE_REGISTRY OFF)
  set(ENV{PKG_CONFIG_PATH} "")
  set(ENV{PKG_CONFIG_LIBDIR}
    "${KEEL_HOST_PREFIX}/lib/pkgconfig:${KEEL_HOST_PREFIX}/share/pkgconfig")
endif()

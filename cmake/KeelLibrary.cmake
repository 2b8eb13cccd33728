# keel_add_library(<name> BACKEND cpu|cuda|rocm|xpu SOURCES <file>... [EACH_CPU <file>...]
#                  [TORCH_MIN <minor>] [USES <library>...] [CATALOGUE <file>] [PACKAGE <folder>]
#                  [LAZY [FAMILIES <family>...] [KERNELS <kernel>...]])
#
# Adds the target <name>, and installs it with its manifest into <PACKAGE>/lib/<backend>. A LAZY
# one goes into the folder `lazy` there, and compiles only the FAMILIES and KERNELS of its CATALOGUE.
#
# A macro, because a language can't be enabled from inside a function.
macro(keel_add_library name)
  cmake_parse_arguments(_keel "" "BACKEND" "" ${ARGN})
  if(NOT COMMAND _keel_backend_${_keel_BACKEND})
    message(FATAL_ERROR "keel_add_library(${name}): BACKEND is '${_keel_BACKEND}'. "
                        "Choose from: cpu, cuda, rocm, xpu.")
  endif()
  cmake_language(CALL _keel_enable_${_keel_BACKEND})
  _keel_add_library(${name} ${ARGN})
endmacro()

function(_keel_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "LAZY" "BACKEND;TORCH_MIN;CATALOGUE;PACKAGE"
    "SOURCES;EACH_CPU;USES;FAMILIES;KERNELS")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES OR NOT arg_SOURCES)
    message(FATAL_ERROR "keel_add_library(${name}): can't use '${arg_UNPARSED_ARGUMENTS}"
      "${arg_KEYWORDS_MISSING_VALUES}'. It takes BACKEND and SOURCES, and may take TORCH_MIN, "
      "EACH_CPU, USES, CATALOGUE, FAMILIES, KERNELS and PACKAGE, each with a value, and LAZY.")
  endif()
  if(arg_EACH_CPU AND NOT arg_BACKEND STREQUAL "cpu")
    message(FATAL_ERROR "keel_add_library(${name}): EACH_CPU is for BACKEND cpu. Move its files "
                        "to SOURCES.")
  endif()
  set(part ${arg_FAMILIES} ${arg_KERNELS})
  if((arg_LAZY AND arg_CATALOGUE AND NOT part) OR (part AND NOT (arg_LAZY AND arg_CATALOGUE)))
    message(FATAL_ERROR "keel_add_library(${name}): FAMILIES or KERNELS says which part of a "
                        "CATALOGUE a LAZY library compiles. Give all three together.")
  endif()
  if(arg_LAZY AND NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "keel_add_library(${name}): a LAZY library's name is also that of its "
                        "stubs in C++. Use only letters, digits and '_'.")
  endif()
  if(NOT arg_TORCH_MIN)
    set(arg_TORCH_MIN 2.10)
  endif()
  _keel_package(package "${arg_PACKAGE}")
  set(stem "lib${package}_${name}")
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/keel/${name}")

  _keel_plan_arguments(arguments ${arg_BACKEND} "${arg_CATALOGUE}")
  set(families)
  if(arg_CATALOGUE)
    _keel_part_arguments(families ${name} ${arg_BACKEND} ${arg_LAZY}
      "${arg_FAMILIES}" "${arg_KERNELS}")
  endif()
  _keel_write_plan("${folder}" "${arg_USES}" ${arguments} ${families}
    --name ${name} --file ${stem}.so --backend ${arg_BACKEND} --torch-min ${arg_TORCH_MIN})
  include("${folder}/plan.cmake")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${plan_inputs})

  set(kind MODULE)
  set(stubs)
  _keel_lazy_hub(hub ${arg_BACKEND})
  _keel_lazy_loads(loads)
  if(NOT arg_LAZY)
    set(stubs "$<TARGET_PROPERTY:${hub},KEEL_STUBS>")
  elseif(NOT loads)
    # An archive, so that a source which both libraries list is linked once.
    set(kind STATIC)
  endif()

  # Units come last. Where an inline function was compiled with and without instruction-set flags,
  # the linker keeps the first copy, which must be the one that every CPU can run.
  add_library(${name} ${kind} ${arg_SOURCES} ${stubs} ${plan_units})
  set_target_properties(${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${stem} POSITION_INDEPENDENT_CODE ON)
  _keel_each_cpu(${name} "${folder}" "${arg_EACH_CPU}")
  _keel_shared_flags(${name} ${arg_BACKEND} ${plan_torch_version})
  target_include_directories(${name} PRIVATE "${folder}")
  target_include_directories(${name} SYSTEM PRIVATE ${plan_includes})
  cmake_language(CALL _keel_backend_${arg_BACKEND} ${name})
  foreach(library IN LISTS arg_USES)
    if(COMMAND _keel_use_${library})
      cmake_language(CALL _keel_use_${library} ${name})
    endif()
  endforeach()

  # SYCL has no files of its own: there, the backend has put the flags on the whole target.
  list(FILTER arg_SOURCES INCLUDE REGEX "\\.(cu|hip)$")
  set_property(SOURCE ${arg_SOURCES} APPEND PROPERTY COMPILE_OPTIONS ${plan_flags})
  set(index 0)
  foreach(unit IN LISTS plan_units)
    set_property(SOURCE "${unit}" PROPERTY COMPILE_OPTIONS ${plan_unit_flags_${index}}
      -DKEEL_CPU_IS_CHECKED)
    math(EXPR index "${index} + 1")
  endforeach()
  if(COMMAND _keel_device_sources_${arg_BACKEND})
    cmake_language(CALL _keel_device_sources_${arg_BACKEND} ${arg_SOURCES} ${plan_units})
  endif()
  if(NOT SKBUILD_STATE STREQUAL "editable")
    _keel_hide_folders(${name} "${plan_includes}")
  endif()
  _keel_record_inputs("${plan_includes}")

  set(destination "${package}/lib/${arg_BACKEND}")
  install(FILES ${plan_licences} DESTINATION "${destination}/licenses")
  _keel_version(version)
  if(NOT arg_LAZY)
    target_link_libraries(${name} PRIVATE ${hub})
  elseif(loads)
    _keel_offer_lazy(${name} ${arg_BACKEND} "${folder}" lazy/${stem}.so ${version})
    string(APPEND destination /lazy)
  else()
    _keel_offer_lazy(${name} ${arg_BACKEND} "${folder}" "" ${version})
    return()
  endif()

  _keel_link_torch(${name} "${folder}" "${plan_stubs}")
  _keel_hide_symbols(${name} "${folder}" ${arg_LAZY})
  _keel_link_old_libstdcxx(${name})

  install(TARGETS ${name} LIBRARY DESTINATION "${destination}")
  _keel_install_manifest(${name} "${folder}" "${destination}" ${stem}.json)
  _keel_set_rpath(${name} "${destination}")
endfunction()

function(_keel_install_manifest target folder destination file)
  install(CODE "
    set(library [==[$<TARGET_FILE:${target}>]==])
    set(planned [==[${folder}/manifest.json]==])
    set(manifest [==[${folder}/${file}]==])
    include([==[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/KeelNamespaces.cmake]==])")
  install(FILES "${folder}/${file}" DESTINATION "${destination}")
endfunction()

# keel_install_loader([PACKAGE <folder>])
#
# Installs the loader as <PACKAGE>/_loader.py, so that the package needs no kit at run time, and
# the hook that tells PyInstaller of the libraries.
function(keel_install_loader)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "PACKAGE" "")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "keel_install_loader takes only PACKAGE <folder>.")
  endif()
  _keel_package(package "${arg_PACKAGE}")
  _keel_kit_dir(kit)
  install(FILES "${kit}/runtime/loader.py" DESTINATION "${package}" RENAME _loader.py)
  install(FILES "${kit}/runtime/pyinstaller_hook.py" DESTINATION "${package}/_pyinstaller"
    RENAME hook-${package}.py)
endfunction()

# The Python package to install into: the one named, else the one called after the distribution.
function(_keel_package out named)
  set(candidates ${named} ${SKBUILD_PROJECT_NAME} ${PROJECT_NAME})
  list(GET candidates 0 package)
  string(MAKE_C_IDENTIFIER "${package}" package)
  set(${out} ${package} PARENT_SCOPE)
endfunction()

function(_keel_version out)
  set(candidates ${SKBUILD_PROJECT_VERSION_FULL} ${PROJECT_VERSION} 0)
  list(GET candidates 0 version)
  set(${out} ${version} PARENT_SCOPE)
endfunction()

function(_keel_plan_arguments out backend catalogue)
  _keel_version(version)
  _keel_setting(receipt KEEL_RECEIPT)
  string(TOUPPER ${backend} upper)
  _keel_setting(targets KEEL_${upper}_TARGETS)
  string(REGEX REPLACE "[, ]+" ";" targets "${targets}")
  set(arguments
    --project "${PROJECT_SOURCE_DIR}" --version ${version} --architecture ${CMAKE_SYSTEM_PROCESSOR}
    "--receipt=${receipt}" --gpu-targets ${targets}
    --compilers "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  if(CMAKE_${upper}_COMPILER_ID)
    list(APPEND arguments "${CMAKE_${upper}_COMPILER_ID} ${CMAKE_${upper}_COMPILER_VERSION}")
  endif()
  if(COMMAND _keel_runtime_${backend})
    cmake_language(CALL _keel_runtime_${backend} runtime)
    list(APPEND arguments --runtime ${runtime})
  endif()
  if(catalogue)
    cmake_path(ABSOLUTE_PATH catalogue)
    list(APPEND arguments --catalogue "${catalogue}")
  endif()
  set(${out} "${arguments}" PARENT_SCOPE)
endfunction()

# The flags that every backend shares.
function(_keel_shared_flags target backend torch_version)
  _keel_kit_dir(kit)
  string(TOUPPER ${backend} upper)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE KEEL_BACKEND_${upper}
    TORCH_TARGET_VERSION=${torch_version})
  target_include_directories(${target} PRIVATE "${kit}/include")
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-ffunction-sections;-fdata-sections>")
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  _keel_harden(${target})
  _keel_check_baseline(${target})
  if(KEEL_HOST_PREFIX)
    target_include_directories(${target} SYSTEM PRIVATE "${KEEL_HOST_PREFIX}/include")
    target_link_directories(${target} PRIVATE "${KEEL_HOST_PREFIX}/lib")
  endif()
  # `keel build` moves the lines of code into a file of their own. clang and icpx would also put
  # them into device code, where they would stay.
  if(KEEL_DEBUG)
    _keel_host_flag(${target} -g)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  elseif(DEFINED ENV{KEEL_RECORD} AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    _keel_host_flag(${target} -g1)
  endif()

  find_program(KEEL_COMPILER_CACHE NAMES ccache sccache DOC "Compiler cache; OFF for none")
  foreach(language CXX CUDA)
    if(KEEL_COMPILER_CACHE AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
      set_property(TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER "${KEEL_COMPILER_CACHE}")
    endif()
  endforeach()
endfunction()

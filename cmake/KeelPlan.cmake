# Runs the kit's Python, which finds headers, resolves the receipt and writes generated files.

# A setting is a CMake variable, else the environment variable of the same name.
function(_keel_setting out name)
  if(DEFINED ${name})
    set(${out} "${${name}}" PARENT_SCOPE)
  else()
    set(${out} "$ENV{${name}}" PARENT_SCOPE)
  endif()
endfunction()

# The folder of the torchkeel_kit package: beside this one in a checkout, above it once installed.
function(_keel_kit_dir out)
  file(REAL_PATH "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/.." root)
  if(EXISTS "${root}/src/torchkeel_kit/__init__.py")
    set(${out} "${root}/src/torchkeel_kit" PARENT_SCOPE)
  else()
    file(REAL_PATH "${root}/../.." installed)
    set(${out} "${installed}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `python` and `environment`, for `cmake -E env`, to run a module of the kit.
macro(_keel_find_python)
  _keel_kit_dir(kit)
  cmake_path(GET kit PARENT_PATH import_root)
  _keel_setting(python KEEL_PYTHON)
  if(python)
    # That Python has the kit's dependencies, which pip's isolation of a build would hide from it.
    set(environment "PYTHONPATH=${import_root}" --unset=PYTHONNOUSERSITE)
  else()
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
    set(python "${Python_EXECUTABLE}")
    set(environment --modify "PYTHONPATH=path_list_prepend:${import_root}")
  endif()
endmacro()

# Writes <folder>/plan.cmake. The other arguments go to torchkeel_kit.configure.
function(_keel_write_plan folder uses)
  _keel_find_python()
  foreach(library IN ITEMS torch hip ${uses})
    string(MAKE_C_IDENTIFIER "KEEL_${library}_DIR" variable)
    string(TOUPPER "${variable}" variable)
    _keel_setting(named ${variable})
    list(APPEND environment "${variable}=${named}")
  endforeach()

  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env ${environment} --
            "${python}" -B -m torchkeel_kit.configure --out "${folder}" --uses ${uses} ${ARGN}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    OUTPUT_VARIABLE reason
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR " keel_add_library: ${reason}")
  endif()
endfunction()

# At install, writes what has gone into the build to the folder that `keel build` names. A recipe's
# compilers and libraries are gone by the time that it could look itself.
function(_keel_record_inputs includes)
  if(NOT DEFINED ENV{KEEL_RECORD})
    return()
  endif()
  # It reads the whole build, so it runs once, and is told of every library's headers.
  get_property(asked GLOBAL PROPERTY _keel_known_folders SET)
  if(NOT asked)
    set_property(GLOBAL PROPERTY _keel_host_prefix "${KEEL_HOST_PREFIX}")
    cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _keel_install_record)
  endif()
  set_property(GLOBAL APPEND PROPERTY _keel_known_folders
    ${includes} ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES}
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
endfunction()

function(_keel_install_record)
  _keel_find_python()
  get_property(known GLOBAL PROPERTY _keel_known_folders)
  list(REMOVE_DUPLICATES known)
  get_property(host GLOBAL PROPERTY _keel_host_prefix)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [==[${CMAKE_COMMAND}]==] -E env
    [==[PYTHONPATH=${import_root}]==] --unset=PYTHONNOUSERSITE --
    [==[${python}]==] -B -m torchkeel_kit.configure.record [==[${CMAKE_BINARY_DIR}]==]
    [==[${CMAKE_SOURCE_DIR}]==] [==[${CMAKE_MAKE_PROGRAM}]==] [==[${CMAKE_CXX_COMPILER}]==]
    [==[${host}]==] [==[${known}]==])")
endfunction()

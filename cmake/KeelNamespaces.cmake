# Runs at install. `manifest` becomes `planned` with the operator namespaces that `library` defines.
#
# Defining one that is taken crashes the process as the library loads, so the loader asks torch
# first. The names come from the symbols that STABLE_TORCH_LIBRARY leaves, as a macro may hide them
# in the sources.

set(pattern "^_Z(N?).*STABLE_TORCH_LIBRARY_static_init_([A-Za-z0-9_]+)")
file(STRINGS "${library}" symbols LENGTH_MINIMUM 36 REGEX "${pattern}")
set(namespaces)
foreach(symbol IN LISTS symbols)
  string(REGEX MATCH "${pattern}" symbol "${symbol}")
  set(namespace "${CMAKE_MATCH_2}")
  # Inside a C++ namespace, a mangled name ends with an E.
  if(CMAKE_MATCH_1 STREQUAL "N")
    string(REGEX REPLACE "E$" "" namespace "${namespace}")
  endif()
  list(APPEND namespaces "\"${namespace}\"")
endforeach()
list(REMOVE_DUPLICATES namespaces)
list(JOIN namespaces ", " namespaces)

file(READ "${planned}" text)
string(REPLACE "\"namespaces\": []" "\"namespaces\": [${namespaces}]" text "${text}")
# This leaves an unchanged file alone, so that none is installed over one that a process is reading.
file(CONFIGURE OUTPUT "${manifest}" CONTENT "@text@" @ONLY)

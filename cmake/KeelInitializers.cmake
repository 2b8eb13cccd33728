# Runs before a library is linked. Code that one of `objects` ran at load would run on every CPU.

foreach(object IN LISTS objects)
  file(STRINGS "${object}" found LIMIT_COUNT 1 REGEX "^_GLOBAL__sub_I_")
  if(found)
    cmake_path(GET object STEM name)
    message(FATAL_ERROR "${name} is in EACH_CPU, and has code that runs as the library loads: a "
      "global with a constructor, or a STABLE_TORCH_LIBRARY. It would die of SIGILL on a lesser "
      "CPU. Move that into a file of SOURCES, or make it constexpr.")
  endif()
endforeach()

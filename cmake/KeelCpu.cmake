# Code for several instruction sets, and the check that all other code runs on every CPU.

# Compiles `sources` once for each instruction set, from the least to the best: of an inline
# function the linker keeps the first copy. <keel/cpu.h> chooses among them.
function(_keel_each_cpu target folder sources)
  foreach(cpu IN LISTS plan_cpus)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source NORMALIZE)
      if(NOT EXISTS "${source}")
        message(FATAL_ERROR "keel_add_library(${target}): EACH_CPU names ${source}, which is "
                            "not there.")
      endif()
      _keel_place(place "${source}")
      set(unit "${folder}/each_cpu/${cpu}/${place}.cpp")
      file(CONFIGURE OUTPUT "${unit}" @ONLY CONTENT "#include \"@source@\"\n")
      target_sources(${target} PRIVATE "${unit}")
      # The last two change no result. Without them, a loop with a branch or a root stays scalar.
      set_property(SOURCE "${unit}" PROPERTY COMPILE_OPTIONS ${plan_cpu_flags_${cpu}}
        -DKEEL_THIS_CPU=${cpu} -DKEEL_CPU_IS_CHECKED -fno-trapping-math -fno-math-errno)
    endforeach()
  endforeach()
  if(sources)
    add_custom_command(TARGET ${target} PRE_LINK VERBATIM COMMAND "${CMAKE_COMMAND}"
      "-Dobjects=$<FILTER:$<TARGET_OBJECTS:${target}>,INCLUDE,/each_cpu/>"
      -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/KeelInitializers.cmake")
  endif()
endfunction()

# A build for this machine alone, such as pip's, may use all that its CPU has.
function(_keel_check_baseline target)
  if(DEFINED ENV{KEEL_RECORD})
    _keel_kit_dir(kit)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CXX,CUDA>:SHELL:-include \"${kit}/include/keel/baseline.h\">")
  endif()
endfunction()

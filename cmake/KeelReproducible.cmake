# The same sources give the same bytes, in whichever folder they are built.

function(_keel_hide_folders target includes)
  # __FILE__ ends up in error messages. Where folders nest, the last rule that matches applies.
  _keel_kit_dir(kit)
  list(APPEND includes ${KEEL_HOST_PREFIX})
  list(TRANSFORM includes APPEND "=include")
  foreach(rule IN ITEMS
      "${PROJECT_SOURCE_DIR}=." "${PROJECT_BINARY_DIR}=build" "${kit}=torchkeel_kit" ${includes})
    # nvcc hands its host compiler's options to a shell.
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${rule}>"
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=\"-ffile-prefix-map=${rule}\">")
  endforeach()

  if(CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA"
     AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cu$")
    foreach(source IN LISTS sources)
      _keel_name_cuda_source("${source}")
    endforeach()
  endif()
endfunction()

# nvcc names a file's private kernels after its absolute path and, if it defines nothing public,
# after its own process id. Both are replaced with the file's place in the project.
function(_keel_name_cuda_source source)
  get_property(options SOURCE "${source}" PROPERTY COMPILE_OPTIONS)
  if(NOT options MATCHES "-frandom-seed")
    _keel_place(place "${source}")
    set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_OPTIONS -frandom-seed=${place}
      -Xcudafe=--orig_src_path_name=${place} -Xcicc=--orig_src_path_name=${place})
  endif()
endfunction()

# A name for a source that is the same wherever the project is.
function(_keel_place out source)
  string(REPLACE "${PROJECT_BINARY_DIR}/" "" place "${source}")
  string(REPLACE "${PROJECT_SOURCE_DIR}/" "" place "${place}")
  string(MAKE_C_IDENTIFIER "${place}" place)
  set(${out} ${place} PARENT_SCOPE)
endfunction()

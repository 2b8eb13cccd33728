# How a library is linked, so that it loads beside any torch and disturbs nothing there.

# Links against stand-ins that have libtorch's SONAMEs and only the shims of TORCH_MIN. A newer
# shim, or any C++ symbol of torch, is then an undefined reference. No torch need be installed.
function(_keel_link_torch target folder stubs)
  foreach(soname IN LISTS stubs)
    string(MAKE_C_IDENTIFIER "${target}_stub_${soname}" stub)
    add_library(${stub} SHARED "${folder}/stubs/${soname}.cpp")
    set_target_properties(${stub} PROPERTIES
      PREFIX "" OUTPUT_NAME ${soname} SUFFIX ""
      LIBRARY_OUTPUT_DIRECTORY "${folder}/stubs"
      CXX_VISIBILITY_PRESET default)
    target_link_libraries(${target} PRIVATE ${stub})
  endforeach()
  # torch's error path looks newer shims up with dlsym.
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE "LINKER:--no-undefined")
endfunction()

# Operators register themselves as the library loads, so it exports nothing. Hidden visibility
# alone would leave the instances of std:: templates, and whatever static archives bring. A lazy
# library exports its table, and fails to link without one.
function(_keel_hide_symbols target folder lazy)
  set(exports "")
  if(lazy)
    set(exports "global: keel_lazy_table_${target}; ")
  endif()
  file(CONFIGURE OUTPUT "${folder}/exports.map" CONTENT "{ ${exports}local: *; };\n")
  target_link_options(${target} PRIVATE "-Wl,--version-script=${folder}/exports.map"
    "LINKER:--no-undefined-version,--gc-sections,--as-needed")
endfunction()

# A new compiler's libstdc++ is too new for a manylinux tag, and a wholly static one keeps its own
# exception state, which corrupts the host's. So an old shared one comes first and supplies all it
# can; the compiler's static one fills in the rest.
function(_keel_link_old_libstdcxx target)
  _keel_setting(old KEEL_LIBSTDCXX)
  if(old)
    target_link_libraries(${target} PRIVATE "${old}" -l:libstdc++.a)
    # icpx refuses the option with SYCL. The linker then skips its library, as a second of that name.
    target_link_options(${target} PRIVATE $<$<NOT:$<CXX_COMPILER_ID:IntelLLVM>>:-static-libstdc++>)
  endif()
endfunction()

# Full RELRO, a build ID, and a stack protector.
function(_keel_harden target)
  target_link_options(${target} PRIVATE "LINKER:-z,relro,-z,now,-z,noexecstack,--build-id=sha1")
  _keel_host_flag(${target} -fstack-protector-strong)
endfunction()

# A flag for the code that runs on the CPU.
function(_keel_host_flag target flag)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${flag}>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${flag}>")
endfunction()

# torch is imported first, so its libraries are found among the loaded ones. Only those of
# `host-requires` need an RPATH, which in a wheel is auditwheel's to add. conda's gcc adds one of
# its own; CMake changes it in place, where patchelf would move device code around.
function(_keel_set_rpath target destination)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON INSTALL_RPATH "")
  set(installed "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${destination}")
  set(file "FILE \"${installed}/$<TARGET_FILE_NAME:${target}>\"")
  if(KEEL_HOST_PREFIX AND SKBUILD_STATE STREQUAL "editable")
    set(rpath "${KEEL_HOST_PREFIX}/lib")
  elseif(KEEL_HOST_PREFIX AND DEFINED ENV{CONDA_BUILD})
    string(REGEX REPLACE "[^/]+" ".." up "python3/site-packages/${destination}")
    set(rpath "$ORIGIN/${up}")
  else()
    install(CODE "file(RPATH_REMOVE ${file})")
    return()
  endif()
  # This leaves room for it.
  string(REPLACE "$" "_" placeholder "${rpath}")
  target_link_options(${target} PRIVATE "LINKER:-rpath,${placeholder}")
  install(CODE "file(RPATH_SET ${file} NEW_RPATH [==[${rpath}]==])")
endfunction()

# Builds the numerical libraries as one shared object for each instruction set. In one binary, the
# linker would keep a single copy of each template, and run its AVX-512 on any processor.
#
# The dynamic loader picks: it looks in glibc-hwcaps/LEVEL/ for the best level that the processor
# has, and then in the folder itself.

option(ATTNCHECK_EVERY_PROCESSOR "Be fast on every x86-64, and not only on this machine's" OFF)

# The baseline is always built, so that the wheel runs wherever it is copied. On aarch64 it is all.
set(levels baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  if(ATTNCHECK_EVERY_PROCESSOR)
    list(APPEND levels x86-64-v3 x86-64-v4)
  elseif(features MATCHES " avx512vl")
    list(APPEND levels x86-64-v4)
  elseif(features MATCHES " avx2")
    list(APPEND levels x86-64-v3)
  endif()
endif()

set(numerical attncheck_fixtures attncheck_reference)

# Each object keeps its templates and its C++ library to itself, so all export the same.
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
file(CONFIGURE OUTPUT ${exports}
     CONTENT "{ global: _ZN9attncheck*; _ZNK9attncheck*; _ZT?N9attncheck*; local: *; };\n")

# Compiles LIBRARY's sources again for LEVEL, with all their other flags, into TARGET.
function(attncheck_rebuild target library level)
  set(copy ${library}_${level})
  add_library(${copy} OBJECT EXCLUDE_FROM_ALL)
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_property(TARGET ${copy} PROPERTY ${property} $<TARGET_PROPERTY:${library},${property}>)
  endforeach()
  target_compile_options(${copy} PRIVATE -march=${level} -w)  # the baseline gives the warnings
  target_compile_features(${copy} PRIVATE cxx_std_20)
  set_target_properties(${copy} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF
                                           CXX_SCAN_FOR_MODULES OFF)
  get_target_property(folder ${library} SOURCE_DIR)
  get_target_property(sources ${library} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    target_sources(${copy} PRIVATE ${source})
    get_property(options SOURCE ${source} TARGET_DIRECTORY ${library} PROPERTY COMPILE_OPTIONS)
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${options})
  endforeach()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${copy}>)
endfunction()

find_package(Threads REQUIRED)
add_custom_target(attncheck_wheel DEPENDS attncheck)
foreach(level IN LISTS levels)
  set(target attncheck_numerics_${level})
  add_library(${target} SHARED)
  foreach(library IN LISTS numerical)
    if(level STREQUAL baseline)
      set(folder lib)
      target_sources(${target} PRIVATE $<TARGET_OBJECTS:${library}>)
    else()
      set(folder lib/glibc-hwcaps/${level})
      attncheck_rebuild(${target} ${library} ${level})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME attncheck_numerics LINKER_LANGUAGE CXX
                                             LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  target_link_options(${target} PRIVATE -static-libstdc++
                      LINKER:--version-script=${exports},-Bsymbolic-functions,--no-undefined)
  install(TARGETS ${target} LIBRARY DESTINATION attncheck/${folder} COMPONENT wheel)
  add_dependencies(attncheck_wheel ${target})
endforeach()

# Named first, the shared object leaves nothing to take from the static libraries.
foreach(program attncheck time_reference)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  set_target_properties(${program} PROPERTIES
    INSTALL_RPATH $ORIGIN/../lib LINK_LIBRARIES "attncheck_numerics_baseline;${libraries}")
endforeach()

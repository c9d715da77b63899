# One test for each file of regressions/, and the tests of the command.

# costly_plugin(NAME INNER DEFINITION...) builds costly/NAME.so: the plugin of the target INNER, at
# the cost that costly_kernel.c explains. `verify` finds nothing wrong with it, so it is not among
# the faults that `attncheck faults` counts.
function(costly_plugin name inner)
  add_library(${name} MODULE ${PROJECT_SOURCE_DIR}/ctest/regress/costly_kernel.c)
  target_compile_definitions(${name} PRIVATE INNER="$<TARGET_FILE:${inner}>")
  list(TRANSFORM ARGN REPLACE "^([A-Z]+)=(.+)$" "-D\\1=(\\2)")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE dlpack::dlpack ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/costly)
  add_dependencies(${name} ${inner})
  string(REGEX REPLACE "^fault_" "" control ${inner})
  set_property(GLOBAL PROPERTY ATTNCHECK_CONTROL_OF_${name} ${control})
endfunction()

costly_plugin(one_row_slower fault_control_decode_fp16 "WHEN=SIZE(tq)==1" "SECONDS=took*92/70")
costly_plugin(scan_falls_back fault_control_recurrent_selective_scan "SECONDS=took*10")
costly_plugin(state_kept_for_each_token fault_control_recurrent_rwkv6
  "WORKSPACE=4*SIZE(b)*SIZE(t)*SIZE(h)*SIZE(d)*SIZE(dv)")

file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/regressions/*.toml)
foreach(file IN LISTS files)
  cmake_path(GET file STEM LAST_ONLY name)
  file(STRINGS ${file} line REGEX "^fault = ")
  string(REGEX MATCH "[\"']([a-z0-9_]+)" line "${line}")
  set(fault "${CMAKE_MATCH_1}")
  get_property(control GLOBAL PROPERTY ATTNCHECK_CONTROL_OF_${fault})
  set(folder faults)
  if(TARGET ${fault})
    set(folder costly)
  endif()
  file(STRINGS ${file} timed REGEX "^time_ratio = ")
  add_test(NAME regress.${name}
    COMMAND ${CMAKE_COMMAND} -DATTNCHECK=$<TARGET_FILE:attncheck> -DNAME=${name} -DFAULT=${fault}
            -DFOLDER=${folder} -DCONTROL=${control} "-DTIMED=${timed}"
            -P ${CMAKE_CURRENT_SOURCE_DIR}/both_ways.cmake)
  set_tests_properties(regress.${name} PROPERTIES LABELS host)
endforeach()

attncheck_test(regress_test regress_test.cpp)
target_link_libraries(regress_test PRIVATE attncheck_cli)
add_dependencies(regress_test attncheck_faults)

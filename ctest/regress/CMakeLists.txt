# One test for each file of regressions/, and the tests of the command.
file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/regressions/*.toml)
foreach(file IN LISTS files)
  cmake_path(GET file STEM LAST_ONLY name)
  file(STRINGS ${file} line REGEX "^fault = ")
  string(REGEX MATCH "[\"']([a-z0-9_]+)" line "${line}")
  set(fault "${CMAKE_MATCH_1}")
  get_property(control GLOBAL PROPERTY ATTNCHECK_CONTROL_OF_${fault})
  add_test(NAME regress.${name}
    COMMAND ${CMAKE_COMMAND} -DATTNCHECK=$<TARGET_FILE:attncheck> -DNAME=${name} -DFAULT=${fault}
            -DCONTROL=${control} -P ${CMAKE_CURRENT_SOURCE_DIR}/both_ways.cmake)
  set_tests_properties(regress.${name} PROPERTIES LABELS host)
endforeach()

attncheck_test(regress_test regress_test.cpp)
target_link_libraries(regress_test PRIVATE attncheck_cli)
add_dependencies(regress_test attncheck_faults)

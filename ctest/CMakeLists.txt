include(GoogleTest)

add_library(attncheck_test_support STATIC support/command.cpp)
target_compile_definitions(attncheck_test_support PRIVATE
  ATTNCHECK_EXECUTABLE="$<TARGET_FILE:attncheck>" ATTNCHECK_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(attncheck_test_support PUBLIC attncheck_fixtures GTest::gmock_main)

# attncheck_test(NAME SOURCE...) makes a GoogleTest executable whose tests ctest lists as `host`.
function(attncheck_test name)
  add_executable(${name} ${ARGN})
  target_compile_options(${name} PRIVATE -O0)  # halves the time to compile GoogleTest's macros
  target_link_libraries(${name} PRIVATE attncheck_test_support)
  add_dependencies(${name} attncheck)
  gtest_discover_tests(${name} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES LABELS host)
endfunction()

include(${PROJECT_SOURCE_DIR}/reference/formulas.cmake)

foreach(folder fixtures reference kernels properties cli faults regress report gate python install
               decode ggml cosine linear recurrent chunked bench hopper released serving)
  add_subdirectory(${folder})
endforeach()

# One process for all of these, since they share an installed tree and a build of the example.
add_executable(install_test install_test.cpp)
target_compile_options(install_test PRIVATE -O0)
target_link_libraries(install_test PRIVATE attncheck_test_support)
target_compile_definitions(install_test PRIVATE
  BUILD_DIR="${PROJECT_BINARY_DIR}" CMAKE="${CMAKE_COMMAND}" CTEST="${CMAKE_CTEST_COMMAND}"
  GENERATOR="${CMAKE_GENERATOR}" C_COMPILER="${CMAKE_C_COMPILER}"
  NVCC="$<$<BOOL:${ATTNCHECK_HAVE_CUDA}>:${CMAKE_CUDA_COMPILER}>")
add_dependencies(install_test attncheck)
add_test(NAME Installed COMMAND install_test)
set_tests_properties(Installed PROPERTIES LABELS host)

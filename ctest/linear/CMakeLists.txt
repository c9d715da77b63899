add_library(linear_emulation STATIC emulation.cpp)
target_compile_options(linear_emulation PRIVATE -O1)
target_link_libraries(linear_emulation PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)

attncheck_test(linear_test bound_test.cpp reference_test.cpp)
target_link_libraries(linear_test PRIVATE attncheck_properties linear_emulation)

attncheck_test(linear_formula_test formula_test.cpp)
target_link_libraries(linear_formula_test PRIVATE attncheck_formulas rapidcheck)

if(ATTNCHECK_HAVE_CUDA)
  add_executable(linear_terms_gpu_test terms_gpu_test.cu)
  # nvcc only warns where a function for both sides calls one for the host.
  target_compile_options(linear_terms_gpu_test PRIVATE --Werror=cross-execution-space-call)
  target_link_libraries(linear_terms_gpu_test PRIVATE CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(linear_terms_gpu_test PROPERTIES LABELS gpu)
endif()

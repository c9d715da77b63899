attncheck_test(reference_test threads_test.cpp softmax_attention_test.cpp)
target_link_libraries(reference_test PRIVATE attncheck_reference)

attncheck_test(softmax_formula_test softmax_formula_test.cpp)
target_link_libraries(softmax_formula_test PRIVATE attncheck_formulas rapidcheck)

if(ATTNCHECK_HAVE_CUDA)
  add_executable(softmax_terms_gpu_test terms_gpu_test.cu)
  # nvcc only warns where a function for both sides calls one for the host.
  target_compile_options(softmax_terms_gpu_test PRIVATE
    --expt-relaxed-constexpr --Werror=cross-execution-space-call)
  target_link_libraries(softmax_terms_gpu_test PRIVATE CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(softmax_terms_gpu_test PROPERTIES LABELS gpu)
endif()

attncheck_test(reference_test threads_test.cpp softmax_attention_test.cpp)
target_link_libraries(reference_test PRIVATE attncheck_reference)

add_library(softmax_cases STATIC softmax_cases.cpp)
target_compile_options(softmax_cases PRIVATE -O0)
target_link_libraries(softmax_cases PUBLIC attncheck_reference rapidcheck)

attncheck_test(softmax_formula_test softmax_formula_test.cpp)
target_link_libraries(softmax_formula_test PRIVATE attncheck_formulas softmax_cases)

# A program that links this gets its `open_gpu` in place of the real one.
add_library(host_gpu OBJECT)
attncheck_host_sources(host_gpu host_gpu.cpp)
target_link_libraries(host_gpu PRIVATE attncheck_reference)

# The same tests run on the host executor and on a GPU.
add_library(offload_tests OBJECT offload_test.cpp)
target_compile_options(offload_tests PRIVATE -O0)
target_link_libraries(offload_tests PUBLIC softmax_cases GTest::gtest_main)
add_executable(offload_host_test)
target_link_libraries(offload_host_test PRIVATE offload_tests host_gpu)
gtest_discover_tests(offload_host_test TEST_PREFIX Host PROPERTIES LABELS host)

add_executable(with_host_gpu $<TARGET_OBJECTS:attncheck>)
target_link_libraries(with_host_gpu PRIVATE host_gpu attncheck_cli)
attncheck_test(reference_device_test device_test.cpp)
target_link_libraries(reference_device_test PRIVATE host_gpu attncheck_properties)
target_compile_definitions(reference_device_test PRIVATE
  WITH_HOST_GPU="$<TARGET_FILE:with_host_gpu>" BROKEN_KERNELS="$<TARGET_FILE:broken_kernels>")
add_dependencies(reference_device_test with_host_gpu broken_kernels)

if(ATTNCHECK_HAVE_CUDA)
  add_executable(offload_gpu_test)
  target_link_libraries(offload_gpu_test PRIVATE offload_tests attncheck_gpu_reference)
  gtest_discover_tests(offload_gpu_test PROPERTIES LABELS gpu)

  add_executable(softmax_terms_gpu_test terms_gpu_test.cu)
  # nvcc only warns where a function for both sides calls one for the host.
  target_compile_options(softmax_terms_gpu_test PRIVATE
    --expt-relaxed-constexpr --Werror=cross-execution-space-call)
  target_link_libraries(softmax_terms_gpu_test PRIVATE CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(softmax_terms_gpu_test PROPERTIES LABELS gpu)
endif()

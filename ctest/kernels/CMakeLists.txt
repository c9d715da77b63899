# Tests of the host executor, and of the primitives' two bodies against each other.

add_executable(host_executor_test numbers_test.cpp)
attncheck_host_sources(host_executor_test instructions_test.cpp scheduler_test.cpp)
target_link_libraries(host_executor_test PRIVATE Eigen3::Eigen GTest::gtest_main)
gtest_discover_tests(host_executor_test PROPERTIES LABELS host)

add_executable(primitives_gpu_test primitives_gpu_test.cpp)
attncheck_host_sources(primitives_gpu_test probe.cu)
attncheck_cuda_sources(primitives_gpu_test probe.cu)
target_link_libraries(primitives_gpu_test PRIVATE GTest::gtest_main)
gtest_discover_tests(primitives_gpu_test PROPERTIES LABELS gpu)

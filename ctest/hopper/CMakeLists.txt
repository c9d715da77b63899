# The GPU-only kernel where it cannot run, and cases that `verify` seldom draws where it can.
add_executable(hopper_test hopper_test.cpp)
target_compile_options(hopper_test PRIVATE -O0)
target_link_libraries(hopper_test PRIVATE attncheck_test_support attncheck_kernels)
add_dependencies(hopper_test attncheck)
gtest_discover_tests(hopper_test TEST_FILTER "Hopper.*" TEST_LIST hopper_host_tests
                     DISCOVERY_TIMEOUT 60 PROPERTIES LABELS host)
gtest_discover_tests(hopper_test TEST_FILTER "OnHopper.*" TEST_LIST hopper_gpu_tests
                     DISCOVERY_TIMEOUT 60 PROPERTIES LABELS gpu RESOURCE_GROUPS gpus:1)

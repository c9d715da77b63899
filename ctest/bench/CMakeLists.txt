add_library(timed_kernels MODULE timed_kernels.cpp)
target_link_libraries(timed_kernels PRIVATE test_emulation)

attncheck_test(bench_test bench_test.cpp)
target_link_libraries(bench_test PRIVATE attncheck_runner)
target_compile_definitions(bench_test PRIVATE
  TIMED_KERNELS="$<TARGET_FILE:timed_kernels>" BROKEN_KERNELS="$<TARGET_FILE:broken_kernels>")
add_dependencies(bench_test timed_kernels broken_kernels)

add_test(NAME gpu.Bench COMMAND attncheck bench flash plain --device cuda --case "hq=16 d=64"
                                --tokens 16k --length 256,2k --time 10ms)
set_tests_properties(gpu.Bench PROPERTIES LABELS gpu RESOURCE_GROUPS gpus:1
                     SKIP_REGULAR_EXPRESSION "this machine has none")

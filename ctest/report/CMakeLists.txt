add_library(adjustable_kernel MODULE adjustable_kernel.c)
target_link_libraries(adjustable_kernel PRIVATE dlpack::dlpack m)

attncheck_test(report_test report_test.cpp recommendation_test.cpp)
target_compile_definitions(report_test PRIVATE ADJUSTABLE_KERNEL="$<TARGET_FILE:adjustable_kernel>"
  ROUNDING_KERNELS="$<TARGET_FILE:rounding_kernels>")
add_dependencies(report_test adjustable_kernel rounding_kernels)

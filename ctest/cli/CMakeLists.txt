attncheck_test(cli_test command_test.cpp model_test.cpp)
target_link_libraries(cli_test PRIVATE attncheck_runner nlohmann_json::nlohmann_json)

attncheck_test(out_folder_test out_folder_test.cpp)
target_compile_definitions(out_folder_test PRIVATE
  ADJUSTABLE_KERNEL="$<TARGET_FILE:adjustable_kernel>")
add_dependencies(out_folder_test adjustable_kernel)

attncheck_test(screen_test screen_test.cpp)
target_link_libraries(screen_test PRIVATE attncheck_runner nlohmann_json::nlohmann_json)
target_compile_definitions(screen_test PRIVATE BROKEN_KERNELS="$<TARGET_FILE:broken_kernels>")
add_dependencies(screen_test broken_kernels)

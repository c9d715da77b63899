attncheck_test(cli_test command_test.cpp)
target_link_libraries(cli_test PRIVATE attncheck_runner nlohmann_json::nlohmann_json)

attncheck_test(out_folder_test out_folder_test.cpp)
target_compile_definitions(out_folder_test PRIVATE
  ADJUSTABLE_KERNEL="$<TARGET_FILE:adjustable_kernel>")
add_dependencies(out_folder_test adjustable_kernel)

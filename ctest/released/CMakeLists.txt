add_library(released_plugin MODULE plugin.c)
target_link_libraries(released_plugin PRIVATE dlpack::dlpack m)

attncheck_test(released_test released_test.cpp)
target_compile_definitions(released_test PRIVATE RELEASED_PLUGIN="$<TARGET_FILE:released_plugin>")
target_link_libraries(released_test PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(released_test released_plugin)

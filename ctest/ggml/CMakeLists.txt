# The test links this object to whichever ggml build is named when it runs.
add_library(altered_ggml OBJECT altered_ggml.c)
set_target_properties(altered_ggml PROPERTIES POSITION_INDEPENDENT_CODE ON)

attncheck_test(ggml_test ggml_test.cpp)
target_compile_definitions(ggml_test PRIVATE
  ALTERED_GGML="$<TARGET_OBJECTS:altered_ggml>" C_COMPILER="${CMAKE_C_COMPILER}")
add_dependencies(ggml_test altered_ggml)

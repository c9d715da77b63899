attncheck_test(gate_test gate_test.cpp)
target_compile_definitions(gate_test PRIVATE
  ADJUSTABLE_KERNEL="$<TARGET_FILE:adjustable_kernel>" C_COMPILER="${CMAKE_C_COMPILER}"
  DLPACK_INCLUDE="$<JOIN:$<TARGET_PROPERTY:dlpack::dlpack,INTERFACE_INCLUDE_DIRECTORIES>, -I>")
target_link_libraries(gate_test PRIVATE attncheck_cli)
add_dependencies(gate_test adjustable_kernel)

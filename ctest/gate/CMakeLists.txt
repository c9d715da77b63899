attncheck_test(gate_test changes_test.cpp gate_test.cpp speed_test.cpp)
target_compile_definitions(gate_test PRIVATE
  ADJUSTABLE_KERNEL="$<TARGET_FILE:adjustable_kernel>" C_COMPILER="${CMAKE_C_COMPILER}"
  COSTLY_PLUGINS="${PROJECT_BINARY_DIR}/costly"
  DLPACK_INCLUDE="$<JOIN:$<TARGET_PROPERTY:dlpack::dlpack,INTERFACE_INCLUDE_DIRECTORIES>, -I>")
target_link_libraries(gate_test PRIVATE attncheck_cli)

# Builds of one kernel that differ at one query row.
function(one_row_plugin name)
  costly_plugin(${name} adjustable_kernel "WHEN=SIZE(tq)==1" ${ARGN})
  add_dependencies(gate_test ${name})
endfunction()
one_row_plugin(row_70us SECONDS=70e-6)
one_row_plugin(row_92us SECONDS=92e-6)
one_row_plugin(row_hungry WORKSPACE=0x1p22)
one_row_plugin(row_too_large WORKSPACE=0x1p33)
one_row_plugin(row_refused REFUSAL="no")

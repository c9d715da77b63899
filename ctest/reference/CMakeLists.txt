attncheck_test(reference_test matrix_unit_test.cpp softmax_attention_test.cpp)
target_link_libraries(reference_test PRIVATE attncheck_reference)
target_compile_options(reference_test PRIVATE ${ATTNCHECK_ARCH_FLAGS})  # they set the size of a Pack

attncheck_test(softmax_formula_test softmax_formula_test.cpp)
target_link_libraries(softmax_formula_test PRIVATE attncheck_formulas rapidcheck)

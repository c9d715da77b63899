# The plain formulas, which define the operators. Only the tests build them, to hold the fast
# references to them.
add_library(attncheck_formulas STATIC
  ${CMAKE_CURRENT_LIST_DIR}/cosine/formula.cpp ${CMAKE_CURRENT_LIST_DIR}/softmax/formula.cpp)
# Eigen aligns its matrices by instruction set, so all that use it in one program need the same.
target_compile_options(attncheck_formulas PRIVATE ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_formulas PUBLIC attncheck_reference PRIVATE Eigen3::Eigen)

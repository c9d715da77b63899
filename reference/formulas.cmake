# The plain formulas, which define the operators. Only the tests build them, to hold the fast
# references to them.
set(formulas softmax/formula.cpp cosine/formula.cpp
             linear/formula.cpp linear/formula/autodiff.cpp linear/formula/head.cpp)
list(TRANSFORM formulas PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(attncheck_formulas STATIC ${formulas})
# Eigen aligns its matrices by instruction set, so all that use it in one program need the same.
target_compile_options(attncheck_formulas PRIVATE ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_formulas PUBLIC attncheck_reference PRIVATE Eigen3::Eigen)
# GCC 12 takes the AVX-512 intrinsics in Eigen for uninitialised (its bug 105593).
target_compile_options(attncheck_formulas PRIVATE
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")

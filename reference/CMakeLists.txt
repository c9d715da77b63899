add_library(attncheck_reference STATIC
  operator.cpp profile.cpp softmax_attention.cpp softmax_slice.cpp softmax_weights.cpp
  uncertain.cpp)
target_compile_options(attncheck_reference PRIVATE -O3 -fno-math-errno ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_reference PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)

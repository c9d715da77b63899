add_library(attncheck_reference STATIC
  equivalents.cpp operator.cpp profile.cpp cosine/operator.cpp cosine/unit_vectors.cpp
  simd/products.cpp
  softmax/backward.cpp softmax/dot_products.cpp softmax/evaluation.cpp softmax/forward.cpp
  softmax/input_matrix.cpp softmax/operator.cpp softmax/pairs.cpp softmax/quantised_query.cpp
  softmax/results.cpp softmax/rough_product.cpp softmax/rounding.cpp softmax/signature.cpp
  softmax/sums.cpp softmax/tile.cpp softmax/weights.cpp)
target_compile_options(attncheck_reference PRIVATE
  -O3 -fno-math-errno -fopenmp-simd ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_reference PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)
include(linear/sources.cmake)

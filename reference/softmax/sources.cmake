target_sources(attncheck_reference PRIVATE
  softmax/append.cpp softmax/operator.cpp softmax/pairs.cpp softmax/serving_signature.cpp
  softmax/signature.cpp softmax/tiling/eight_bits.cpp
  softmax/tiling/backward.cpp softmax/tiling/dot_products.cpp softmax/tiling/evaluation.cpp
  softmax/tiling/forward.cpp softmax/tiling/input_matrix.cpp softmax/tiling/products.cpp
  softmax/tiling/quantised_query.cpp softmax/tiling/results.cpp softmax/tiling/rough_product.cpp
  softmax/tiling/rounding.cpp softmax/tiling/sums.cpp softmax/tiling/tile.cpp
  softmax/tiling/weights.cpp softmax/tiling/slice.cpp softmax/tiling/offload.cpp
  softmax/tiling/cross_check.cpp)

add_library(attncheck_reference STATIC
  equivalents.cpp operator.cpp profile.cpp cosine/operator.cpp cosine/unit_vectors.cpp
  states/convolution.cpp states/merge.cpp states/pool.cpp states/pooled_scan.cpp)
target_compile_options(attncheck_reference PRIVATE
  -O3 -fno-math-errno -fopenmp-simd ${ATTNCHECK_ARCH_FLAGS})
# GCC 12 takes the AVX-512 intrinsics in Eigen for uninitialised (its bug 105593).
target_compile_options(attncheck_reference PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_link_libraries(attncheck_reference PUBLIC attncheck_fixtures PRIVATE Eigen3::Eigen)
include(softmax/sources.cmake)
include(linear/sources.cmake)
include(softmax/gpu/library.cmake)

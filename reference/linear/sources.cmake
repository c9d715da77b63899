set(linear_driver
  autodiff/estimate.cpp autodiff/matrix.cpp autodiff/tape.cpp linear/operators.cpp
  linear/scan/correlation.cpp linear/scan/error_growth.cpp linear/scan/fast_operators.cpp
  linear/scan/gate_gradient.cpp linear/scan/head.cpp linear/scan/head_layout.cpp
  linear/scan/low_rank.cpp linear/scan/result_errors.cpp linear/scan/scan.cpp
  linear/scan/sweeps.cpp linear/scan/tile.cpp)
target_sources(attncheck_reference PRIVATE ${linear_driver} linear/cut.cpp linear/signatures.cpp)
# Loops with a condition vectorise only where both of its sides may be computed. GCC 12 takes the
# AVX-512 intrinsics in Eigen for uninitialised (its bug 105593).
set_source_files_properties(${linear_driver} PROPERTIES COMPILE_OPTIONS
  "-fopenmp-simd;-fno-trapping-math;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

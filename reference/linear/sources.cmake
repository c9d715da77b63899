set(linear_arithmetic
  linear/estimate.cpp linear/fast_operators.cpp linear/feedback.cpp linear/gate_gradient.cpp
  linear/pace.cpp linear/rows.cpp linear/scan.cpp linear/slice.cpp linear/state.cpp
  linear/sweep.cpp linear/tape.cpp linear/walk.cpp linear/window.cpp)
target_sources(attncheck_reference PRIVATE ${linear_arithmetic}
  linear/cut.cpp linear/operators.cpp linear/signatures.cpp)
# Loops with a condition vectorise only where both of its sides may be computed. GCC 12 takes the
# AVX-512 intrinsics in Eigen for uninitialised (its bug 105593).
set_source_files_properties(${linear_arithmetic} PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

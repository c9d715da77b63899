target_sources(attncheck_reference PRIVATE
  linear/cut.cpp linear/estimate.cpp linear/feedback.cpp linear/formulas.cpp
  linear/gate_gradient.cpp linear/operators.cpp linear/pace.cpp linear/scan.cpp
  linear/signatures.cpp linear/slice.cpp linear/state.cpp linear/sweep.cpp linear/tape.cpp
  linear/values.cpp)
set_source_files_properties(linear/values.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(linear/state.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

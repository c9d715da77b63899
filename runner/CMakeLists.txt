add_library(attncheck_runner STATIC
  find_kernels.cpp in_caller.cpp runner.cpp
  schedule/case_order.cpp schedule/interrupt.cpp schedule/known_faults.cpp schedule/run.cpp
  schedule/side_by_side.cpp
  diagnose/causes.cpp diagnose/edges.cpp diagnose/explain.cpp diagnose/hints.cpp diagnose/probe.cpp
  diagnose/probe_cases.cpp diagnose/triage.cpp diagnose/trigger.cpp
  diagnose/learn_conventions.cpp diagnose/learn_numerics.cpp diagnose/rounding_fit.cpp
  diagnose/sample.cpp
  results/coverage.cpp results/declaration.cpp results/fault_words.cpp results/formatting.cpp
  results/read_folder.cpp results/records.cpp results/results_file.cpp results/scale_coverage.cpp results/summary.cpp
  results/traceback.cpp results/write_file.cpp
  variants/allowance.cpp variants/choose.cpp variants/compiler.cpp variants/costs.cpp
  variants/modules.cpp variants/pairs.cpp variants/try_out.cpp variants/unsafe_cases.cpp
  timing/compact_tensors.cpp timing/cost.cpp timing/measure.cpp timing/measurement.cpp
  timing/sampled_reference.cpp)
target_compile_options(attncheck_runner PRIVATE ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_runner
  PUBLIC attncheck_properties nlohmann_json::nlohmann_json
  PRIVATE attncheck_log)

add_library(attncheck_properties STATIC
  accuracy.cpp combinations.cpp determinism.cpp dropout.cpp graph.cpp history.cpp invariance.cpp
  layout.cpp limits.cpp memory.cpp mixed_dtype.cpp range.cpp sanitizer.cpp workloads.cpp
  cache.cpp call_times.cpp ordinary.cpp property.cpp refusal.cpp result.cpp trial.cpp
  generate/cost.cpp generate/features.cpp generate/generator.cpp generate/repair.cpp
  generate/scenarios.cpp generate/shrink.cpp generate/variants.cpp
  models/config.cpp models/layer.cpp models/models.cpp
  judge/dropout_mask.cpp judge/judge.cpp judge/locate.cpp judge/parts.cpp judge/statistics.cpp
  judge/reference_device.cpp)
include(${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
attncheck_embed(attncheck_properties models models/table.txt)
target_compile_options(attncheck_properties PRIVATE ${ATTNCHECK_ARCH_FLAGS})
# The loops over elements. NaNs and infinities keep their meaning.
set_source_files_properties(judge/judge.cpp judge/statistics.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math")
target_link_libraries(attncheck_properties
  PUBLIC attncheck_harness rapidcheck
  PRIVATE attncheck_gpu_reference attncheck_log nlohmann_json::nlohmann_json)

add_library(attncheck_properties STATIC
  arena.cpp cache.cpp deal.cpp shared_file.cpp write_file.cpp
  channel.cpp explain.cpp generator.cpp hints.cpp judge.cpp kernel.cpp locate.cpp
  measurement.cpp probe.cpp
  process.cpp property.cpp python.cpp randomness.cpp repair.cpp result.cpp results_file.cpp
  lockstep.cpp run.cpp runner.cpp shrink.cpp statistics.cpp summary.cpp triage.cpp trial.cpp
  coverage.cpp ordinary.cpp pace.cpp refusal.cpp checks/history.cpp
  causes.cpp wording.cpp worker.cpp
  checks/accuracy.cpp checks/determinism.cpp checks/dropout.cpp checks/invariance.cpp checks/layout.cpp
  checks/limits.cpp checks/memory.cpp checks/mixed_dtype.cpp checks/range.cpp checks/sanitizer.cpp
  worker/host_device.cpp worker/load.cpp worker/serve.cpp
  worker/compiler_watch.cpp worker/host_meter.cpp worker/stopwatch.cpp
  measure.cpp measure/cost.cpp measure/parts.cpp measure/standard.cpp measure/stored.cpp)
target_compile_options(attncheck_properties PRIVATE ${ATTNCHECK_ARCH_FLAGS})
# The loops over elements. NaNs and infinities keep their meaning.
set_source_files_properties(judge.cpp statistics.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math")
target_link_libraries(attncheck_properties
  PUBLIC attncheck_reference attncheck_kernels rapidcheck
  PRIVATE attncheck_log nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

if(ATTNCHECK_HAVE_CUDA)
  # The worker's own kernels run beside any plugin, whatever GPU that was built for.
  add_library(attncheck_worker_kernels STATIC worker/contention.cu worker/eviction.cu)
  attncheck_build_for_every_gpu(attncheck_worker_kernels)
  target_sources(attncheck_properties PRIVATE worker/cuda_device.cpp worker/cuda_error.cpp
    worker/cuda_meter.cpp)
  target_link_libraries(attncheck_properties PRIVATE attncheck_worker_kernels CUDA::cudart_static)
else()
  target_sources(attncheck_properties PRIVATE worker/no_cuda_device.cpp)
endif()

add_library(attncheck_harness STATIC
  adapters.cpp arena.cpp channel.cpp fork_server.cpp formula.cpp kernel.cpp outputs.cpp process.cpp
  python.cpp reserve.cpp shared_file.cpp worker.cpp worker/compiler_watch.cpp
  worker/host_device.cpp worker/host_meter.cpp worker/load.cpp worker/serve.cpp worker/stopwatch.cpp)
target_compile_options(attncheck_harness PRIVATE ${ATTNCHECK_ARCH_FLAGS})
target_link_libraries(attncheck_harness
  PUBLIC attncheck_reference attncheck_kernels
  PRIVATE attncheck_log nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

if(ATTNCHECK_HAVE_CUDA)
  # The worker's own kernels run beside any plugin, whatever GPU that was built for.
  add_library(attncheck_worker_kernels STATIC worker/contention.cu worker/eviction.cu)
  attncheck_build_for_every_gpu(attncheck_worker_kernels)
  target_sources(attncheck_harness PRIVATE worker/cuda_device.cpp worker/cuda_error.cpp
    worker/cuda_meter.cpp)
  target_link_libraries(attncheck_harness PRIVATE attncheck_worker_kernels CUDA::cudart_static)
else()
  target_sources(attncheck_harness PRIVATE worker/no_cuda_device.cpp)
endif()

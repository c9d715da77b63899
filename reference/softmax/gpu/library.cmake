# A library of its own, since it does not depend on the processor's instruction set.
add_library(attncheck_gpu_reference STATIC)
target_link_libraries(attncheck_gpu_reference PUBLIC attncheck_reference)
if(ATTNCHECK_HAVE_CUDA)
  target_sources(attncheck_gpu_reference PRIVATE softmax/gpu/cuda_gpu.cu)
  # nvcc only warns where a function for both sides calls one for the host.
  target_compile_options(attncheck_gpu_reference PRIVATE
    --expt-relaxed-constexpr --Werror=cross-execution-space-call)
  target_link_libraries(attncheck_gpu_reference PRIVATE CUDA::cudart_static)
else()
  target_sources(attncheck_gpu_reference PRIVATE softmax/gpu/no_gpu.cpp)
endif()

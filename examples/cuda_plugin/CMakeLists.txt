# Two plugins, checked by this project's own ctest: one for the GPU and one in plain C.
cmake_minimum_required(VERSION 3.22)
project(attention_plugins LANGUAGES C CXX)

find_package(attncheck REQUIRED)
enable_testing()
attncheck_share_gpus()
set(CASES 200 CACHE STRING "How many cases to draw for each property")

# Both kernels take one dtype, so there is nothing for mixed_dtype to check.
add_library(host_attention MODULE host_attention.c)
target_link_libraries(host_attention PRIVATE attncheck::kernel m)
attncheck_add_test(host_attention HOST EXCLUDE mixed_dtype ARGS --cases ${CASES})

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80)  # newer GPUs compile the PTX
  endif()
  enable_language(CUDA)
  add_library(cuda_attention MODULE cuda_attention.cu)
  target_link_libraries(cuda_attention PRIVATE attncheck::kernel)
  attncheck_add_test(cuda_attention EXCLUDE mixed_dtype ARGS --cases ${CASES})
else()
  message(STATUS "No nvcc: cuda_attention is not built")
endif()

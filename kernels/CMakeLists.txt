# The host executor, and the bundled kernels for the host and for CUDA.

add_library(attncheck_host_executor STATIC host/instructions.cpp host/scheduler.cpp)
target_link_libraries(attncheck_host_executor PRIVATE Boost::context)
# The products of an mma are exact, so fusing them changes no bit.
target_compile_options(attncheck_host_executor PRIVATE -O3 -ffp-contract=fast ${ATTNCHECK_ARCH_FLAGS})
# A plugin that links the executor keeps its copy to itself.
set_target_properties(attncheck_host_executor PROPERTIES CXX_VISIBILITY_PRESET hidden)

# attncheck_host_sources(TARGET SOURCE...) compiles kernel sources as C++, for the host executor.
function(attncheck_host_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES LANGUAGE CXX)
  target_compile_options(${target} PRIVATE ${ATTNCHECK_ARCH_FLAGS}
    "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wno-unknown-pragmas>")
  target_link_libraries(${target} PRIVATE attncheck_host_executor dlpack::dlpack)
endfunction()

# attncheck_cuda_sources(TARGET SOURCE...) compiles the same sources with nvcc, where there is one.
# CMake gives a file one language, so nvcc gets a generated file that includes it.
function(attncheck_cuda_sources target)
  if(NOT ATTNCHECK_HAVE_CUDA)
    return()
  endif()
  foreach(source IN LISTS ARGN)
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/nvcc/${source})
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n")
    target_sources(${target} PRIVATE ${wrapper})
  endforeach()
  target_compile_definitions(${target} PRIVATE ATTNCHECK_HAVE_CUDA)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()

add_library(attncheck_kernels STATIC bundled.cpp)
target_link_libraries(attncheck_kernels PUBLIC dlpack::dlpack)
target_include_directories(attncheck_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# bundle(FAMILY SOURCE...) adds kernel sources, one of which defines FAMILY_kernels().
macro(bundle family)
  attncheck_host_sources(attncheck_kernels ${ARGN})
  attncheck_cuda_sources(attncheck_kernels ${ARGN})
  string(APPEND families "ATTNCHECK_FAMILY(${family})\n")
endmacro()

foreach(folder softmax decode cosine recurrent chunked hopper serving states)
  include(${folder}/bundle.cmake)
endforeach()
file(CONFIGURE OUTPUT families.inc CONTENT "${families}")

include(ggml/adapter.cmake)

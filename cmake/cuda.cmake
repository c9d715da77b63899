# Finds the optional CUDA Toolkit, and sets ATTNCHECK_HAVE_CUDA.
set(ATTNCHECK_HAVE_CUDA OFF)
if(ATTNCHECK_CUDA)
  find_program(ATTNCHECK_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(ATTNCHECK_CUDA AND ATTNCHECK_NVCC)
  execute_process(COMMAND ${ATTNCHECK_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(ATTNCHECK_HAVE_CUDA ON)
  endif()
endif()

if(ATTNCHECK_HAVE_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${ATTNCHECK_NVCC})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere, Ada and Hopper; newer GPUs compile the PTX.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    set(ATTNCHECK_DEFAULT_GPUS ON)
  endif()
  enable_language(CUDA)
  # CMake before 3.25.2 does not know nvcc's flag for C++20.
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  find_package(CUDAToolkit REQUIRED)
else()
  message(STATUS "No CUDA Toolkit 12 or newer: the kernels are built for the host executor only")
endif()

# attncheck_share_ptx(TARGET EXCEPT SOURCE...) makes Hopper's machine code from Ampere's PTX, which
# saves a quarter of nvcc's time. The two PTX are the same unless a source tests __CUDA_ARCH__.
function(attncheck_share_ptx target)
  if(NOT ATTNCHECK_DEFAULT_GPUS)
    return()
  endif()
  cmake_parse_arguments(arg "" "" EXCEPT ${ARGN})
  get_target_property(folder ${target} BINARY_DIR)
  list(TRANSFORM arg_EXCEPT PREPEND ${folder}/)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "/nvcc/")
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 80-real)
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS
    "--generate-code=arch=compute_80,code=[compute_80,sm_90]")
  set_source_files_properties(${arg_EXCEPT} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS
    "--generate-code=arch=compute_90,code=[compute_90,sm_90]")
endfunction()

# Compiles a target for every GPU that the Toolkit knows, whatever CMAKE_CUDA_ARCHITECTURES holds.
# The oldest GPU's PTX serves GPUs that are newer than the Toolkit. The others get machine code too,
# because a driver that is older than the Toolkit cannot compile its PTX.
function(attncheck_build_for_every_gpu target)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listed
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "sm_[0-9]+" gpus "${listed}")
  list(REMOVE_DUPLICATES gpus)
  list(SORT gpus COMPARE NATURAL)
  list(GET gpus 0 oldest)
  string(REPLACE sm_ compute_ ptx ${oldest})
  list(JOIN gpus , machine_code)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE
    --gpu-architecture=${ptx} --gpu-code=${ptx},${machine_code} -Wno-deprecated-gpu-targets)
endfunction()

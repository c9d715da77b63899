# Tests of the host executor, of the primitives' two bodies against each other, and of the C worker.

add_executable(host_executor_test numbers_test.cpp)
attncheck_host_sources(host_executor_test instructions_test.cpp scheduler_test.cpp)
target_link_libraries(host_executor_test PRIVATE Eigen3::Eigen GTest::gtest_main)
gtest_discover_tests(host_executor_test PROPERTIES LABELS host)

add_executable(primitives_gpu_test primitives_gpu_test.cpp)
attncheck_host_sources(primitives_gpu_test probe.cu)
attncheck_cuda_sources(primitives_gpu_test probe.cu)
target_link_libraries(primitives_gpu_test PRIVATE GTest::gtest_main)
gtest_discover_tests(primitives_gpu_test PROPERTIES LABELS gpu)

add_library(stand_in_compiler SHARED stand_in_compiler.c)
set_target_properties(stand_in_compiler PROPERTIES OUTPUT_NAME nvidia-ptxjitcompiler)
add_library(troubled_kernel MODULE troubled_kernel.cpp)
target_link_libraries(troubled_kernel PRIVATE dlpack::dlpack stand_in_compiler)
attncheck_test(worker_test worker_test.cpp)
target_link_libraries(worker_test PRIVATE attncheck_runner)
target_compile_definitions(worker_test PRIVATE TROUBLED_KERNEL="$<TARGET_FILE:troubled_kernel>")
add_dependencies(worker_test troubled_kernel)

if(ATTNCHECK_HAVE_CUDA)
  # It brings its own stand-in for the CUDA runtime, so it links no library that has the real one.
  attncheck_test(cuda_error_test cuda_error_test.cpp
                 ${PROJECT_SOURCE_DIR}/harness/worker/cuda_error.cpp)
  target_include_directories(cuda_error_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  find_program(ATTNCHECK_CUOBJDUMP cuobjdump HINTS ${CUDAToolkit_BIN_DIR})
  add_test(NAME CWorker.ItsKernelsHaveCodeForEveryGpu COMMAND ${CMAKE_COMMAND}
    -DNVCC=${CMAKE_CUDA_COMPILER} -DCUOBJDUMP=${ATTNCHECK_CUOBJDUMP}
    "-DOBJECTS=$<TARGET_OBJECTS:attncheck_worker_kernels>"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/every_gpu.cmake)
  set_tests_properties(CWorker.ItsKernelsHaveCodeForEveryGpu PROPERTIES LABELS host
    DISABLED $<NOT:$<BOOL:${ATTNCHECK_CUOBJDUMP}>>)
endif()

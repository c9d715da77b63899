// The names that let one source file compile for CUDA with nvcc and for the host with C++.
#pragma once

// ATTNCHECK_TARGET is an inline namespace, so that both compilations link into one executable.
#ifdef __CUDACC__
#define ATTNCHECK_TARGET on_cuda
#define ATTNCHECK_DEVICE_NAME "cuda"
#define ATTNCHECK_KERNEL __global__
#define ATTNCHECK_DEVICE __device__ __forceinline__
#define ATTNCHECK_ANYWHERE __host__ __device__ __forceinline__
#else
#define ATTNCHECK_TARGET on_host
#define ATTNCHECK_DEVICE_NAME "host"
#define ATTNCHECK_KERNEL
#define ATTNCHECK_DEVICE inline
#define ATTNCHECK_ANYWHERE inline
#endif

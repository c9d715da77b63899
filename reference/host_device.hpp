// Marks the error terms, which both host code and CUDA device code may call.
#pragma once

#ifdef __CUDACC__
#define ATTNCHECK_HOST_DEVICE __host__ __device__
#else
#define ATTNCHECK_HOST_DEVICE
#endif

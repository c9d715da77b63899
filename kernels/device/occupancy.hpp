// Limits a kernel's registers, so that `blocks` blocks of `threads` fit on a multiprocessor.
#pragma once

#ifdef __CUDACC__
#define ATTNCHECK_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#define ATTNCHECK_LAUNCH_BOUNDS(threads, blocks)
#endif

/* The kernel of the plugin INNER, with right results at a higher cost. Where WHEN holds:
 *   SECONDS    is the CPU time of a forward pass, of which the inner one `took` a part
 *   WORKSPACE  is how many more bytes it asks for
 *   REFUSAL    is why it refuses */
#include <dlfcn.h>
#include <time.h>

#include "kernels/attncheck_kernel.h"

#ifndef WHEN
#define WHEN 1
#endif
#ifndef SECONDS
#define SECONDS took
#endif
#ifndef WORKSPACE
#define WORKSPACE 0
#endif
#ifndef REFUSAL
#define REFUSAL NULL
#endif
#define SIZE(name) (attncheck_find_option(call, #name)->number)

static const attncheck_kernel* inner;

static double cpu_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static const char* supports(const attncheck_call* call) {
  const char* refusal = REFUSAL;
  if ((WHEN) && refusal) return refusal;
  return inner->supports ? inner->supports(call) : NULL;
}

static size_t workspace_bytes(const attncheck_call* call) {
  const size_t own = inner->workspace_bytes ? inner->workspace_bytes(call) : 0;
  return (WHEN) ? own + (size_t)(WORKSPACE) : own;
}

static const char* forward(const attncheck_call* call) {
  const double start = cpu_seconds();
  const char* error = inner->forward(call);
  const double took = cpu_seconds() - start;
  const double seconds = (WHEN) ? (SECONDS) : 0;
  while (seconds > took && cpu_seconds() - start < seconds) continue;
  return error;
}

const attncheck_kernel* const* attncheck_kernels(void) {
  static attncheck_kernel outer;
  static const attncheck_kernel* list[] = {&outer, NULL};
  void* library = dlopen(INNER, RTLD_NOW | RTLD_LOCAL);
  if (!library) return NULL;
  const attncheck_kernel* const* (*kernels)(void) = NULL;
  *(void**)&kernels = dlsym(library, "attncheck_kernels");
  inner = kernels()[0];
  outer = *inner;
  outer.supports = supports;
  outer.workspace_bytes = workspace_bytes;
  outer.forward = forward;
  return list;
}

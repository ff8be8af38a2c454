/* The first library of every session on a board.
 *
 * TVM's server stops serving for good when a session ends with any status but 0, and a hanging
 * kernel holds its board until the session expires. With this loaded, both end the session cleanly,
 * so the server deletes its files and offers the board again. It also compares outputs where they are,
 * and puts HARL's thread pool in the place of TVM's.
 */
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "pool.h"

/* TVM's calling convention, and the head of a DLTensor. */
typedef struct { int32_t type; uint32_t padding; union { int64_t number; void *pointer; }; } Any;
typedef struct { char *data; } Tensor;
enum { INTEGER = 1, TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };
#define FUNCTION(name) int __tvm_ffi_##name(void *self, const Any *args, int32_t count, Any *result)

static int give(Any *result, int64_t number) {
  *result = (Any){.type = INTEGER, .number = number};
  return 0;
}

static void leave(int number) { _exit(0); }

/* End the session after so many seconds; 0 for never. And whenever a kernel crashes. */
FUNCTION(watch) {
  const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGALRM};
  for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) signal(fatal[i], leave);
  return give(result, alarm((unsigned)args[0].number));
}

static char *data(Any tensor) {
  char *head = (char *)tensor.pointer + (tensor.type == TENSOR_OBJECT ? OBJECT_HEADER_BYTES : 0);
  return ((Tensor *)head)->data;
}

/* Fill a tensor of so many bytes with /proc/cpuinfo, which TVM's download finds empty. */
FUNCTION(cpuinfo) {
  FILE *file = fopen("/proc/cpuinfo", "r");
  size_t size = file ? fread(data(args[0]), 1, (size_t)args[1].number, file) : 0;
  if (file) fclose(file);
  return give(result, (int64_t)size);
}

/* (a library's path in a tensor, threads): 1 once its pool serves the kernels that are loaded next. */
FUNCTION(use_pool) {
  void *library = dlopen(data(args[0]), RTLD_NOW | RTLD_GLOBAL), *all = dlopen(NULL, RTLD_LAZY);
  const thread_pool *pool = library ? dlsym(library, "harl_pool_1") : NULL;
  int (*provide)(const char *, void *) = dlsym(all, "TVMFFIEnvModRegisterContextSymbol");
  if (!pool || !provide) return give(result, 0);
  provide("__TVMBackendParallelLaunch", pool->launch);
  provide("__TVMBackendAllocWorkspace", pool->allocate);
  provide("__TVMBackendFreeWorkspace", pool->release);
  pool->enter((int)args[1].number);
  return give(result, 1);
}

static void *of_driver(const char *name) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? dlsym(driver, name) : NULL;
}

/* The newest CUDA that NVIDIA's driver serves, which TVM doesn't tell. 0 if there is none. */
FUNCTION(cuda_driver) {
  int version = 0, (*ask)(int *) = of_driver("cuDriverGetVersion");
  if (ask) ask(&version);
  return give(result, version);
}

/* The error with which that driver starts. */
FUNCTION(cuda_status) {
  int (*start)(unsigned) = of_driver("cuInit");
  return give(result, start ? start(0) : 0);
}

/* Floats of any format are in the order of their bits, once the negative ones are reversed. */
#define KEY(type, tensor) \
  (((type *)tensor)[i] < 0 ? (type)(((type *)tensor)[i] ^ most) : ((type *)tensor)[i])
#define COUNT_OUTSIDE(type, largest)                                                    \
  for (int64_t i = 0, most = largest; i < bytes / (int64_t)sizeof(type); i++)           \
    outside += KEY(type, actual) < KEY(type, low) || KEY(type, actual) > KEY(type, high)

/* (actual, low, high, bytes, bytes of an element): 0 if every element is within its bounds. */
FUNCTION(outside) {
  const char *actual = data(args[0]), *low = data(args[1]), *high = data(args[2]);
  int64_t bytes = args[3].number, outside = 0;
  if (low == high) return give(result, memcmp(actual, low, (size_t)bytes) != 0);
  switch (args[4].number) {
    case 2: COUNT_OUTSIDE(int16_t, INT16_MAX); break;
    case 4: COUNT_OUTSIDE(int32_t, INT32_MAX); break;
    case 8: COUNT_OUTSIDE(int64_t, INT64_MAX); break;
    default: outside = 1;
  }
  return give(result, outside);
}

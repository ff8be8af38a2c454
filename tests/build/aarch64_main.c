/* As much of TVM's runtime as a kernel needs. Usage: main GUARD KERNEL SIZE < inputs > output */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct { int32_t type, padding; void *value; } Any;
typedef struct {
  void *data;
  int32_t device, index, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides, offset;
} Tensor;
typedef struct { void *sync; int32_t tasks; } Group;
typedef int Function(void *, Any *, int32_t, Any *);

static int launch(int (*task)(int, Group *, void *), void *closure, int tasks) {
  Group group = {NULL, 4};
  return task(0, &group, closure) | task(1, &group, closure) | task(2, &group, closure) |
         task(3, &group, closure);
}
static void *take(int device, int index, uint64_t size, int code, int bits) {
  return aligned_alloc(64, size + 63 & ~63);
}
static int give_back(int device, int index, void *data) { return free(data), 0; }

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

int main(int count, char **words) {
  void *guard = dlopen(words[1], RTLD_NOW), *kernel = dlopen(words[2], RTLD_LAZY);
  if (!guard || !kernel) return fputs(dlerror(), stderr), 1;
  provide(kernel, "__TVMBackendParallelLaunch", launch);
  provide(kernel, "__TVMBackendAllocWorkspace", take);
  provide(kernel, "__TVMBackendFreeWorkspace", give_back);
  int64_t size = atoi(words[3]), shape[] = {size, size}, strides[] = {size, 1};
  Tensor tensors[3];
  Any arguments[3], result = {0}, patience = {1, 0, (void *)60};
  for (int i = 0; i < 3; i++) {
    tensors[i] = (Tensor){take(1, 0, 4 * size * size, 0, 0), 1, 0, 2, 2, 32, 1, shape, strides, 0};
    arguments[i] = (Any){7, 0, &tensors[i]};
    if (fread(tensors[i].data, 4, size * size, stdin) != size * size) return 2;
  }
  if (((Function *)dlsym(guard, "__tvm_ffi_watch"))(NULL, &patience, 1, &result)) return 3;
  if (((Function *)dlsym(kernel, "__tvm_ffi_main"))(NULL, arguments, 3, &result)) return 4;
  return fwrite(tensors[2].data, 4, size * size, stdout) != size * size;
}

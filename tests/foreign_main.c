/* As much of TVM's runtime as a kernel needs. Usage: main KERNEL [GUARD] < tensors > data
   Each tensor is its type's code and bits, its rank and its shape, as int64, and then its data. */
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
  void *kernel = dlopen(words[1], RTLD_LAZY), *guard = count > 2 ? dlopen(words[2], RTLD_NOW) : kernel;
  if (!guard || !kernel) return fputs(dlerror(), stderr), 1;
  provide(kernel, "__TVMBackendParallelLaunch", launch);
  provide(kernel, "__TVMBackendAllocWorkspace", take);
  provide(kernel, "__TVMBackendFreeWorkspace", give_back);
  int64_t head[3], shapes[32][8], strides[32][8], bytes[32], n = 0;
  Tensor tensors[32];
  Any arguments[32], result = {0}, patience = {1, 0, (void *)60};
  for (; fread(head, 8, 3, stdin); n++) {
    if (fread(shapes[n], 8, head[2], stdin) != head[2]) return 2;
    int64_t size = 1;
    for (int axis = head[2]; axis--; size *= shapes[n][axis]) strides[n][axis] = size;
    void *data = take(1, 0, bytes[n] = size * head[1] / 8, 0, 0);
    tensors[n] = (Tensor){data, 1, 0, head[2], head[0], head[1], 1, shapes[n], strides[n], 0};
    arguments[n] = (Any){7, 0, &tensors[n]};
    if (!fread(data, bytes[n], 1, stdin)) return 2;
  }
  if (count > 2 && ((Function *)dlsym(guard, "__tvm_ffi_watch"))(NULL, &patience, 1, &result)) return 3;
  if (((Function *)dlsym(kernel, "__tvm_ffi_main"))(NULL, arguments, n, &result)) return 4;
  return !fwrite(tensors[n - 1].data, bytes[n - 1], 1, stdout);
}

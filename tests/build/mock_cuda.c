/* A stand-in for NVIDIA's driver and runtime: an sm_86 and an sm_90, which run no code of a kernel.
 *
 * It accepts only cubins, and every launch multiplies two 32x32 matrices. If the file $MOCK_FAULT
 * exists, a launch deletes it and spoils the process, as a real fault does.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 32, INVALID_IMAGE = 200, ILLEGAL_ADDRESS = 700 };
static int spoilt, current;

static int real_index(int device) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible ? atoi(visible) : device;
}
int cudaGetDeviceCount(int *count) { return *count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : 2, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Mock"), 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  const int second = real_index(device);
  const int values[] = {[1] = 1024, [8] = 49152, [10] = 32, [16] = 20, [75] = 8 + second, 6 * !second};
  return *value = attribute < sizeof values / sizeof *values ? values[attribute] : 0, 0;
}
const char *cudaGetErrorString(int error) { return "an illegal memory access was encountered"; }
int cuGetErrorName(int error, const char **name) {
  return *name = error == INVALID_IMAGE ? "INVALID_IMAGE" : "CUDA_ERROR_ILLEGAL_ADDRESS", 0;
}
int cudaMalloc(void **data, size_t size) { return *data = aligned_alloc(256, size + 255 & ~255), 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { return memcpy(to, from, size), spoilt; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaStreamSynchronize(void) { return spoilt; }
int cudaDeviceSynchronize(void) { return spoilt; }
int cudaEventCreate(double **event) { return *event = malloc(sizeof **event), 0; }
int cudaEventRecord(double *event) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6, 0;
}
int cudaEventElapsedTime(float *ms, double *start, double *end) { return *ms = *end - *start, 0; }

int cuModuleLoadData(const void **module, const unsigned char *image) {
  const int cuda_machine = 190, architecture = real_index(current) ? 90 : 86;
  *module = image;
  return memcmp(image, "\177ELF", 4) || image[18] != cuda_machine ||
                 (image[48] != architecture && image[49] != architecture)
             ? INVALID_IMAGE : spoilt;
}
int cuModuleGetFunction(const void **function, const void *module) { return *function = module, 0; }
int cuLaunchKernelEx(void *launch, void *function, float ***arguments) {
  if (spoilt || (getenv("MOCK_FAULT") && !unlink(getenv("MOCK_FAULT")))) return spoilt = ILLEGAL_ADDRESS;
  const float *a = *arguments[0], *b = *arguments[1];
  for (int i = 0; i < SIZE * SIZE; i++) {
    float sum = 0;
    for (int k = 0; k < SIZE; k++) sum += a[i / SIZE * SIZE + k] * b[k * SIZE + i % SIZE];
    (*arguments[2])[i] = sum;
  }
  return 0;
}

// The calls that TVM and HARL make of NVIDIA's driver and runtime.
//
// The default stream runs its work at once. Any other runs it as late as it may, so that a missing
// wait shows. A process whose parent had started CUDA has no GPU.
// $EMULATED_GPUS lists the compute capabilities, and $EMULATED_DRIVER is its version.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {
enum { INVALID_VALUE = 1, OUT_OF_MEMORY, NOT_INITIALISED, OLD_DRIVER = 35, NO_DEVICE = 100, NO_BINARY = 209, FAULT = 700 };
using Work = std::vector<std::function<void()>>;
struct Stream { Work work; };
struct Event { double ms; Stream *stream; };
struct Image { char magic[8]; int64_t capability, bytes; };
struct Function { void (*entry)(void **); size_t arguments, shared_bytes = 48 << 10; };
struct Launch { Index blocks, threads; unsigned shared_bytes; Stream *stream; };
std::set<Stream *> streams;
int current;

std::vector<int> gpus() {
  std::istringstream text(getenv("EMULATED_GPUS"));
  std::vector<int> all;
  for (int capability; text >> capability;) all.push_back(capability);
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible ? std::vector<int>(*visible != 0, all[atoi(visible)]) : all;
}
int status() { return fault ? FAULT : 0; }
int finish(Stream *stream) {
  for (auto &step : stream ? std::move(stream->work) : Work()) step();
  return status();
}
int submit(Stream *stream, std::function<void()> step) {
  return stream ? stream->work.push_back(step) : step(), status();
}
}  // namespace

extern "C" {
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("EMULATED_DRIVER") ?: "99000"), 0; }
int cuInit(unsigned) {
  static const pid_t first = getpid();
  return getpid() != first ? NOT_INITIALISED : gpus().empty() ? NO_DEVICE : 0;
}
int cudaGetDeviceCount(int *count) {
  cuDriverGetVersion(count);
  return *count < 13000 ? OLD_DRIVER : (*count = gpus().size(), cuInit(0));
}
int cudaSetDevice(int device) { return current = device, 0; }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cuDeviceGetName(char *name, int, int) { return strcpy(name, "Emulated"), 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  const int values[][2] = {{1, 1024}, {8, 48 << 10}, {10, WARP}, {16, 20}, {75, gpus()[device] / 10}, {76, gpus()[device] % 10}};
  *value = 0;
  for (auto &[key, known] : values) *value += (key == attribute) * known;
  return 0;
}
const char *cudaGetErrorString(int error) {
  return error == FAULT ? fault : error == NO_BINARY ? "NO_BINARY_FOR_GPU" : error == OUT_OF_MEMORY ? "out of memory" : "INVALID_VALUE";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorName(int error, const char **name) { return *name = cudaGetErrorString(error), 0; }
int cudaPeekAtLastError() { return status(); }

int cudaMalloc(void **data, size_t bytes) { return (*data = allocate(bytes)) ? 0 : OUT_OF_MEMORY; }
int cudaFree(void *data) {
  for (Stream *stream : streams) finish(stream);
  return release(data), 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, Stream *stream) {
  return submit(stream, [=] { memcpy(to, from, bytes); });
}

int cudaStreamCreate(Stream **stream) { return streams.insert(*stream = new Stream()), 0; }
int cudaStreamCreateWithFlags(Stream **stream) { return cudaStreamCreate(stream); }
int cudaStreamSynchronize(Stream *stream) { return finish(stream); }
int cudaStreamWaitEvent(Stream *, Event *event) { return finish(event->stream); }
int cudaEventCreate(Event **event) { return *event = new Event(), 0; }
int cudaEventRecord(Event *event, Stream *stream) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return *event = {std::chrono::duration<double, std::milli>(now).count(), stream}, status();
}
int cudaEventElapsedTime(float *ms, Event *start, Event *end) { return *ms = end->ms - start->ms, status(); }

int cudaStreamEndCapture(Stream *stream, Work **graph) { return *graph = new Work(std::move(stream->work)), 0; }
int cudaGraphInstantiate(Work **executable, Work *graph) { return *executable = graph, 0; }
int cudaGraphLaunch(Work *graph, Stream *stream) {
  return submit(stream, [=] { for (auto &step : *graph) step(); });
}

// Code runs on later GPUs of its generation. The file stays open: the loader knows it by its name.
int cuModuleLoadData(void **module, const Image *image) {
  const int ours = gpus()[current], file = memfd_create("kernels", 0);
  if (memcmp(image->magic, "EMULATED", 8) || image->capability / 10 != ours / 10 || image->capability > ours) return NO_BINARY;
  if (write(file, image + 1, image->bytes) != image->bytes) return OUT_OF_MEMORY;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? status() : INVALID_VALUE;
}
int cuModuleGetFunction(Function **function, void *module, const char *name) {
  const auto symbol = [&](const char *kind) { return dlsym(module, (name + std::string(kind)).c_str()); };
  return *function = new Function{(void (*)(void **))symbol("_entry"), *(size_t *)symbol("_arguments")}, 0;
}
int cuFuncSetAttribute(Function *function, int, int bytes) {
  const int ours = gpus()[current];
  const int kib = ours == 75 ? 64 : ours == 80 || ours == 87 ? 163 : ours == 90 || ours == 100 ? 227 : 99;
  return bytes > kib << 10 ? INVALID_VALUE : (function->shared_bytes = bytes, 0);
}
int cuLaunchKernelEx(const Launch *given, const Function *function, uint64_t **arguments) {
  const Index threads = given->threads;
  if (threads.x * threads.y * threads.z > 1024 || given->shared_bytes > function->shared_bytes) return INVALID_VALUE;
  std::vector<uint64_t> values;
  for (size_t i = 0; i < function->arguments; i++) values.push_back(*arguments[i]);
  return submit(given->stream, [=, shape = *given]() mutable {
    std::vector<void *> places;
    for (uint64_t &value : values) places.push_back(&value);
    launch(shape.blocks, shape.threads, shape.shared_bytes, function->entry, places.data());
  });
}
int cuLaunchKernel(const Function *function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k,
                   unsigned shared_bytes, Stream *stream, uint64_t **arguments) {
  const Launch given = {{x, y, z}, {i, j, k}, shared_bytes, stream};
  return cuLaunchKernelEx(&given, function, arguments);
}
}

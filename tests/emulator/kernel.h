// What nvcc would give a kernel. The types are those of CUDA's own headers.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <math_constants.h>
#include <string.h>
#include <vector_functions.h>

#include <utility>

#include "emulator.h"

#define __launch_bounds__(...)
#define __syncthreads emulated_barrier
#define threadIdx emulated_thread
#define blockIdx emulated_block
#define blockDim emulated_threads
#define gridDim emulated_blocks
#define UNWATCHED __attribute__((no_sanitize("thread", "alignment"))) inline

template <class To, class From> UNWATCHED To same_bits(From from) {
  To to = {};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __int_as_float same_bits<float, int>
#define __longlong_as_double same_bits<double, long long>

template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
// No two threads run at once.
template <class T> UNWATCHED void atomicAdd(T *at, T value) { *at = unsigned(*at) + value; }
template <class T> UNWATCHED void atomicMin(T *at, T value) { *at = min(*at, value); }
template <class T> UNWATCHED void atomicMax(T *at, T value) { *at = max(*at, value); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// The fast intrinsics, which a GPU makes of a base-2 power, a base-2 logarithm with a small absolute
// error, and a sine of the angle in turns. The C library has declared their names for itself.
inline float fast_log2f(float x) { return rint(log2((double)x) * 0x1p22) * 0x1p-22; }
inline float fast_logf(float x) { return fast_log2f(x) * (float)M_LN2; }
inline float fast_log10f(float x) { return fast_log2f(x) * (float)(M_LN2 / M_LN10); }
inline float fast_expf(float x) { return exp2f(x * (float)M_LOG2E); }
inline float fast_exp10f(float x) { return exp2f(x * (float)(M_LN10 / M_LN2)); }
inline float fast_powf(float x, float y) { return exp2f(y * fast_log2f(x)); }
inline float fast_sinf(float x) { return sin(x * (float)(M_1_PI / 2) * (2 * M_PI)); }
inline float fast_cosf(float x) { return cos(x * (float)(M_1_PI / 2) * (2 * M_PI)); }
inline float fast_tanf(float x) { return fast_sinf(x) * (1 / fast_cosf(x)); }
inline float __fdividef(float x, float y) { return x * (1 / y); }

inline size_t __cvta_generic_to_shared(const void *at) { return (const char *)at - emulated_shared(0, 0); }

template <class T> UNWATCHED T from_lane(T value, unsigned lane, bool whole_warp) {
  return *(const T *)(emulated_exchange(&value, sizeof value, whole_warp) + lane * emulator::SLOT);
}
inline unsigned __activemask() { return 1; }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return from_lane(value, emulated_lane() ^ lanes, !~mask);
}
UNWATCHED int __any_sync(unsigned mask, int test) {
  const char *all = emulated_exchange(&test, sizeof test, !~mask);
  for (int lane = 0; lane < emulator::WARP; lane++) test |= *(const int *)(all + lane * emulator::SLOT);
  return test != 0;
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int step, int width) {
  return from_lane(value, emulated_lane() + (emulated_lane() % width + step < width) * step, !~mask);
}
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width) {
  return from_lane(value, emulated_lane() / width * width + lane % width, !~mask);
}

template <class T> UNWATCHED Operand in_(T value) { return {same_bits<uint64_t>(value), nullptr}; }
template <class T> UNWATCHED Operand out_(T &value) { return {same_bits<uint64_t>(value), &value}; }
#include "instructions.h"
#define DECLARED(name) extern "C" void ptx_##name(const Operand *);
INSTRUCTIONS(DECLARED)
#define PTX(name, ...) { const Operand operands[] = {{}, __VA_ARGS__}; ptx_##name(operands + 1); }

template <class... T, size_t... N> void call(void (*kernel)(T...), void **given, std::index_sequence<N...>) {
  kernel(*(T *)given[N]...);
}
template <class... T> constexpr size_t count(void (*)(T...)) { return sizeof...(T); }
#define ENTRY(name)                                         \
  extern "C" const size_t name##_arguments = count(name); \
  extern "C" void name##_entry(void **given) { call(name, given, std::make_index_sequence<count(name)>()); }

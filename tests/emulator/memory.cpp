// Global and shared memory. The compiler reports each access of a kernel here.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "emulator.h"

namespace emulator {
namespace {
constexpr size_t GLOBAL = size_t(1) << 34, GAP = 1 << 16, SHARED = 1 << 19, STATIC = SHARED / 2;
constexpr int NOBODY = -1, SEVERAL = -2;

char *reserved(size_t bytes) {
  return (char *)mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
// No address is used twice, and a gap follows each buffer.
char *const global = reserved(GLOBAL), *const allocated = reserved(GLOBAL);
size_t used = GAP;
std::map<void *, size_t> sizes;

// Since the last barrier, which ended the phase before.
struct Byte { unsigned phase; short writer, reader; bool exists; };
char *const shared = reserved(3 * SHARED) + SHARED;
Byte history[SHARED];
unsigned phase = 1;
size_t dynamic_bytes, static_end = STATIC;
std::map<int, size_t> arrays;

void open(size_t first, size_t bytes) {
  memset(shared + first, 0xff, bytes);  // NaN, in any format.
  std::fill_n(history + first, bytes, Byte{0, NOBODY, NOBODY, true});
}

void access_shared(ptrdiff_t at, bool write) {
  if (size_t(at) >= SHARED || !history[at].exists) fail("an access outside of shared memory");
  Byte &byte = history[at];
  if (byte.phase != phase) byte = {phase, NOBODY, NOBODY, true};
  short &ours = write ? byte.writer : byte.reader, other = write ? byte.reader : byte.writer;
  if (other != NOBODY && other != running) fail("a race in shared memory: a barrier is missing");
  ours = ours == NOBODY || ours == running ? running : SEVERAL;
}
}  // namespace

void *allocate(size_t bytes) {
  if (bytes + 2 * GAP > GLOBAL - used) return nullptr;
  char *data = global + used;
  memset(data, 0xff, bytes), memset(allocated + used, 1, bytes);
  used += (bytes / GAP + 2) * GAP;
  return sizes[data] = bytes, data;
}

void release(void *data) {
  for (char *base : {global, allocated}) madvise(base + ((char *)data - global), sizes[data], MADV_DONTNEED);
  sizes.erase(data);
}

void start_block(size_t bytes) {
  std::fill_n(history, dynamic_bytes, Byte{});
  std::fill(history + STATIC, history + static_end, Byte{});
  arrays.clear(), static_end = STATIC;
  open(0, dynamic_bytes = bytes);
}

void pass_barrier() { phase++; }
char *shared_at(uint64_t address) { return shared + int32_t(address); }

void access(const void *data, size_t bytes, bool write) {
  const ptrdiff_t in_global = (const char *)data - global, in_shared = (const char *)data - shared;
  if (size_t(in_global) < GLOBAL) {
    if (memchr(allocated + in_global, 0, bytes))
      fail(write ? "a write past the edge of a buffer" : "a read past the edge of a buffer");
  } else if (size_t(in_shared + SHARED) < 3 * SHARED) {
    for (size_t i = 0; i < bytes; i++) access_shared(in_shared + i, write);
  }
}
}  // namespace emulator

using namespace emulator;

extern "C" {
char *emulated_shared(int name, size_t bytes) {
  if (!bytes) return shared;
  if (arrays.emplace(name, static_end).second) open(static_end, bytes), static_end += (bytes / 256 + 2) * 256;
  return shared + arrays[name];
}

#define WATCH(n)                                         \
  void __tsan_read##n(void *at) { access(at, n, false); } \
  void __tsan_write##n(void *at) { access(at, n, true); }
WATCH(1) WATCH(2) WATCH(4) WATCH(8) WATCH(16)
void __tsan_read_range(void *at, size_t bytes) { access(at, bytes, false); }
void __tsan_write_range(void *at, size_t bytes) { access(at, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned address"); }
}

// What the emulator's parts, and a kernel, share.
#pragma once
#include <cstddef>
#include <cstdint>

struct Index { unsigned x, y, z; };
struct Operand { uint64_t bits; void *place; };  // Of an instruction. Only an output has a place.

extern "C" {
extern Index emulated_thread, emulated_block, emulated_threads, emulated_blocks;
char *emulated_shared(int name, size_t bytes);  // With no size, what the launch has asked for.
void emulated_barrier();
// Each lane of a warp gives up to 32 bytes, and gets them all, 32 bytes apart.
const char *emulated_exchange(const void *given, size_t bytes, bool whole_warp);
unsigned emulated_lane();
}

namespace emulator {
constexpr int WARP = 32, SLOT = 32;
extern const char *fault;  // As on a GPU, it fails every later call.
extern int running;        // The thread of its block, or -1 outside of a kernel.
void fail(const char *cause);
void launch(Index blocks, Index threads, size_t shared_bytes, void (*kernel)(void **), void **arguments);
void *allocate(size_t bytes);
void release(void *data);
void start_block(size_t shared_bytes);
void pass_barrier();
void access(const void *data, size_t bytes, bool write);
char *shared_at(uint64_t address);
void forget_copies();
}  // namespace emulator

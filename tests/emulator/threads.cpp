// A launch. Blocks run one after another, and a block's threads take turns on stacks of their own.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

Index emulated_thread, emulated_block, emulated_threads, emulated_blocks;

namespace emulator {
const char *fault;
int running = -1;

namespace {
constexpr size_t STACK = 1 << 17;
enum State { READY, AT_SOME_LANES, AT_WARP, AT_BARRIER, DONE };
struct Thread { jmp_buf place; State state; bool made; } threads[1024];
struct Warp { char slots[2][WARP * SLOT]; unsigned exchanges; } warps[1024 / WARP];
jmp_buf scheduler;
void (*kernel)(void **), **arguments;

// `swapcontext` would make a system call each time.
void pause(State state) {
  threads[running].state = state;
  if (!_setjmp(threads[running].place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) forget_copies(), kernel(arguments), pause(DONE);
}

Index place_in(size_t number, Index grid) {
  return {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
}

void resume(int number) {
  static char *stacks[1024];
  running = number, emulated_thread = place_in(number, emulated_threads);
  if (_setjmp(scheduler)) return;
  if (threads[number].made) _longjmp(threads[number].place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number] = stacks[number] ?: (char *)malloc(STACK), 0, STACK};
  makecontext(&context, serve, 0);
  threads[number].made = true;
  setcontext(&context);
}

// Until each of its lanes has ended, or waits for the block.
void run_warp(int first, int end) {
  for (int waiting = 1; waiting && !fault; warps[first / WARP].exchanges++) {
    for (int i = first; i < end && !fault; i++)
      if (threads[i].state == READY) resume(i);
    const auto count = [&](State s) { return std::count_if(threads + first, threads + end, [s](auto &t) { return t.state == s; }); };
    waiting = count(AT_SOME_LANES) + count(AT_WARP);
    if (!fault && count(AT_WARP) % WARP) fault = "only some lanes reach an instruction of a whole warp";
    for (int i = first; i < end; i++)
      if (threads[i].state < AT_BARRIER) threads[i].state = READY;
  }
}
}  // namespace

void fail(const char *cause) {
  fault = cause;
  pause(DONE);
}

void launch(Index blocks, Index shape, size_t shared_bytes, void (*entry)(void **), void **given) {
  const int count = shape.x * shape.y * shape.z;
  emulated_blocks = blocks, emulated_threads = shape, kernel = entry, arguments = given;
  for (size_t block = 0; block < size_t(blocks.x) * blocks.y * blocks.z && !fault; block++) {
    emulated_block = place_in(block, blocks);
    start_block(shared_bytes);
    for (int i = 0; i < count; i++) threads[i].state = READY;
    for (bool waiting = true; waiting && !fault; pass_barrier()) {
      for (int first = 0; first < count; first += WARP) run_warp(first, std::min(first + WARP, count));
      waiting = false;
      for (int i = 0; i < count; i++)
        if (threads[i].state == AT_BARRIER) threads[i].state = READY, waiting = true;
    }
  }
  running = -1;
}
}  // namespace emulator

using namespace emulator;

unsigned emulated_lane() { return running % WARP; }
void emulated_barrier() { pause(AT_BARRIER); }

// Two sets of slots take turns, as the first lane goes on to its next exchange before the last reads.
const char *emulated_exchange(const void *given, size_t bytes, bool whole_warp) {
  Warp &warp = warps[running / WARP];
  char *slots = warp.slots[warp.exchanges % 2];
  memcpy(slots + emulated_lane() * SLOT, given, bytes);
  pause(whole_warp ? AT_WARP : AT_SOME_LANES);
  return slots;
}

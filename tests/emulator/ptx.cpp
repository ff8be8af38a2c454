// Instructions, as NVIDIA's "Parallel Thread Execution ISA" describes them.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {
struct Copy { char *to; size_t bytes; char data[16]; };
struct Copies { std::vector<Copy> open; std::deque<std::vector<Copy>> groups; };
Copies copies[1024];

template <class T> T read(const void *at) { T value; return memcpy(&value, at, sizeof value), value; }
void give(const Operand &operand, uint32_t bits) { memcpy(operand.place, &bits, sizeof bits); }

// Its target is spoilt at once, and only right after the wait: a GPU may write at any time between.
void start_copy(const Operand *o) {
  Copy copy = {shared_at(o[0].bits), o[2].bits, {}};
  const size_t given = o[3].bits;
  if (o[0].bits % copy.bytes || (given && o[1].bits % copy.bytes)) fail("a misaligned address");
  if (given) access((const void *)o[1].bits, given, false), memcpy(copy.data, (const void *)o[1].bits, given);
  access(copy.to, copy.bytes, true);
  memset(copy.to, 0xff, copy.bytes);
  copies[running].open.push_back(copy);
}

// Lanes 8m to 8m + 7 name the rows of matrix m. A lane gets a pair of each, four lanes to a row.
void load_matrices(const Operand *o, bool transposed) {
  const char *rows = emulated_exchange(&o[4].bits, 8, true);
  const unsigned lane = emulated_lane();
  if (o[4].bits % 16) fail("a misaligned address");
  static const bool counts_banks = getenv("EMULATED_BANKS");  // A GPU would only be slower.
  for (unsigned other = lane / 8 * 8; counts_banks && other < lane; other++)
    if ((read<uint64_t>(rows + other * SLOT) - o[4].bits) % 128 == 0) fail("two rows in the same banks");
  for (int matrix = 0; matrix < 4; matrix++) {
    uint32_t pair = 0;
    for (unsigned i = 0; i < 2; i++) {
      const unsigned a = lane / 4, b = lane % 4 * 2 + i, row = transposed ? b : a, column = transposed ? a : b;
      const char *at = shared_at(read<uint64_t>(rows + (8 * matrix + row) * SLOT) + 2 * column);
      access(at, 2, false);
      pair |= uint32_t(read<uint16_t>(at)) << 16 * i;
    }
    give(o[matrix], pair);
  }
}

float from_bits(uint32_t bits) { return read<float>(&bits); }
float f16(uint32_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? from_bits((exponent + 112) << 23 | fraction << 13)
                                    : fraction * 0x1p-24f;
  return bits & 0x8000 ? -size : size;
}
float bf16(uint32_t bits) { return from_bits(bits << 16); }
float tf32(uint32_t bits) { return from_bits(bits & ~0x1fffu); }

// D = A B + C, of 16 rows and 8 columns. A register holds `packed` steps of the sum, and four lanes
// hold one row of A, or one column of B. A's odd registers are its rows 8 to 15.
void multiply(const Operand *o, int depth, int packed, float (*number)(uint32_t)) {
  const int b_count = depth / packed / 4, a_count = 2 * b_count;
  uint32_t own[6];
  for (int i = 0; i < a_count + b_count; i++) own[i] = o[4 + i].bits;
  const char *all = emulated_exchange(own, sizeof own, true);
  const auto element = [&](int lane, int reg, int k) {
    return number(read<uint32_t>(all + lane * SLOT + 4 * reg) >> 16 * (k % packed));
  };
  for (int i = 0, lane = emulated_lane(); i < 4; i++) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    float sum = from_bits(o[4 + a_count + b_count + i].bits);
    for (int k = 0; k < depth; k++) {
      const int holder = k / packed % 4, half = k / packed / 4;
      sum += element(row % 8 * 4 + holder, 2 * half + row / 8, k) * element(column * 4 + holder, a_count + half, k);
    }
    give(o[i], read<uint32_t>(&sum));
  }
}

template <class A, class B> uint32_t dot(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
  return sum;
}

// The same of bytes, four to a register, for 8 rows and a depth of 16, or 16 rows and a depth of 32.
template <class A, class B> void multiply_bytes(const Operand *o, int rows) {
  const int b_count = rows / 8, a_count = b_count * b_count, sums = 2 * b_count;
  uint32_t own[6];
  for (int i = 0; i < a_count + b_count; i++) own[i] = o[sums + i].bits;
  const char *all = emulated_exchange(own, sizeof own, true);
  const auto word = [&](int lane, int reg) { return read<uint32_t>(all + lane * SLOT + 4 * reg); };
  for (int i = 0, lane = emulated_lane(); i < sums; i++) {
    uint32_t sum = o[sums + a_count + b_count + i].bits;
    for (int k = 0, column = lane % 4 * 2 + i % 2; k < 4 * b_count; k++)
      sum = dot<A, B>(word(lane / 4 * 4 + k % 4, k / 4 * 2 + i / 2), word(column * 4 + k % 4, a_count + k / 4), sum);
    give(o[i], sum);
  }
}
}  // namespace

void emulator::forget_copies() { copies[running] = {}; }

#define INSTRUCTION(name) extern "C" void ptx_##name(const Operand *o)
INSTRUCTION(cp_async_ca_shared_global) { start_copy(o); }
INSTRUCTION(cp_async_cg_shared_global) { start_copy(o); }
INSTRUCTION(cp_async_commit_group) {
  copies[running].groups.emplace_back().swap(copies[running].open);
}
INSTRUCTION(cp_async_wait_group) {
  for (auto &groups = copies[running].groups; groups.size() > o[0].bits; groups.pop_front())
    for (const Copy &copy : groups.front()) access(copy.to, copy.bytes, true), memcpy(copy.to, copy.data, copy.bytes);
}
INSTRUCTION(cvt_rna_tf32_f32) {
  give(o[0], std::isfinite(from_bits(o[1].bits)) ? (o[1].bits + 0x1000) & ~0x1fffu : o[1].bits);
}
INSTRUCTION(dp4a_s32_s32) { give(o[0], dot<int8_t, int8_t>(o[1].bits, o[2].bits, o[3].bits)); }
INSTRUCTION(dp4a_u32_s32) { give(o[0], dot<uint8_t, int8_t>(o[1].bits, o[2].bits, o[3].bits)); }
#define OF_BYTES(kinds, A, B)                                                                      \
  INSTRUCTION(mma_sync_aligned_m8n8k16_row_col_s32_##kinds##_s32) { multiply_bytes<A, B>(o, 8); } \
  INSTRUCTION(mma_sync_aligned_m16n8k32_row_col_s32_##kinds##_s32) { multiply_bytes<A, B>(o, 16); }
OF_BYTES(s8_s8, int8_t, int8_t) OF_BYTES(u8_s8, uint8_t, int8_t) OF_BYTES(s8_u8, int8_t, uint8_t)
INSTRUCTION(ldmatrix_sync_aligned_m8n8_x4_shared_b16) { load_matrices(o, false); }
INSTRUCTION(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16) { load_matrices(o, true); }
INSTRUCTION(mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32) { multiply(o, 8, 2, f16); }
INSTRUCTION(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32) { multiply(o, 16, 2, f16); }
INSTRUCTION(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32) { multiply(o, 16, 2, bf16); }
INSTRUCTION(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32) { multiply(o, 8, 1, tf32); }

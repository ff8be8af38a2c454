/* AMX for one thread of a CPU that lacks it, after Intel's manual. A handler of SIGILL decodes each
   instruction, and ends the process on what would fault. With REFUSE_AMX set, so does Linux. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(test) ((test) || (fputs("AMX: not " #test, stderr), _Exit(9), 0))

static struct { uint8_t palette, start, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } config;
static union { int8_t i8[16][64]; uint16_t bf16[16][32]; int32_t i32[16][16]; float f32[16][16]; } tiles[8];
static int is_allowed, products;

long permission(long, long, long) __asm__("syscall");
long permission(long number, long request, long feature) {
  REQUIRE(number == 158 && request == 0x1023 && feature == 18);
  return (is_allowed = !getenv("REFUSE_AMX")) - 1;
}

static float widened(uint16_t half) {
  union { uint32_t bits; float value; } x = {half & 0x7F80 ? (uint32_t)half << 16 : 0};
  return x.value;
}

static void multiply(int opcode, int prefix, int c, int a, int b) {
  REQUIRE(c != a && c != b && a != b && config.rows[c] && config.rows[c] == config.rows[a]);
  REQUIRE(config.bytes[a] == 4 * config.rows[b] && config.bytes[c] == config.bytes[b]);
  for (int m = 0; m < config.rows[c]; m++)
    for (int n = 0; n < config.bytes[c] / 4; n++)
      for (int k = 0; k < config.rows[b]; k++)
        for (int part = 0; part < (opcode == 0x5C ? 2 : 4); part++) {
          int8_t x = tiles[a].i8[m][4 * k + part], y = tiles[b].i8[k][4 * n + part];
          if (opcode == 0x5C)
            tiles[c].f32[m][n] +=
                widened(tiles[a].bf16[m][2 * k + part]) * widened(tiles[b].bf16[k][2 * n + part]);
          else
            tiles[c].i32[m][n] += (prefix & 2 ? x : (uint8_t)x) * (prefix & 1 ? y : (uint8_t)y);
        }
  products++;
}

static void emulate(int signal, siginfo_t *info, void *context) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs, base = 0, stride = 0;
  uint8_t *code = (uint8_t *)registers[REG_RIP], *next = code + 5;
  REQUIRE(code[0] == 0xC4 && (code[1] & 31) == 2 && is_allowed);
  int prefix = code[2] & 3, opcode = code[3], mod = code[4] >> 6, tile = code[4] >> 3 & 7, rm = code[4] & 7;
  if (mod != 3) {
    int sib = rm == 4 ? *next++ : 0, index = (sib >> 3 & 7) | (~code[1] >> 3 & 8), low = rm == 4 ? sib & 7 : rm;
    REQUIRE(mod || low != 5);
    if (rm == 4 && index != 4) stride = registers[names[index]] << (sib >> 6);
    base = registers[names[low | (~code[1] >> 2 & 8)]];
    base += mod == 1 ? *(int8_t *)next : mod == 2 ? *(int32_t *)next : 0;
    next += mod == 2 ? 4 : mod;
  }
  if (opcode == 0x49 && !prefix) {
    memset(&config, 0, 64), memset(tiles, 0, sizeof tiles);
    if (mod != 3) memcpy(&config, (void *)(base + stride), 64);
    for (int n = 0; n < 16; n++) REQUIRE(config.bytes[n] <= 64 * (n < 8) && config.rows[n] <= 16 * (n < 8));
  } else if (REQUIRE(config.palette == 1 && config.rows[tile]), opcode == 0x49) {
    memset(&tiles[tile], 0, sizeof *tiles);
  } else if (opcode == 0x4B) {
    for (int row = 0; row < config.rows[tile]; row++) {
      void *own = tiles[tile].i8[row], *memory = (void *)(base + row * stride);
      prefix == 2 ? memcpy(memory, own, config.bytes[tile]) : memcpy(own, memory, config.bytes[tile]);
    }
  } else {
    REQUIRE(opcode == 0x5E || (opcode == 0x5C && prefix == 2));
    multiply(opcode, prefix, tile, rm, ~code[2] >> 3 & 7);
  }
  registers[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void begin(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}

__attribute__((destructor)) static void end(void) {
  REQUIRE(!config.palette);
  fprintf(stderr, "%d", products);
}

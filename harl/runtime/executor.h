/* What a generated file tells executor.c of its network, and the calls that it gets in return. */

#include "pool.h"

#ifndef MOST_AXES
#define MOST_AXES 14
#endif

enum { NO_SLOT = -1, DL_CPU = 1 };
enum { WRONG_INPUT = 1, WRONG_CPU, NO_MEMORY };

typedef struct {
    void *data;
    int64_t rank, shape[MOST_AXES];
} user_tensor;

/* TVM's tensor, and an argument in its calling convention. */
typedef struct {
    void *data;
    int32_t device, index, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t offset;
} dl_tensor;

typedef struct {
    int32_t type, padding;
    union {
        void *value;
        int64_t number;
    };
} ffi_any;

typedef int (*kernel_function)(void *handle, const void *arguments, int32_t count, void *result);

/* An input, a weight, or a kernel's result. Those that are never needed together share a slot. */
typedef struct {
    int32_t slot, bytes;
    const void *weight;
} storage;

/* `bytes` above, and the axes that start at `first_axis`, are places in the list of sizes. */
typedef struct {
    int32_t storage, first_axis;
    uint8_t rank, code, bits;
} view;

/* With no kernel, it copies its first argument to its second. */
typedef struct {
    kernel_function kernel;
    int32_t count;
} step;

/* A size that varies: its axis has `factor * symbol + offset` elements. */
typedef struct {
    const char *name;
    int32_t input, axis;
    int64_t factor, offset, low, high;
} symbol;

/* On x86, a bit of CPUID, and the registers that the system must save. On Arm, one of HWCAP. */
typedef struct {
    const char *name;
    uint32_t leaf, subleaf, word, bit, state;
} feature;

/* The views are the inputs, the outputs, then each step's arguments. */
typedef struct {
    int32_t threads, inputs, outputs, views, steps, storages, slots, sizes, axes, symbols, features;
    int32_t input_alignment; /* That its kernels need. */
    const char *const *input_names;
    const view *view;
    const step *step;
    const storage *storage;
    const int32_t *axis;
    const symbol *symbol;
    const feature *feature;
    void (*compute_sizes)(const int64_t *symbols, int64_t *sizes);
} plan;

/* One for each kind of CPU, with the most demanding first, and then NULL. */
extern const plan *const network_plans[];

static inline int64_t size_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t size_div(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }

/* With no pool, the kernels use the one that their loader has given them. */
int network_create(void **network, int threads, const plan *const *plans, const thread_pool *pool);
int network_shapes(const plan *any, const user_tensor *inputs, user_tensor *outputs);
/* Unless `seconds` is NULL, it gets the time of each step. */
int network_run(void *network, const user_tensor *inputs, const user_tensor *outputs, double *seconds);
void network_free(void *network);
const char *network_last_error(void);
/* The name of Python's exception for the status of this thread's last call. */
const char *network_error_kind(int status);

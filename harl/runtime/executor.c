/* Runs a plan's kernels with no TVM. It is compiled into each standalone library. */

#define _GNU_SOURCE
#include "executor.h"
#include "pool.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

enum { ALIGNMENT = 64, KEPT_FRAMES = 64, DL_CPU = 1, FFI_TENSOR_POINTER = 7 };
#define PLAN network_plan
#define FAIL(code, ...) (snprintf(message, sizeof message, __VA_ARGS__), code)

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
    void *value;
} ffi_any;

/* All that one call changes. Calls at the same time have a frame each. */
typedef struct {
    char *arena, **data;
    size_t arena_bytes;
    int64_t *sizes, *laid_out_for, *axes, *offsets;
    dl_tensor *tensors;
    ffi_any *arguments;
} frame;

typedef struct {
    const thread_pool *pool;
    int threads;
    frame *_Atomic idle[KEPT_FRAMES];
} network;

static __thread char message[512];
void *__TVMBackendParallelLaunch, *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace;

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    (void)kind;
    message[0] = 0;
    for (int n = 0; n < count; n++)
        if (parts[n]) strncat(message, parts[n], sizeof message - 1 - strlen(message));
}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *text) {
    TVMFFIErrorSetRaisedFromCStrParts(kind, &text, 1);
}

static int has(const feature *wanted) {
#ifdef __x86_64__
    unsigned words[4], state = 0, high;
    __cpuid(1, words[0], words[1], words[2], words[3]);
    if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
    return __get_cpuid_count(wanted->leaf, wanted->subleaf, words, words + 1, words + 2, words + 3) &&
           words[wanted->word] >> wanted->bit & 1 && (state & wanted->state) == wanted->state;
#else
    return getauxval(wanted->word ? AT_HWCAP2 : AT_HWCAP) >> wanted->bit & 1;
#endif
}

int network_create(void **result, int threads) {
    *result = NULL;
    if (threads < 0) return FAIL(WRONG_INPUT, "The count of threads is %d. Give 0 or more.", threads);
    for (int n = 0; n < PLAN.features; n++)
        if (!has(&PLAN.feature[n]))
            return FAIL(WRONG_CPU, "This machine can't run the network: its CPU lacks %s. Tune it "
                        "for this CPU.", PLAN.feature[n].name);
    network *made = calloc(1, sizeof *made);
    if (!made) return FAIL(NO_MEMORY, "There is no memory for the network.");
    made->pool = &harl_pool_1; /* The loader takes the process's first. */
    made->threads = threads ? threads : -PLAN.threads;
    __TVMBackendParallelLaunch = made->pool->launch;
    __TVMBackendAllocWorkspace = made->pool->allocate;
    __TVMBackendFreeWorkspace = made->pool->release;
    *result = made;
    return 0;
}

static int64_t extent(const view *of, int axis, const int64_t *sizes) {
    return sizes[PLAN.axis[of->first_axis + axis]];
}

static int sizes_from(const user_tensor *inputs, int64_t *sizes) {
    int64_t values[PLAN.symbols + 1];
    if (!inputs && PLAN.inputs) return FAIL(WRONG_INPUT, "The inputs are NULL.");
    for (int n = 0; n < PLAN.inputs; n++)
        if (inputs[n].rank != PLAN.view[n].rank)
            return FAIL(WRONG_INPUT, "The input for %s has %" PRId64 " axes. Give %d.",
                        PLAN.input_names[n], inputs[n].rank, PLAN.view[n].rank);
    for (int n = 0; n < PLAN.symbols; n++) {
        const symbol *each = &PLAN.symbol[n];
        values[n] = (inputs[each->input].shape[each->axis] - each->offset) / each->factor;
        if (values[n] < each->low || values[n] > each->high)
            return FAIL(WRONG_INPUT, "The input for %s has %s=%" PRId64 ", outside of the "
                        "network's range, %" PRId64 "..%" PRId64 ".", PLAN.input_names[each->input],
                        each->name, values[n], each->low, each->high);
    }
    PLAN.compute_sizes(values, sizes);
    for (int n = 0; n < PLAN.inputs; n++)
        for (int axis = 0; axis < inputs[n].rank; axis++)
            if (inputs[n].shape[axis] != extent(&PLAN.view[n], axis, sizes))
                return FAIL(WRONG_INPUT, "The input for %s has %" PRId64 " elements on axis %d. "
                            "Give %" PRId64 ".", PLAN.input_names[n], inputs[n].shape[axis], axis,
                            extent(&PLAN.view[n], axis, sizes));
    return 0;
}

int network_shapes(const user_tensor *inputs, user_tensor *outputs) {
    int64_t sizes[PLAN.sizes];
    int status = outputs ? sizes_from(inputs, sizes) : FAIL(WRONG_INPUT, "The outputs are NULL.");
    for (int n = 0; !status && n < PLAN.outputs; n++) {
        const view *each = &PLAN.view[PLAN.inputs + n];
        outputs[n].rank = each->rank;
        for (int axis = 0; axis < each->rank; axis++) outputs[n].shape[axis] = extent(each, axis, sizes);
    }
    return status;
}

static void free_frame(frame *old) {
    if (old && old->arena) munmap(old->arena, old->arena_bytes);
    free(old);
}

static frame *new_frame(void) {
    size_t numbers = 2 * PLAN.sizes + PLAN.axes + PLAN.slots + 1;
    frame *made = calloc(1, sizeof *made + 8 * (numbers + PLAN.storages) +
                                PLAN.views * (sizeof(dl_tensor) + sizeof(ffi_any)));
    if (!made) return NULL;
    made->sizes = (int64_t *)(made + 1);
    made->laid_out_for = made->sizes + PLAN.sizes;
    made->axes = made->laid_out_for + PLAN.sizes;
    made->offsets = made->axes + PLAN.axes;
    made->tensors = (dl_tensor *)(made->sizes + numbers);
    made->arguments = (ffi_any *)(made->tensors + PLAN.views);
    made->data = (char **)(made->arguments + PLAN.views);
    for (int n = 0; n < PLAN.views; n++) {
        const view *each = &PLAN.view[n];
        made->tensors[n] = (dl_tensor){NULL, DL_CPU, 0, each->rank, each->code, each->bits, 1,
                                       made->axes + each->first_axis, NULL, 0};
        made->arguments[n] = (ffi_any){FFI_TENSOR_POINTER, 0, &made->tensors[n]};
    }
    return made;
}

static int64_t bytes_of(int number, const frame *now) {
    return now->sizes[PLAN.storage[number].bytes];
}

/* The arena is mapped, so that the slots of inputs and outputs cost nothing unless they are used. */
static int lay_out(frame *now) {
    if (now->arena && !memcmp(now->sizes, now->laid_out_for, 8 * PLAN.sizes)) return 0;
    for (int n = 0; n < PLAN.axes; n++) now->axes[n] = now->sizes[PLAN.axis[n]];
    memset(now->offsets, 0, 8 * (PLAN.slots + 1));
    for (int n = 0; n < PLAN.storages; n++) {
        int after = PLAN.storage[n].slot + 1;
        if (after && now->offsets[after] < bytes_of(n, now)) now->offsets[after] = bytes_of(n, now);
    }
    for (int n = 1; n <= PLAN.slots; n++)
        now->offsets[n] = now->offsets[n - 1] + (now->offsets[n] / ALIGNMENT + 1) * ALIGNMENT;
    size_t bytes = now->offsets[PLAN.slots];
    if (!now->arena || bytes > now->arena_bytes) {
        if (now->arena) munmap(now->arena, now->arena_bytes);
        now->arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        now->arena_bytes = bytes;
        if (now->arena == MAP_FAILED) {
            now->arena = NULL;
            return FAIL(NO_MEMORY, "There is no memory for the network's %zu bytes of buffers.", bytes);
        }
    }
    memcpy(now->laid_out_for, now->sizes, 8 * PLAN.sizes);
    return 0;
}

static int check_buffers(const user_tensor *inputs, const user_tensor *outputs, const frame *now) {
    if (!outputs) return FAIL(WRONG_INPUT, "The outputs are NULL.");
    for (int n = 0; n < PLAN.inputs; n++)
        if (!inputs[n].data && bytes_of(n, now))
            return FAIL(WRONG_INPUT, "The input for %s has no data.", PLAN.input_names[n]);
    for (int n = 0; n < PLAN.outputs; n++) {
        const view *each = &PLAN.view[PLAN.inputs + n];
        int fits = outputs[n].rank == each->rank && (outputs[n].data || !bytes_of(each->storage, now));
        for (int axis = 0; fits && axis < each->rank; axis++)
            fits = outputs[n].shape[axis] == extent(each, axis, now->sizes);
        if (!fits)
            return FAIL(WRONG_INPUT, "Output %d has no data, or not the shape that these inputs "
                        "give it. Ask the function `shapes` for that.", n);
    }
    return 0;
}

static int is_aligned(const void *data) { return data && (uintptr_t)data % ALIGNMENT == 0; }

/* Kernels work in the caller's own buffers, where those are aligned. */
static void place(const user_tensor *inputs, const user_tensor *outputs, frame *now) {
    for (int n = 0; n < PLAN.storages; n++) {
        const storage *each = &PLAN.storage[n];
        now->data[n] = each->weight ? (char *)each->weight : now->arena + now->offsets[each->slot];
    }
    for (int n = 0; n < PLAN.inputs; n++) {
        if (is_aligned(inputs[n].data)) now->data[n] = inputs[n].data;
        else if (inputs[n].data) memcpy(now->data[n], inputs[n].data, bytes_of(n, now));
    }
    for (int n = 0; n < PLAN.outputs; n++) {
        int number = PLAN.view[PLAN.inputs + n].storage;
        if (number >= PLAN.inputs && !PLAN.storage[number].weight && is_aligned(outputs[n].data))
            now->data[number] = outputs[n].data;
    }
}

static int run_steps(const user_tensor *outputs, frame *now) {
    int first = PLAN.inputs + PLAN.outputs;
    for (const step *each = PLAN.step; each < PLAN.step + PLAN.steps; first += each++->count) {
        dl_tensor *tensors = now->tensors + first;
        for (int n = 0; n < each->count; n++) tensors[n].data = now->data[PLAN.view[first + n].storage];
        if (!each->kernel)
            memcpy(tensors[1].data, tensors[0].data, bytes_of(PLAN.view[first].storage, now));
        else if (each->kernel(NULL, now->arguments + first, each->count, &(ffi_any){0}))
            return message[0] ? WRONG_INPUT : FAIL(NO_MEMORY, "There is no memory for a kernel's scratch.");
    }
    for (int n = 0; n < PLAN.outputs; n++) {
        int number = PLAN.view[PLAN.inputs + n].storage;
        if (outputs[n].data && outputs[n].data != now->data[number])
            memcpy(outputs[n].data, now->data[number], bytes_of(number, now));
    }
    return 0;
}

int network_run(void *handle, const user_tensor *inputs, const user_tensor *outputs) {
    network *self = handle;
    frame *now = NULL;
    if (!self) return FAIL(WRONG_INPUT, "The network is NULL. Create it first.");
    for (int n = 0; n < KEPT_FRAMES && !now; n++) now = self->idle[n] ? atomic_exchange(&self->idle[n], NULL) : NULL;
    if (!now && !(now = new_frame())) return FAIL(NO_MEMORY, "There is no memory for a call.");
    message[0] = 0;
    int status = sizes_from(inputs, now->sizes);
    if (!status) status = check_buffers(inputs, outputs, now);
    if (!status) status = lay_out(now);
    if (!status) {
        place(inputs, outputs, now);
        self->pool->enter(self->threads);
        status = run_steps(outputs, now);
        self->pool->leave();
    }
    for (int n = 0; n < KEPT_FRAMES && now; n++)
        if (atomic_compare_exchange_strong(&self->idle[n], &(frame *){NULL}, now)) now = NULL;
    free_frame(now);
    return status;
}

void network_free(void *handle) {
    network *self = handle;
    if (!self) return;
    for (int n = 0; n < KEPT_FRAMES; n++) free_frame(self->idle[n]);
    self->pool->trim();
    free(self);
}

const char *network_last_error(void) { return message; }

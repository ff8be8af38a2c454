/* Runs a plan's kernels with no TVM. It is linked into the library of each network for a CPU. */

#define _GNU_SOURCE
#include "executor.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

enum { ALIGNMENT = 64, KEPT_FRAMES = 64, FFI_TENSOR_POINTER = 7 };
#define FAIL(code, ...) (snprintf(message, sizeof message, __VA_ARGS__), code)

/* All that one call changes. Calls at the same time have a frame each. */
typedef struct {
    const plan *plan;
    char *arena, **data;
    size_t arena_bytes;
    int64_t *sizes, *laid_out_for, *axes, *offsets;
    dl_tensor *tensors;
    ffi_any *arguments;
} frame;

typedef struct {
    const plan *plan;
    const thread_pool *pool;
    int threads;
    frame *_Atomic idle[KEPT_FRAMES];
} network;

static __thread char message[512];
static __thread const char *raised_kind;
void *__TVMBackendParallelLaunch, *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace;

/* The loader takes the pool's in its place, if the process has one. */
__attribute__((weak)) void harl_next_loop_1(int count) { (void)count; }

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    raised_kind = kind;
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

static const char *lacking(const plan *of) {
    for (int n = 0; n < of->features; n++)
        if (!has(&of->feature[n])) return of->feature[n].name;
    return NULL;
}

int network_create(void **result, int threads, const plan *const *plans, const thread_pool *pool) {
    *result = NULL, raised_kind = NULL;
    if (threads < 0) return FAIL(WRONG_INPUT, "The count of threads is %d. Give 0 or more.", threads);
    while (plans[1] && lacking(*plans)) plans++;
    if (lacking(*plans))
        return FAIL(WRONG_CPU, "This machine can't run the network: its CPU lacks %s. Tune it for "
                    "this CPU, or export it with a fallback for it.", lacking(*plans));
    network *made = calloc(1, sizeof *made);
    if (!made) return FAIL(NO_MEMORY, "There is no memory for the network.");
    made->plan = *plans, made->pool = pool;
    made->threads = threads ? threads : -made->plan->threads;
    if (pool) {
        __TVMBackendParallelLaunch = pool->launch;
        __TVMBackendAllocWorkspace = pool->allocate;
        __TVMBackendFreeWorkspace = pool->release;
    }
    *result = made;
    return 0;
}

static int64_t extent(const plan *of, const view *tensor, int axis, const int64_t *sizes) {
    return sizes[of->axis[tensor->first_axis + axis]];
}

static int sizes_from(const plan *of, const user_tensor *inputs, int64_t *sizes) {
    int64_t values[of->symbols + 1];
    if (!inputs && of->inputs) return FAIL(WRONG_INPUT, "The inputs are NULL.");
    for (int n = 0; n < of->inputs; n++)
        if (inputs[n].rank != of->view[n].rank)
            return FAIL(WRONG_INPUT, "The input for %s has %" PRId64 " axes. Give %d.",
                        of->input_names[n], inputs[n].rank, of->view[n].rank);
    for (int n = 0; n < of->symbols; n++) {
        const symbol *each = &of->symbol[n];
        values[n] = (inputs[each->input].shape[each->axis] - each->offset) / each->factor;
        if (values[n] < each->low || values[n] > each->high)
            return FAIL(WRONG_INPUT, "The input for %s has %s=%" PRId64 ", outside of the "
                        "network's range, %" PRId64 "..%" PRId64 ".", of->input_names[each->input],
                        each->name, values[n], each->low, each->high);
    }
    of->compute_sizes(values, sizes);
    for (int n = 0; n < of->inputs; n++)
        for (int axis = 0; axis < inputs[n].rank; axis++)
            if (inputs[n].shape[axis] != extent(of, &of->view[n], axis, sizes))
                return FAIL(WRONG_INPUT, "The input for %s has %" PRId64 " elements on axis %d. "
                            "Give %" PRId64 ".", of->input_names[n], inputs[n].shape[axis], axis,
                            extent(of, &of->view[n], axis, sizes));
    return 0;
}

int network_shapes(const plan *of, const user_tensor *inputs, user_tensor *outputs) {
    int64_t sizes[of->sizes];
    int status = outputs ? sizes_from(of, inputs, sizes) : FAIL(WRONG_INPUT, "The outputs are NULL.");
    for (int n = 0; !status && n < of->outputs; n++) {
        const view *each = &of->view[of->inputs + n];
        outputs[n].rank = each->rank;
        for (int axis = 0; axis < each->rank; axis++) outputs[n].shape[axis] = extent(of, each, axis, sizes);
    }
    return status;
}

static void free_frame(frame *old) {
    if (old && old->arena) munmap(old->arena, old->arena_bytes);
    free(old);
}

static frame *new_frame(const plan *of) {
    size_t numbers = 2 * of->sizes + of->axes + of->slots + 1;
    frame *made = calloc(1, sizeof *made + 8 * (numbers + of->storages) +
                                of->views * (sizeof(dl_tensor) + sizeof(ffi_any)));
    if (!made) return NULL;
    made->plan = of;
    made->sizes = (int64_t *)(made + 1);
    made->laid_out_for = made->sizes + of->sizes;
    made->axes = made->laid_out_for + of->sizes;
    made->offsets = made->axes + of->axes;
    made->tensors = (dl_tensor *)(made->sizes + numbers);
    made->arguments = (ffi_any *)(made->tensors + of->views);
    made->data = (char **)(made->arguments + of->views);
    for (int n = 0; n < of->views; n++) {
        const view *each = &of->view[n];
        made->tensors[n] = (dl_tensor){NULL, DL_CPU, 0, each->rank, each->code, each->bits, 1,
                                       made->axes + each->first_axis, NULL, 0};
        made->arguments[n] = (ffi_any){.type = FFI_TENSOR_POINTER, .number = (uintptr_t)&made->tensors[n]};
    }
    return made;
}

static int64_t bytes_of(int number, const frame *now) {
    return now->sizes[now->plan->storage[number].bytes];
}

/* The arena is mapped, so that the slots of inputs and outputs cost nothing unless they are used. */
static int lay_out(frame *now) {
    const plan *of = now->plan;
    if (now->arena && !memcmp(now->sizes, now->laid_out_for, 8 * of->sizes)) return 0;
    for (int n = 0; n < of->axes; n++) now->axes[n] = now->sizes[of->axis[n]];
    memset(now->offsets, 0, 8 * (of->slots + 1));
    for (int n = 0; n < of->storages; n++) {
        int after = of->storage[n].slot + 1;
        if (after && now->offsets[after] < bytes_of(n, now)) now->offsets[after] = bytes_of(n, now);
    }
    for (int n = 1; n <= of->slots; n++)
        now->offsets[n] = now->offsets[n - 1] + (now->offsets[n] / ALIGNMENT + 1) * ALIGNMENT;
    size_t bytes = now->offsets[of->slots];
    if (!now->arena || bytes > now->arena_bytes) {
        if (now->arena) munmap(now->arena, now->arena_bytes);
        now->arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        now->arena_bytes = bytes;
        if (now->arena == MAP_FAILED) {
            now->arena = NULL;
            return FAIL(NO_MEMORY, "There is no memory for the network's %zu bytes of buffers.", bytes);
        }
    }
    memcpy(now->laid_out_for, now->sizes, 8 * of->sizes);
    return 0;
}

static int check_buffers(const user_tensor *inputs, const user_tensor *outputs, const frame *now) {
    const plan *of = now->plan;
    if (!outputs) return FAIL(WRONG_INPUT, "The outputs are NULL.");
    for (int n = 0; n < of->inputs; n++)
        if (!inputs[n].data && bytes_of(n, now))
            return FAIL(WRONG_INPUT, "The input for %s has no data.", of->input_names[n]);
    for (int n = 0; n < of->outputs; n++) {
        const view *each = &of->view[of->inputs + n];
        int fits = outputs[n].rank == each->rank && (outputs[n].data || !bytes_of(each->storage, now));
        for (int axis = 0; fits && axis < each->rank; axis++)
            fits = outputs[n].shape[axis] == extent(of, each, axis, now->sizes);
        if (!fits)
            return FAIL(WRONG_INPUT, "Output %d has no data, or not the shape that these inputs "
                        "give it. Ask the function `shapes` for that.", n);
    }
    return 0;
}

static int is_aligned(const void *data, int bytes) { return data && !((uintptr_t)data & (bytes - 1)); }

/* Kernels work in the caller's own buffers, where those are aligned. */
static void place(const user_tensor *inputs, const user_tensor *outputs, frame *now) {
    const plan *of = now->plan;
    for (int n = 0; n < of->storages; n++) {
        const storage *each = &of->storage[n];
        now->data[n] = each->slot == NO_SLOT ? (char *)each->weight : now->arena + now->offsets[each->slot];
    }
    for (int n = 0; n < of->inputs; n++) {
        if (is_aligned(inputs[n].data, of->input_alignment)) now->data[n] = inputs[n].data;
        else if (inputs[n].data) memcpy(now->data[n], inputs[n].data, bytes_of(n, now));
    }
    for (int n = 0; n < of->outputs; n++) {
        int number = of->view[of->inputs + n].storage;
        if (number >= of->inputs && of->storage[number].slot != NO_SLOT &&
            is_aligned(outputs[n].data, ALIGNMENT))
            now->data[number] = outputs[n].data;
    }
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static int run_steps(const user_tensor *outputs, frame *now, double *seconds) {
    const plan *of = now->plan;
    int first = of->inputs + of->outputs;
    for (const step *each = of->step; each < of->step + of->steps; first += each++->count) {
        dl_tensor *tensors = now->tensors + first;
        for (int n = 0; n < each->count; n++) tensors[n].data = now->data[of->view[first + n].storage];
        double began_s = seconds ? now_s() : 0;
        if (!each->kernel)
            memcpy(tensors[1].data, tensors[0].data, bytes_of(of->view[first].storage, now));
        else if (each->kernel(NULL, now->arguments + first, each->count, &(ffi_any){0}))
            return message[0] ? WRONG_INPUT : FAIL(NO_MEMORY, "There is no memory for a kernel's scratch.");
        if (seconds) *seconds++ = now_s() - began_s;
    }
    for (int n = 0; n < of->outputs; n++) {
        int number = of->view[of->inputs + n].storage;
        if (outputs[n].data && outputs[n].data != now->data[number])
            memcpy(outputs[n].data, now->data[number], bytes_of(number, now));
    }
    return 0;
}

int network_run(void *handle, const user_tensor *inputs, const user_tensor *outputs, double *seconds) {
    network *self = handle;
    frame *now = NULL;
    if (!self) return FAIL(WRONG_INPUT, "The network is NULL. Create it first.");
    for (int n = 0; n < KEPT_FRAMES && !now; n++) now = self->idle[n] ? atomic_exchange(&self->idle[n], NULL) : NULL;
    if (!now && !(now = new_frame(self->plan))) return FAIL(NO_MEMORY, "There is no memory for a call.");
    message[0] = 0, raised_kind = NULL;
    int status = sizes_from(self->plan, inputs, now->sizes);
    if (!status) status = check_buffers(inputs, outputs, now);
    if (!status) status = lay_out(now);
    if (!status) {
        place(inputs, outputs, now);
        if (self->pool) self->pool->enter(self->threads);
        status = run_steps(outputs, now, seconds);
        if (self->pool) self->pool->leave();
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
    if (self->pool) self->pool->trim();
    free(self);
}

const char *network_last_error(void) { return message; }

const char *network_error_kind(int status) {
    if (status != WRONG_INPUT) return status == NO_MEMORY ? "MemoryError" : "RuntimeError";
    return raised_kind ? raised_kind : "ValueError";
}

/* A caller offers a task to each idle worker that it may use, does its own, and takes back those
   that no worker has begun. So no call waits for a worker to wake, or for another call. */

#define _GNU_SOURCE
#include "pool.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_WORKERS = 255,
    SPIN_NS = 1000000,       /* Longer than the gaps between a network's parallel loops. */
    SURVEY_NS = 200000000,   /* How soon a changed affinity mask is noticed. */
    PAUSES_PER_YIELD = 64,   /* Another process may want this core. */
    STACK_BYTES = 2 << 20,   /* The default of 8 MB would count against RLIMIT_AS. */
    KEPT_BLOCKS = 16,
    ALIGNMENT = 64,
};
enum { IDLE, RESERVED, OFFERED, RUNNING, DONE };

/* Scratch memory stays with its thread, in whose cache it is. A block starts with its size. */
typedef struct {
    uint64_t *blocks[KEPT_BLOCKS];
} scratch;

typedef struct {
    _Alignas(128) atomic_int state, asleep;
    task_function function;
    void *data;
    task_group group;
    int number, status;
    _Alignas(128) scratch kept;
    pthread_t thread;
} worker;

static worker workers[MOST_WORKERS];
static atomic_int started, callers, cpus, cores, changing;
static _Atomic int64_t surveyed_at;
static cpu_set_t mask;
static pthread_key_t scratch_key;
static int has_key;
static __thread scratch *own_scratch;
static __thread int own_threads, own_capacity, is_caller;

static int least(int a, int b) { return a < b ? a : b; }

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* True when it has yielded. */
static int spin(unsigned turn) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return turn % PAUSES_PER_YIELD == 0 && !sched_yield();
}

/* The headers of glibc 2.38 would give `fscanf` a name that no earlier one has. */
int scan(FILE *file, const char *format, ...) __asm__("fscanf");

/* The numbers that a file starts with. It gives their count. */
static int numbers_in(const char *folder, const char *name, long *first, long *second) {
    char path[1200];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    int count = file ? scan(file, "%ld %ld", first, second) : 0;
    if (file) fclose(file);
    return count;
}

/* The tightest CPU quota of this process's control group and of those above it, in whole cores. */
static int quota(void) {
    char line[1024], folder[1100];
    int most = CPU_SETSIZE;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        int unified = !strncmp(line, "0::", 3);
        char *path = strchr(line, '/');
        if (!path || !(unified || strstr(line, ":cpu,") || strstr(line, "cpu:"))) continue;
        for (char *end = path + strcspn(path, "\n"); end; end = strrchr(path, '/')) {
            long time, period, none;
            *end = 0;
            snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%s", unified ? "" : "/cpu", path);
            int found = unified ? numbers_in(folder, "cpu.max", &time, &period)
                                : numbers_in(folder, "cpu.cfs_quota_us", &time, &none) +
                                      numbers_in(folder, "cpu.cfs_period_us", &period, &none);
            if (found == 2 && time > 0) most = least(most, time > period ? time / period : 1);
        }
    }
    if (groups) fclose(groups);
    return most;
}

static int physical_cores(void) {
    cpu_set_t firsts;
    CPU_ZERO(&firsts);
    for (long cpu = 0, first, none; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &mask)) continue;
        char folder[64];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%ld/topology", cpu);
        int known = numbers_in(folder, "thread_siblings_list", &first, &none) > 0;
        CPU_SET(known ? first : cpu, &firsts);
    }
    return CPU_COUNT(&firsts);
}

/* The process's mask is its main thread's, with the caller's: either may have been narrowed. */
static void survey(void) {
    cpu_set_t found, own;
    if (sched_getaffinity(getpid(), sizeof found, &found) ||
        sched_getaffinity(0, sizeof own, &own))
        return;
    CPU_OR(&found, &found, &own);
    if (CPU_EQUAL(&found, &mask)) return;
    mask = found;
    cores = least(physical_cores(), quota());
    cpus = CPU_COUNT(&mask);
    for (int n = 0; n < started; n++) pthread_setaffinity_np(workers[n].thread, sizeof mask, &mask);
}

static void *work(void *argument) {
    worker *self = argument;
    own_scratch = &self->kept;
    for (;;) {
        int64_t idle_since = 0;
        for (unsigned turn = 1; self->state != OFFERED; turn++) {
            if (!spin(turn)) continue;
            if (!idle_since) idle_since = now_ns();
            if (now_ns() - idle_since < SPIN_NS) continue;
            self->asleep = 1;
            if (self->state != OFFERED)
                syscall(SYS_futex, &self->asleep, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
            self->asleep = 0;
            sched_setaffinity(0, sizeof mask, &mask);
            idle_since = 0;
        }
        if (atomic_compare_exchange_strong(&self->state, &(int){OFFERED}, RUNNING)) {
            self->status = self->function(self->number, &self->group, self->data);
            atomic_store_explicit(&self->state, DONE, memory_order_release);
        }
    }
    return NULL;
}

/* Workers take no signals, which are the host's. If one can't start, there are fewer. */
static void start_workers(int count) {
    pthread_attr_t attributes;
    sigset_t all, before;
    Dl_info library;
    /* They run this library's code for good, so it must never be unloaded. */
    if (!started && dladdr(workers, &library))
        dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (worker *next = &workers[started]; started < count; next++) {
        if (pthread_create(&next->thread, &attributes, work, next)) break;
        pthread_setname_np(next->thread, "harl-worker");
        pthread_setaffinity_np(next->thread, sizeof mask, &mask);
        started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

/* A thread counts once, however often it enters: a signal's handler may call inside a call. */
static void enter(int threads) {
    int64_t now = now_ns();
    int is_due = !surveyed_at || now - surveyed_at > SURVEY_NS;
    if (is_due && !atomic_exchange(&changing, 1)) {
        survey();
        surveyed_at = now;
        changing = 0;
    }
    own_threads = threads > 0 ? least(threads, cpus) : least(-threads, cores);
    own_threads = least(own_threads, MOST_WORKERS + 1);
    own_capacity = own_threads > cores ? own_threads : cores;
    if (!is_caller) is_caller = 1, callers++;
    int wanted = least(own_capacity, own_threads * callers) - 1;
    if (own_threads > 1 && started < least(wanted, MOST_WORKERS) && !atomic_exchange(&changing, 1)) {
        start_workers(least(wanted, MOST_WORKERS));
        changing = 0;
    }
}

static void leave(void) {
    own_threads = 0;
    if (is_caller) is_caller = 0, callers--;
}

/* TVM expects an error to have been raised on the thread to which a failed kernel returns. */
static void raise_out_of_memory(void) {
    void (*raise_error)(const char *, const char *) =
        dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
    if (raise_error) raise_error("MemoryError", "There is no memory for a kernel's scratch.");
}

/* Left to itself, the system may wake it on the caller's CPU, and keep it there for long. */
static void wake(worker *sleeper) {
    cpu_set_t others = mask;
    CPU_CLR(sched_getcpu(), &others);
    if (!atomic_exchange(&sleeper->asleep, 0)) return;
    pthread_setaffinity_np(sleeper->thread, sizeof others, &others);
    syscall(SYS_futex, &sleeper->asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static int launch(task_function function, void *data, int count) {
    worker *hired[MOST_WORKERS];
    int helpers = 0, status;
    /* The cores that other callers run on are left to them. */
    int spare = least(started, own_capacity - callers);
    (void)count;
    for (int n = 0; n < spare && helpers < own_threads - 1; n++)
        if (atomic_compare_exchange_strong(&workers[n].state, &(int){IDLE}, RESERVED))
            hired[helpers++] = &workers[n];
    task_group group = {NULL, helpers + 1};
    for (int n = 0; n < helpers; n++) {
        worker *each = hired[n];
        each->function = function, each->data = data, each->group = group, each->number = n + 1;
        each->state = OFFERED;
        if (each->asleep) wake(each);
    }
    status = function(0, &group, data);
    for (int n = 0; n < helpers; n++) {
        worker *each = hired[n];
        if (each->state == OFFERED &&
            atomic_compare_exchange_strong(&each->state, &(int){OFFERED}, RESERVED)) {
            status |= function(n + 1, &group, data);
        } else {
            for (unsigned turn = 1; each->state != DONE; turn++) spin(turn);
            status |= each->status;
        }
        atomic_store_explicit(&each->state, IDLE, memory_order_release);
    }
    if (status) raise_out_of_memory();
    return status ? -1 : 0;
}

static void empty(scratch *kept) {
    for (int n = 0; kept && n < KEPT_BLOCKS; n++) {
        free(kept->blocks[n]);
        kept->blocks[n] = NULL;
    }
}

static void end_thread(void *kept) {
    empty(kept);
    free(kept);
}

/* The smallest kept block that is large enough. If none is, one that is too small makes way. */
static void *allocate(int device, int index, uint64_t bytes, int code, int bits) {
    uint64_t **fitting = NULL, **small = NULL, *block = NULL;
    (void)device, (void)index, (void)code, (void)bits;
    for (int n = 0; own_scratch && n < KEPT_BLOCKS; n++) {
        uint64_t **each = &own_scratch->blocks[n];
        if (*each && **each < bytes) small = each;
        else if (*each && (!fitting || **each < **fitting)) fitting = each;
    }
    if (fitting) {
        block = *fitting, *fitting = NULL;
        return (char *)block + ALIGNMENT;
    }
    if (small) free(*small), *small = NULL;
    if (posix_memalign((void **)&block, ALIGNMENT, bytes + ALIGNMENT)) {
        raise_out_of_memory();
        return NULL;
    }
    *block = bytes;
    return (char *)block + ALIGNMENT;
}

static int release(int device, int index, void *data) {
    uint64_t *block = (uint64_t *)((char *)data - ALIGNMENT);
    (void)device, (void)index;
    if (!own_scratch && has_key && (own_scratch = calloc(1, sizeof *own_scratch)))
        pthread_setspecific(scratch_key, own_scratch);
    for (int n = 0; own_scratch && block && n < KEPT_BLOCKS; n++)
        if (!own_scratch->blocks[n]) own_scratch->blocks[n] = block, block = NULL;
    free(block);
    return 0;
}

static void trim(void) {
    empty(own_scratch);
    for (int n = 0; n < started; n++)
        if (atomic_compare_exchange_strong(&workers[n].state, &(int){IDLE}, RESERVED)) {
            empty(&workers[n].kept);
            workers[n].state = IDLE;
        }
}

/* A child has only the thread that forked. Its first call starts workers of its own. */
static void forget_workers(void) {
    memset(workers, 0, sizeof *workers * least(started + 1, MOST_WORKERS));
    CPU_ZERO(&mask);
    started = changing = surveyed_at = 0;
    callers = is_caller;
}

__attribute__((constructor)) static void begin(void) {
    has_key = !pthread_key_create(&scratch_key, end_thread);
    pthread_atfork(NULL, NULL, forget_workers);
}

__attribute__((destructor)) static void end(void) {
    if (has_key) pthread_key_delete(scratch_key);
}

const thread_pool harl_pool_1 = {launch, allocate, release, enter, leave, trim};

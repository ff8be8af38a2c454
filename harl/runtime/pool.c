/* A call hires idle workers as its team, once, and announces each parallel loop to them in one cache
   line. A loop is cut into tasks. Each thread starts with a run of those, which keeps its data in
   its own cache, and then takes what others have not begun. So no call waits for a worker to wake,
   for a slower core, or for another call. */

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
    TASKS_PER_THREAD = 8,    /* At most 15, for a share's counts. */
    SPIN_NS = 1000000,       /* Longer than the gaps between a network's parallel loops. */
    PATIENCE_NS = 25000,     /* After this wait, another thread may need this core. */
    SURVEY_NS = 200000000,   /* How soon a changed affinity mask is noticed. */
    PAUSES_PER_LOOK = 64,    /* At the clock. */
    STACK_BYTES = 2 << 20,   /* The default of 8 MB would count against RLIMIT_AS. */
    KEPT_BLOCKS = 16,
    ALIGNMENT = 64,
};
enum { IDLE, RESERVED, RUNNING };
enum { BACK = 1, FRONT = 16, TAKEN = 256 };

/* Scratch memory stays with its thread, in whose cache it is. A block starts with its size. */
typedef struct {
    uint64_t *blocks[KEPT_BLOCKS];
} scratch;

typedef struct team team;

typedef struct {
    _Alignas(128) team *_Atomic team;
    atomic_int number, asleep;
    pthread_t thread;
    _Alignas(128) atomic_int state, is_moved;
    scratch kept;
} worker;

/* The number of a loop times `TAKEN`, plus the counts of the tasks that have been taken from the two
   ends of one thread's run. With an earlier loop's number, none has been. */
typedef struct {
    _Alignas(128) _Atomic uint64_t counts;
} share;

/* A worker may still read one after it has been dismissed, so teams are reused and never freed. */
struct team {
    _Alignas(128) _Atomic uint64_t loop; /* It is odd while the next four change. */
    _Atomic task_function function;
    void *_Atomic data;
    atomic_int tasks, threads;
    _Alignas(128) atomic_int done, failed;
    _Alignas(128) atomic_int is_used;
    _Atomic clockid_t callers_clock;
    team *next;
    int size;
    worker *_Atomic members[MOST_WORKERS];
    share shares[MOST_WORKERS + 1];
};

typedef struct {
    uint64_t number;
    task_function function;
    void *data;
    int tasks, threads;
} loop;

typedef struct {
    unsigned turns;
    int64_t since_ns, looked_ns, watched_ns;
} waiting;

static worker workers[MOST_WORKERS];
static team *_Atomic teams;
static atomic_int started, callers, cpus, cores, changing;
static _Atomic int64_t surveyed_at;
static cpu_set_t mask;
static pthread_key_t scratch_key;
static int has_key, has_forked;
static __thread scratch *own_scratch;
static __thread team *own_team;
static __thread const openmp *lender;
static __thread int own_threads, own_capacity, is_caller, iterations;

static int least(int a, int b) { return a < b ? a : b; }

static int64_t read_ns(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* One turn of a wait. It is true once in each `PATIENCE_NS`. */
static int spin(waiting *wait) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++wait->turns % PAUSES_PER_LOOK) return 0;
    int64_t now = read_ns(CLOCK_MONOTONIC);
    if (!wait->since_ns) wait->since_ns = wait->looked_ns = now;
    if (now - wait->looked_ns < PATIENCE_NS) return 0;
    wait->looked_ns = now;
    return 1;
}

/* Whether the thread of this clock has not run since the wait's last look at it. */
static int is_stalled(waiting *wait, clockid_t clock) {
    int64_t before = wait->watched_ns;
    return (wait->watched_ns = read_ns(clock)) == before;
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

static void leave_cpu(pthread_t thread) {
    cpu_set_t others = mask;
    CPU_CLR(sched_getcpu(), &others);
    pthread_setaffinity_np(thread, sizeof others, &others);
}

/* Left to itself, the system may wake it on this CPU, and keep it there for long. */
static void wake(worker *sleeper) {
    if (!sleeper || !sleeper->asleep || !atomic_exchange(&sleeper->asleep, 0)) return;
    leave_cpu(sleeper->thread);
    syscall(SYS_futex, &sleeper->asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Runs the tasks that are left of one thread's run, from one end. It gives their count. */
static int run_share(team *own, const loop *now, int thread, int end) {
    int first = thread * now->tasks / now->threads, done = 0;
    int count = (thread + 1) * now->tasks / now->threads - first;
    _Atomic uint64_t *counts = &own->shares[thread].counts;
    task_group group = {NULL, now->tasks};
    for (uint64_t old = *counts; old / TAKEN <= now->number;) {
        int taken = old / TAKEN == now->number ? old % TAKEN : 0;
        int front = taken / FRONT, back = taken % FRONT;
        if (front + back >= count) break;
        uint64_t new = now->number * TAKEN + taken + end;
        if (!atomic_compare_exchange_weak(counts, &old, new)) continue;
        int task = first + (end == FRONT ? front : count - 1 - back);
        if (now->function(task, &group, now->data)) own->failed = 1;
        old = new, done++;
    }
    return done;
}

/* Each thread looks at only a few others' runs. */
static int run_tasks(team *own, const loop *now, int thread) {
    int done = run_share(own, now, thread, FRONT);
    for (int step = 1; now->tasks > now->threads && step < now->threads; step *= 2)
        done += run_share(own, now, (thread + step) % now->threads, BACK);
    return done;
}

/* Threads wake one another along a tree. */
static int take_part(team *own, const loop *now, int thread) {
    for (int n = 2 * thread + 1; n < least(2 * thread + 3, now->threads); n++) wake(own->members[n - 1]);
    return run_tasks(own, now, thread);
}

typedef struct {
    team *own;
    loop now;
    const openmp *lender;
} lent_loop;

static void take_lent_part(void *argument) {
    lent_loop *lent = argument;
    int thread = lent->lender->number();
    if (thread < lent->now.threads) lent->own->done += run_tasks(lent->own, &lent->now, thread);
}

/* True if its team has announced a loop since the one that it has `seen`. */
static int help(worker *self, uint64_t *seen) {
    team *own = self->team;
    uint64_t number = own ? own->loop : *seen;
    if (number == *seen) return 0;
    loop now = {number, own->function, own->data, own->tasks, own->threads};
    int thread = self->number, done;
    if (number % 2 || own->loop != number) return 1;
    *seen = number;
    if (thread >= now.threads || !atomic_compare_exchange_strong(&self->state, &(int){IDLE}, RUNNING))
        return 1;
    if ((done = take_part(own, &now, thread))) own->done += done;
    self->state = IDLE;
    if (self->is_moved) {
        self->is_moved = 0;
        leave_cpu(self->thread);
        sched_setaffinity(0, sizeof mask, &mask);
    }
    return 1;
}

/* If a caller has lost its core, the first worker sleeps, so that the system gives it this one. */
static void *work(void *argument) {
    worker *self = argument;
    uint64_t seen = 0;
    own_scratch = &self->kept;
    for (waiting wait = {0};;) {
        if (help(self, &seen)) wait = (waiting){0};
        if (!spin(&wait)) continue;
        team *own = self->team;
        int makes_way = own && self->number == 1 && is_stalled(&wait, own->callers_clock);
        if (!makes_way && wait.looked_ns - wait.since_ns < SPIN_NS) {
            if (!own) sched_yield();
            continue;
        }
        self->asleep = 1;
        if (!(own = self->team) || own->loop == seen)
            syscall(SYS_futex, &self->asleep, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
        self->asleep = 0;
        sched_setaffinity(0, sizeof mask, &mask);
        wait = (waiting){0};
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
    int64_t now = read_ns(CLOCK_MONOTONIC);
    int is_due = !surveyed_at || now - surveyed_at > SURVEY_NS;
    if (is_due && !atomic_exchange(&changing, 1)) {
        survey();
        surveyed_at = now;
        changing = 0;
    }
    own_threads = threads > 0 ? least(threads, cpus) : least(-threads, cores);
    own_threads = least(own_threads, MOST_WORKERS + 1);
    if (lender) own_threads = least(own_threads, lender->most());
    own_capacity = own_threads > cores ? own_threads : cores;
    if (!is_caller) is_caller = 1, callers++;
    int wanted = lender ? 0 : least(own_capacity, own_threads * callers) - 1;
    if (own_threads > 1 && started < least(wanted, MOST_WORKERS) && !atomic_exchange(&changing, 1)) {
        start_workers(least(wanted, MOST_WORKERS));
        changing = 0;
    }
}

static team *free_team(void) {
    team *found = teams;
    while (found && atomic_exchange(&found->is_used, 1)) found = found->next;
    if (!found && !posix_memalign((void **)&found, _Alignof(team), sizeof *found)) {
        memset(found, 0, sizeof *found);
        found->is_used = 1, found->next = teams;
        while (!atomic_compare_exchange_weak(&teams, &found->next, found)) continue;
    }
    clockid_t clock;
    if (found && !pthread_getcpuclockid(pthread_self(), &clock)) found->callers_clock = clock;
    return found;
}

/* The team gets so many members, as far as the first `spare` workers are idle. */
static void hire(team *own, int size, int spare) {
    for (int n = 0; n < spare && own->size < size; n++)
        if (!workers[n].team && atomic_compare_exchange_strong(&workers[n].team, &(team *){NULL}, own)) {
            own->members[own->size++] = &workers[n];
            atomic_store_explicit(&workers[n].number, own->size, memory_order_relaxed);
        }
}

static void dismiss(team *own, int spare) {
    while (own->size && own->members[own->size - 1] - workers >= spare)
        atomic_store_explicit(&own->members[--own->size]->team, NULL, memory_order_release);
}

static void leave(void) {
    if (own_team) dismiss(own_team, 0), own_team->is_used = 0;
    own_threads = 0, own_team = NULL, lender = NULL;
    if (is_caller) is_caller = 0, callers--;
}

/* TVM expects an error to have been raised on the thread to which a failed kernel returns. */
static void raise_out_of_memory(void) {
    void (*raise_error)(const char *, const char *) =
        dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
    if (raise_error) raise_error("MemoryError", "There is no memory for a kernel's scratch.");
}

/* A worker that has lost its core in the middle of a task gets this one, to finish that. */
static void lend_cpu(team *own, waiting *wait) {
    worker *late = workers, *end = workers + started;
    while (late < end && (late->team != own || late->state != RUNNING)) late++;
    clockid_t clock;
    if (late < end && !pthread_getcpuclockid(late->thread, &clock) && !is_stalled(wait, clock)) return;
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    if (late < end && !pthread_setaffinity_np(late->thread, sizeof here, &here)) late->is_moved = 1;
    sched_yield();
}

void harl_next_loop_1(int count) { iterations = count; }

/* After a fork, OpenMP would wait for threads that are gone. */
void harl_borrow_1(const openmp *threads) { lender = has_forked ? NULL : threads; }

/* A loop of unknown length has one task for each thread, as under TVM. */
static int run_loop(task_function function, void *data) {
    int count = iterations > 0 ? iterations : own_threads;
    /* The cores that other callers run on are left to them. */
    int spare = least(started, own_capacity - callers), threads = least(own_threads, count);
    int is_known = iterations > 0;
    iterations = 0;
    if (threads > 1 && !own_team) own_team = free_team();
    team *own = own_team;
    if (own && !lender) {
        dismiss(own, spare), hire(own, threads - 1, spare);
        threads = least(threads, own->size + 1);
    }
    if (!own || threads < 2) return function(0, &(task_group){NULL, 1}, data);
    /* TVM gives each task the same count of iterations, so no more tasks are made than get any. */
    int most = threads * (is_known ? TASKS_PER_THREAD : 1), each = (count + most - 1) / most;
    loop now = {own->loop + 2, function, data, is_known ? (count + each - 1) / each : threads, threads};
    atomic_store_explicit(&own->loop, now.number - 1, memory_order_relaxed);
    atomic_store_explicit(&own->function, function, memory_order_release);
    atomic_store_explicit(&own->data, data, memory_order_release);
    atomic_store_explicit(&own->tasks, now.tasks, memory_order_release);
    atomic_store_explicit(&own->threads, threads, memory_order_release);
    own->loop = now.number;
    /* OpenMP would end the threads that a smaller team leaves out, so all of them are asked for. */
    if (lender) lender->parallel(take_lent_part, &(lent_loop){own, now, lender}, 0, 0);
    int left = now.tasks - (lender ? 0 : take_part(own, &now, 0)), other = 1;
    for (waiting wait = {0}; own->done != left;)
        if (other < threads) left -= run_share(own, &now, other++, BACK);
        else if (spin(&wait)) lend_cpu(own, &wait);
    int status = own->failed;
    atomic_store_explicit(&own->failed, 0, memory_order_relaxed);
    atomic_store_explicit(&own->done, 0, memory_order_relaxed);
    return status;
}

static int launch(task_function function, void *data, int count) {
    (void)count;
    if (!run_loop(function, data)) return 0;
    raise_out_of_memory();
    return -1;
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
    teams = own_team = NULL;
    has_forked = 1, lender = NULL;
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

/* It includes the pool's source, to tell it of CPUs that this machine may lack. */
#include "pool.c"

#include <assert.h>

enum { MOST = 1000, CALLERS = 3 };

typedef struct {
    int count, stuck_at, fails_at;
    atomic_int runs[MOST], finished, tasks;
} job;

/* As TVM writes a parallel loop. The stuck iteration waits until all the others have run. */
static int task(int number, task_group *group, void *data) {
    job *own = data;
    int each = (own->count + group->count - 1) / group->count, status = 0;
    own->tasks = group->count;
    for (int n = number * each; n < least((number + 1) * each, own->count); n++) {
        while (n == own->stuck_at && own->finished < own->count - 1) sched_yield();
        own->runs[n]++, own->finished++;
        status |= n == own->fails_at;
    }
    return status;
}

static int tasks_of(int count, int is_told, int stuck_at, int fails_at) {
    job own = {count, stuck_at, fails_at};
    if (is_told) harl_next_loop_1(count);
    assert(launch(task, &own, 0) == -(fails_at >= 0));
    for (int n = 0; n < count; n++) assert(own.runs[n] == 1);
    return own.tasks;
}

static void *call(void *seed) {
    for (int turn = 0; turn < 300; turn++) {
        enter(1 + rand_r(seed) % 16);
        for (int n = 0; n < 10; n++)
            tasks_of(1 + rand_r(seed) % (n % 2 ? MOST : 20), n % 3, -1, n == 7 ? 0 : -1);
        leave();
        if (turn % 50 == 0) trim();
    }
    return NULL;
}

int main(void) {
    enter(1), leave();
    cpus = cores = 16, changing = 1;
    start_workers(15);
    enter(4);
    assert(tasks_of(32, 1, -1, -1) == 32 && tasks_of(3, 1, -1, -1) == 3 && tasks_of(32, 0, -1, -1) == 4);
    leave(), enter(2);
    for (int stuck_at = 0; stuck_at < 16; stuck_at++) tasks_of(16, 1, stuck_at, -1);
    leave();
    pthread_t threads[CALLERS];
    unsigned seeds[CALLERS] = {1, 2, 3};
    for (int n = 0; n < CALLERS; n++) pthread_create(&threads[n], NULL, call, &seeds[n]);
    for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
    for (int n = 0; n < started; n++) assert(!workers[n].team);
    return puts("right") < 0;
}

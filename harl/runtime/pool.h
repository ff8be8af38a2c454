/* One thread pool for a process, behind TVM's three calls into its runtime. */

#include <stdint.h>

typedef struct {
    void *sync_handle;
    int32_t count;
} task_group;

typedef int (*task_function)(int number, task_group *group, void *data);

/* Libraries of other releases find this by its name, so a change to it needs a new name. */
typedef struct {
    int (*launch)(task_function function, void *data, int count);
    void *(*allocate)(int device, int index, uint64_t bytes, int code, int bits);
    int (*release)(int device, int index, void *block);
    /* Round a network's call. Above 0, `threads` is what the user asked for. Below 0, it is what
       the kernels were tuned for, and a CPU quota or a lack of physical cores may lower it. */
    void (*enter)(int threads);
    void (*leave)(void);
    /* Frees the scratch memory that this thread and the idle workers keep. */
    void (*trim)(void);
} thread_pool;

/* The loader takes the process's first. Plain TVM loads a network with none. */
extern const thread_pool harl_pool_1 __attribute__((weak));

/* The functions of an OpenMP library: `GOMP_parallel`, `omp_get_thread_num`, `omp_get_max_threads`. */
typedef struct {
    void (*parallel)(void (*function)(void *), void *data, unsigned threads, unsigned flags);
    int (*number)(void);
    int (*most)(void);
} openmp;

/* This thread's next call runs on those threads, so that two pools don't spin against each other. */
void harl_borrow_1(const openmp *threads);

/* A kernel calls this with the iterations of its next parallel loop, which TVM doesn't pass on. */
void harl_next_loop_1(int count);

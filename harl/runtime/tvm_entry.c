/* The function by which TVM's virtual machine runs an exported network, on TVM's own pool. */

#define _GNU_SOURCE
#include "executor.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

enum { FFI_TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };

static void *_Atomic shared;

/* executor.c has a function of that name too, which only this library sees. */
static int raised(const char *kind, const char *text) {
    void (*raise_error)(const char *, const char *) =
        dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
    if (raise_error) raise_error(kind, text);
    return -1;
}

static int is_dense(const dl_tensor *tensor) {
    int64_t stride = 1, dense = 1;
    for (int axis = tensor->rank; tensor->strides && axis--; stride *= tensor->shape[axis])
        dense &= tensor->shape[axis] == 1 || tensor->strides[axis] == stride;
    return dense || !stride;
}

/* It takes the inputs and then the outputs, whose count, ranks and types the caller has checked. */
int __tvm_ffi_harl_run(void *self, const ffi_any *arguments, int32_t count, ffi_any *result) {
    user_tensor tensors[count];
    void *made = NULL;
    (void)self, (void)result;
    for (int n = 0; n < count; n++) {
        int header = arguments[n].type == FFI_TENSOR_OBJECT ? OBJECT_HEADER_BYTES : 0;
        const dl_tensor *given = (const dl_tensor *)((char *)arguments[n].value + header);
        if (given->device != DL_CPU || !is_dense(given))
            return raised("ValueError", "The network takes only contiguous tensors on the CPU.");
        tensors[n] = (user_tensor){(char *)given->data + given->offset, given->rank, {0}};
        memcpy(tensors[n].shape, given->shape, sizeof *given->shape * given->rank);
    }
    int status = shared ? 0 : network_create(&made, 0, network_plans, NULL);
    if (made && !atomic_compare_exchange_strong(&shared, &(void *){NULL}, made)) network_free(made);
    if (!status) status = network_run(shared, tensors, tensors + network_plans[0]->inputs, NULL);
    return status ? raised(network_error_kind(status), network_last_error()) : 0;
}

__attribute__((destructor)) static void end(void) { network_free(shared); }

/* What the files of the fake libcuda share. */
#ifndef NF_TESTS_MACHINES_FAKES_LIBCUDA_H
#define NF_TESTS_MACHINES_FAKES_LIBCUDA_H

#include "backend_cuda/driver.h"
#include "machines/machine.h"

struct CUctx_st {
    int device, retains;
};

/* This thread's; NULL for none. */
CUcontext current_context(void);

/* What a call of the function is made to give. Functions that release something do so first. */
CUresult result_of(const char *function);

/* The same for a function that needs a current context. */
CUresult result_in_context(const char *function);

#define GIVE_FAILURE(call)                                                                         \
    do {                                                                                           \
        const CUresult failure = (call);                                                           \
        if (failure != CUDA_SUCCESS)                                                               \
            return failure;                                                                        \
    } while (0)

#define BEGIN GIVE_FAILURE(result_of(__func__))
#define BEGIN_IN_CONTEXT GIVE_FAILURE(result_in_context(__func__))

/* RULEs: that these belong to the current context, and that no capture is under way. */
bool expect_stream(CUstream stream);
bool expect_allocated(CUdeviceptr start, size_t bytes);
bool expect_no_capture(const char *function);

/* The same for a word that may be an address. A kernel's may start outside its allocation. */
bool expect_if_address(uint64_t word, const char *kernel);

#endif

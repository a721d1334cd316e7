/* What the files of the fake libcuda share. */
#ifndef NF_TESTS_MACHINES_FAKES_LIBCUDA_H
#define NF_TESTS_MACHINES_FAKES_LIBCUDA_H

#include "backend_cuda/driver.h"
#include "machines/machine.h"

/* Work is only counted. `seen` is the latest piece of work that the stream's next must follow. */
struct CUstream_st {
    CUcontext context;
    long seen;
};

struct CUctx_st {
    int device, retains;
    CUcontext primary; /* whose memory and modules a green context shares; otherwise NULL */
    int cluster_limit; /* of a green context */
    struct CUstream_st default_stream;
};

/* The stream that a handle means in the current context. */
CUstream resolve_stream(CUstream stream);

/* Puts a launch or a copy on the stream. */
void queue_work(CUstream stream);

/* For tests, which find it with dlsym: the number of the latest piece of work, the work that it
 * followed, and its stream's context. */
typedef struct latest_work {
    long number, follows;
    CUcontext context;
} latest_work;

extern latest_work fake_latest_work;

/* The context that holds a context's memory and modules. */
static inline CUcontext owner_of(CUcontext context)
{
    return context->primary ? context->primary : context;
}

static inline CUresult valid_if(bool condition)
{
    return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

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

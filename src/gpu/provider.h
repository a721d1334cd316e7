/* The provider turns a key into a kernel, from the first of these that has one:
 *
 *     those that are loaded, those that are built in, the disk cache, the compiler
 *
 * Until then, and without a compiler, the launch keeps its interpreter. Any thread may use it. */
#ifndef NF_GPU_PROVIDER_H
#define NF_GPU_PROVIDER_H

#include "core/backend.h"
#include "gpu/key.h"

#include <pthread.h>
#include <stdatomic.h>

typedef enum nf_kernel_state {
    NF_KERNEL_PENDING, /* asking again may give it */
    NF_KERNEL_READY,
    NF_KERNEL_FAILED
} nf_kernel_state;

/* How far a back end is to go for a kernel. */
typedef enum nf_effort { NF_EFFORT_CACHE, NF_EFFORT_BACKGROUND, NF_EFFORT_WAIT } nf_effort;

/* The kernel of one key on one device. */
typedef struct nf_keyed_kernel {
    nf_key key;
    char name[48];
    bool is_listed;          /* in built_in.h */
    atomic_bool is_built_in; /* until loading shows that this GPU has no code for it */

    /* The back end fills these, under the lock. */
    void *function;     /* once it is ready: a CUfunction or a cl_kernel */
    nf_u32 max_threads; /* likewise */
    char reason[256];   /* once it has failed */
    void *compilation;  /* the back end's own */

    atomic_int state;
    pthread_mutex_t lock;
} nf_keyed_kernel;

enum {
    /* A kernel stays loaded until its device closes, since a graph may have captured it. So beyond
     * this many, further keys are interpreted, unless they are built in. */
    NF_MAX_KEYED_KERNELS = 2048,
    NF_PROVIDER_SLOTS = 2 * NF_MAX_KEYED_KERNELS,
    /* A key *recurs* if it is run again before this many other new ones. */
    NF_RECENT_KEYS = 1024
};

typedef struct nf_provider {
    _Atomic(nf_keyed_kernel *) slots[NF_PROVIDER_SLOTS]; /* a hash table, read without the lock */
    pthread_mutex_t lock;                                /* never held while a kernel compiles */
    int count;
    uint32_t recent[NF_RECENT_KEYS]; /* a ring of the hashes of keys that have run once */
    unsigned next_recent;
} nf_provider;

/* Why a launch is being planned. */
typedef enum nf_purpose {
    NF_TO_LOAD, /* for nf_prepare or nf_explain, or ahead of a run */
    NF_TO_RUN
} nf_purpose;

struct nf_gpu_device;
struct nf_gpu_launch;

/* The provider starts zeroed. Closing it releases its kernels. */
void nf_open_provider(struct nf_gpu_device *device);
void nf_close_provider(struct nf_gpu_device *device);

/* Gives a finished launch the kernel of `key` if that is ready, and else the reason why not. Only
 * the driver can make it fail: the compiler's failure is such a reason. */
nf_status nf_provide_kernel(nf_queue *queue, const nf_key *key, nf_purpose purpose,
                            struct nf_gpu_launch *launch);

#endif

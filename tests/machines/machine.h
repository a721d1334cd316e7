/* An imaginary machine: its drivers and GPUs, the faults that it is to have, and what it has seen.
 *
 * The fake drivers in fakes/ are shared libraries that find all this in the test's executable. They
 * compute nothing. They hold each call to the rules of the real interface, and report a call that
 * breaks one as a failure of the test. */
#ifndef NF_TESTS_MACHINES_MACHINE_H
#define NF_TESTS_MACHINES_MACHINE_H

#include "harness/suite.h"

#include <stdatomic.h>

#define MACHINE_GROUPS(X)                                                                          \
    X(discovery)                                                                                   \
    X(devices)                                                                                     \
    X(sharing)                                                                                     \
    X(limits)                                                                                      \
    X(faults) X(cache) X(compile_queue) X(compiling) X(real_nvrtc) X(replays) X(stack) X(threads)
MACHINE_GROUPS(DECLARE_GROUP)

enum { MAX_GPUS = 4, PATH_BYTES = 256 };

typedef struct cuda_gpu {
    const char *name;
    int capability; /* such as 89 */
    int multiprocessors;
    int shared_kib; /* the most that a block can opt in to */
    int open_error; /* what retaining its context gives */
    /* What a share of the GPU has room for, as under MIG or MPS; 0 for no such limit. */
    int cluster_limit, blocks_on_multiprocessor;
} cuda_gpu;

typedef struct opencl_gpu {
    const char *name;
    int platform; /* 0 or 1 */
    bool is_cpu;
    const char *version, *extensions; /* by default OpenCL 1.2, with none */
    unsigned nvidia_major;            /* 0 for another vendor's */
    bool is_embedded;
    size_t group_limit, kernel_limit; /* work-items that the device, and each kernel, allows */
    size_t local_kib;
    bool cannot_open, cannot_compile;
} opencl_gpu;

typedef struct nvrtc_state {
    enum { NO_NVRTC, FAKE_NVRTC_12, REAL_NVRTC } installed;
    /* The rest is the fake's. */
    bool is_old; /* it knows no GPU after 8.0 */
    bool fails;
    int takes_ms;
    atomic_bool is_held; /* compilations don't end while this is set */
    atomic_bool was_opened;
    atomic_long begun, ended;
} nvrtc_state;

typedef enum fault_kind {
    DRIVER_CALL_FAILS, /* once, for want of memory */
    DEVICE_IS_LOST,    /* the call and every later one fail */
    ALLOCATION_FAILS   /* one of the library's own */
} fault_kind;

extern struct machine {
    /* Which libraries dlopen finds. `cuda_library` is a path. */
    const char *cuda_library;
    bool has_cublaslt, has_opencl, has_clblast;
    nvrtc_state nvrtc;
    const char *missing_symbol;
    const char *file_root; /* unless NULL, fopen looks for every absolute path under it */
    int cpus;              /* in the affinity mask; 0 for the real one */

    int driver_version;           /* on CUDA, by default the toolkit's */
    const char *opencl_platform;  /* its name */
    int binary_format;            /* the only one that the OpenCL driver accepts */
    int init_error;               /* of cuInit */
    bool capturing;               /* every stream is in a capture */
    bool another_thread_captures; /* in the global mode, on a stream that we don't use */
    cuda_gpu cuda[MAX_GPUS];
    opencl_gpu opencl[MAX_GPUS]; /* both lists end at one without a name */

    fault_kind fault;
    long calls_until_fault; /* 0 for none */
    const char *failed;     /* the function that was made to fail, once it has been */

    long launches, compilations, clblast_calls;
    long compiled_launches;  /* those of `launches` whose kernel came from NVRTC */
    long rehearsed_launches; /* which have no buffers; not among `launches` */
    int last_launch_device;
    uint64_t launch_digest;    /* of the kernels, grids and arguments of CUDA's launches */
    int built_subgroup_size;   /* that the latest OpenCL program asks for */
    bool built_with_subgroups; /* the latest OpenCL program */
    void (*check_argument)(const char *kernel, size_t bytes); /* as compiled for CUDA */
} machine;

/* Paths of the fakes; NULL for one that was not built. */
extern const char *const fake_cuda, *const fake_cublaslt, *const fake_nvrtc, *const fake_opencl;

/* Runs the function in a child process, since the library starts each driver only once. */
void in_new_process(void (*run)(const void *row), const void *row);
_Noreturn void skip_in_child(const char *reason);

/* Memory in which this process sees what its later children write. It is never freed. */
void *share_with_children(size_t bytes);

/* A folder of the process's own, which is empty until it is first asked for after a removal. */
const char *scratch_folder(void);
void remove_scratch_folder(void);

/* How many files in the scratch folder match. `first` receives the path of one. */
size_t find_files(const char *pattern, char first[PATH_BYTES]);

/* Waits for another thread. The test's own time limit ends a wait that would never end. */
#define WAIT_UNTIL(condition)                                                                      \
    while (!(condition))                                                                           \
    usleep(1000)

/* Counts a call of a driver's function, and says whether it is to fail. */
bool is_to_fail(const char *function);

/* A rule of the interface. Gives the condition. */
#define RULE(condition, ...) ((condition) || (report_failure(__VA_ARGS__), false))

/* A driver's objects, zeroed at first. `kind` must outlive them. */
void *make_object(const char *kind, size_t bytes);
bool is_object(const char *kind, const void *handle);
bool expect_object(const char *kind, const void *handle); /* is_object as a RULE */
void drop_object(const char *kind, void *handle);
const char *any_live_object(void); /* its kind, or NULL */
void forget_objects(void);

/* Blocks that the library and the tests have allocated and not freed. */
long live_host_blocks(void);

#endif

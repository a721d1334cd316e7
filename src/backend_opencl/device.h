/* The OpenCL back end's device, and the parts of its function table. */
#ifndef NF_BACKEND_OPENCL_DEVICE_H
#define NF_BACKEND_OPENCL_DEVICE_H

#include "backend_opencl/driver.h"
#include "gpu/gpu.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct nf_opencl_device {
    nf_gpu_device gpu;
    cl_device_id id;
    cl_context context;
    bool is_nvidia; /* NVIDIA's own compiler, and not only its GPU */
    bool is_pocl;
    unsigned subgroup_size;       /* that the kernels ask for; 0 leaves it to the compiler */
    bool is_rusticl, is_llvmpipe; /* Mesa's compiler, and its CPU device */
    const char
        *language; /* the build options that say which OpenCL C, and whether with subgroups */
    nf_blas blas;
    unsigned ptx; /* NF_PTX of gpu/device/ptx.h */

    pthread_mutex_t building;
    pthread_mutex_t launching; /* a kernel's arguments are shared from setting them to queuing it */
    _Atomic(cl_kernel) kernels[NF_KERNEL_COUNT]; /* NULL until it is built */
    atomic_uint max_threads[NF_KERNEL_COUNT];    /* 0 until it is first asked for */
} nf_opencl_device;

/* What a kernel's program is built from. */
typedef struct nf_opencl_recipe {
    const char *symbol, *source, *options;
} nf_opencl_recipe;

/* cache.c: a program that is built already, or NULL. */
cl_program nf_opencl_load_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe);
void nf_opencl_save_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                            cl_program program);

/* arguments.c */
enum { NF_OPENCL_SMALL_BYTES = 1024 };

typedef struct nf_opencl_arguments {
    void *buffers[NF_BACK_TENSORS];
    const void *data; /* the launch's struct, or `room` */
    size_t bytes;
    unsigned char room[NF_OPENCL_SMALL_BYTES];
} nf_opencl_arguments;

bool nf_opencl_takes_any_pass(size_t argument_bytes);
cl_uint nf_opencl_buffer_count(const nf_opencl_device *device, nf_body body);
void nf_opencl_arguments_of(const nf_opencl_device *device, const nf_gpu_launch *launch,
                            nf_opencl_arguments *arguments);

/* kernels.c */
extern const nf_gpu_driver nf_opencl_driver;

/* products.c */
nf_status nf_opencl_measure_product(nf_queue *queue, const nf_product *product,
                                    size_t *scratch_bytes);
nf_status nf_opencl_load_product(nf_queue *queue, const nf_product *product);
nf_status nf_opencl_run_product(nf_queue *queue, const nf_product *product, nf_address scratch);
void nf_opencl_describe_product(nf_queue *queue, const nf_product *product, nf_text *text);
const char *nf_opencl_blas_name(nf_device *device);

/* queue.c */
nf_status nf_opencl_queue_owner(void *native, cl_context *context, cl_device_id *id);
nf_status nf_opencl_open_queue(nf_device *device, const nf_queue_request *request,
                               nf_queue **queue);
void nf_opencl_close_queue(nf_queue *queue);
nf_status nf_opencl_wait(nf_queue *queue);
nf_status nf_opencl_upload(nf_queue *queue, nf_address to, const void *host, size_t bytes);
nf_status nf_opencl_download(nf_queue *queue, nf_address from, void *host, size_t bytes);
nf_status nf_opencl_copy(nf_queue *queue, nf_address to, nf_address from, size_t bytes);
nf_status nf_opencl_start_timer(nf_queue *queue);
nf_status nf_opencl_stop_timer(nf_queue *queue, double *seconds);

/* Whether the queue was opened to rehearse. */
bool nf_opencl_rehearses(const nf_queue *queue);

/* On llvmpipe, the buffer that a kernel sets if the driver has cut its loops short; else NULL. */
cl_mem nf_opencl_loop_flag(const nf_queue *queue);

/* Where the next command should leave its event: NULL unless the timer runs. */
cl_event *nf_opencl_next_event(nf_queue *queue);

#endif

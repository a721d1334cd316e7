/* The GPUs that a machine can be given. */
#ifndef NF_TESTS_MACHINES_GPUS_H
#define NF_TESTS_MACHINES_GPUS_H

#include "machines/machine.h"

extern const cuda_gpu cuda_gpus[];
extern const opencl_gpu opencl_gpus[];
extern const size_t cuda_gpu_count, opencl_gpu_count;

/* These install the driver too, or end the child as skipped if the build has no code for the GPU.
 * NULL adds a usual one. They give the machine's copy. */
cuda_gpu *add_cuda_gpu(const cuda_gpu *gpu);
opencl_gpu *add_opencl_gpu(const opencl_gpu *gpu);

/* Installs the fake NVRTC, with the kernel cache in the scratch folder. */
void add_nvrtc(void);

/* Adds a test that has a process, and so a machine, of its own. */
#define MACHINE_TEST(name) static void name(const void *row __attribute__((unused)))
#define ADD_MACHINE_TEST(function) add_machine_test(#function, NULL, function, NULL)
#define ADD_MACHINE_ROW(function, name, row) add_machine_test(#function, name, function, row)
void add_machine_test(const char *name, const char *row_name, void (*run)(const void *row),
                      const void *row);

#endif

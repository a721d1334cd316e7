/* The part of CLBlast's interface that we call, so that a build doesn't need its header. */
#ifndef NF_BACKEND_OPENCL_CLBLAST_H
#define NF_BACKEND_OPENCL_CLBLAST_H

#include "backend_opencl/driver.h"

enum { CLBLAST_COLUMN_MAJOR = 102, CLBLAST_AS_IS = 111, CLBLAST_TRANSPOSED = 112 };

typedef int nf_clblast_sgemm(int layout, int a_form, int b_form, size_t m, size_t n, size_t k,
                             float alpha, cl_mem a, size_t a_offset, size_t a_stride, cl_mem b,
                             size_t b_offset, size_t b_stride, float beta, cl_mem c,
                             size_t c_offset, size_t c_stride, cl_command_queue *queue,
                             cl_event *event);

#endif

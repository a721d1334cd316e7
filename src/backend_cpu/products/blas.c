#include "backend_cpu/products/blas.h"

#include "backend_cpu/products/openblas.h"
#include "core/runtime/message.h"
#include "core/runtime/platform.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* By its own name, because libblas.so.3 may be the unoptimized reference. */
static const char library_file[] = "libopenblas.so.0";

enum {
    SHORTEST_SIDE = 16, /* a thinner product is bound by memory, and has nothing to gain */
    MAX_CALLERS = 48    /* its smallest builds have working memory for 50 */
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct {
    char name[64]; /* empty unless it is usable */
    int (*count_threads)(void);
    nf_cblas_sgemm *sgemm;
} blas;

static bool find(void *library, const char *name, void *pointer)
{
    void *function = nf_library_symbol(library, name);
    memcpy(pointer, &function, sizeof function);
    return function != NULL;
}

/* Gives the reason if the library can't be used. */
static const char *bind_library(void *library)
{
    const char *(*get_config)(void), *(*get_core)(void);
    int (*get_parallel)(void);
    if (!find(library, "cblas_sgemm", &blas.sgemm) ||
        !find(library, "openblas_get_config", &get_config) ||
        !find(library, "openblas_get_corename", &get_core) ||
        !find(library, "openblas_get_parallel", &get_parallel))
        return "it lacks a function";
    if (get_parallel() == BUILT_SERIAL)
        return "a serial build may not be safe to call from two threads";
    const char *counter =
        get_parallel() == BUILT_FOR_OPENMP ? "omp_get_max_threads" : "openblas_get_num_threads";
    if (!find(library, counter, &blas.count_threads))
        return "its thread count can't be read";

    const char *config = get_config();
    char version[16];
    if (strstr(config, "USE64BITINT"))
        return "its integers have 64 bits";
    if (sscanf(config, "OpenBLAS %15s", version) != 1)
        return "it is too old to give its version";
    snprintf(blas.name, sizeof blas.name, "OpenBLAS %s (%.32s)", version, get_core());
    return NULL;
}

/* It stays loaded, since it may have started threads. */
static void open_library(void)
{
    void *library = nf_library_open(library_file);
    const char *reason = library ? bind_library(library) : nf_library_error();
    if (reason)
        nf_log_line("cpu: products do without OpenBLAS: %s", reason);
}

const char *nf_cpu_blas_name(void)
{
    pthread_once(&once, open_library);
    return blas.name[0] ? blas.name : NULL;
}

enum nf_cpu_blas_use nf_cpu_blas_use_for(int threads)
{
    if (!nf_cpu_blas_name())
        return NF_CPU_BLAS_UNUSED;
    const int its_threads = blas.count_threads();
    if (its_threads == 1 && threads <= MAX_CALLERS)
        return NF_CPU_BLAS_ON_OUR_THREADS;
    return its_threads == threads ? NF_CPU_BLAS_ON_ITS_THREADS : NF_CPU_BLAS_UNUSED;
}

/* Only pitches must fit its integers: it is given a tile at a time. */
static bool has_lines(int64_t step, int64_t pitch, int64_t length)
{
    return step == 1 && pitch >= length && pitch <= INT_MAX;
}

static bool suits(const nf_factor *factor, int64_t rows, int64_t k)
{
    const int64_t *stride = factor->stride;
    return factor->dtype == NF_F32 && rows >= SHORTEST_SIDE && k >= SHORTEST_SIDE &&
           (has_lines(stride[1], stride[0], k) || has_lines(stride[0], stride[1], rows));
}

bool nf_cpu_blas_suits(const nf_product *product)
{
    const nf_linear_shape *shape = &product->linear;
    return product->kind == NF_PRODUCT_LINEAR && suits(&product->x, shape->m, shape->k) &&
           suits(&product->weight, shape->n, shape->k);
}

static int form_of(const nf_cpu_matrix *m)
{
    return m->column_stride == 1 ? BLAS_AS_IS : BLAS_TRANSPOSED;
}

static int pitch_of(const nf_cpu_matrix *m)
{
    return (int)(form_of(m) == BLAS_AS_IS ? m->row_stride : m->column_stride);
}

void nf_cpu_blas_multiply(const nf_cpu_matrix *left, const nf_cpu_matrix *right, float *sums,
                          int64_t pitch)
{
    blas.sgemm(BLAS_ROW_MAJOR, form_of(left), form_of(right), (int)left->rows, (int)right->columns,
               (int)left->columns, 1, left->data, pitch_of(left), right->data, pitch_of(right), 1,
               sums, (int)pitch);
}

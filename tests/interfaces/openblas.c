#include "backend_cpu/products/openblas.h"

#include "pins.h"

#include <cblas.h>

PIN_FUNCTION(nf_cblas_sgemm, cblas_sgemm);
PIN_FUNCTION(const char *(void), openblas_get_config);
PIN_FUNCTION(const char *(void), openblas_get_corename);
PIN_FUNCTION(int(void), openblas_get_parallel);
PIN_FUNCTION(int(void), openblas_get_num_threads);
PIN_VALUE(BLAS_ROW_MAJOR, CblasRowMajor);
PIN_VALUE(BLAS_AS_IS, CblasNoTrans);
PIN_VALUE(BLAS_TRANSPOSED, CblasTrans);
PIN_VALUE(BUILT_SERIAL, OPENBLAS_SEQUENTIAL);
PIN_VALUE(BUILT_FOR_PTHREADS, OPENBLAS_THREAD);
PIN_VALUE(BUILT_FOR_OPENMP, OPENBLAS_OPENMP);

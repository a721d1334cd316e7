#include "backend_opencl/clblast.h"

#include "pins.h"

#include <clblast_c.h>

PIN_FUNCTION(nf_clblast_sgemm, CLBlastSgemm);
PIN_VALUE(0, CLBlastSuccess);
PIN_VALUE(CLBLAST_COLUMN_MAJOR, CLBlastLayoutColMajor);
PIN_VALUE(CLBLAST_AS_IS, CLBlastTransposeNo);
PIN_VALUE(CLBLAST_TRANSPOSED, CLBlastTransposeYes);

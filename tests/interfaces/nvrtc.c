#include "backend_cuda/nvrtc.h"

#include "pins.h"

#include <nvrtc.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `parameters` brings its own */
#define PIN_ROW(result, name, parameters) PIN_FUNCTION(result parameters, name);
NF_NVRTC_FUNCTIONS(PIN_ROW)

PIN_VALUE(0, NVRTC_SUCCESS);

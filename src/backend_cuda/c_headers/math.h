/* For NVRTC, which has no C library. The functions themselves are built in. */
#pragma once

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

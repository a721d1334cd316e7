/* What the docs' C samples may use without declaring it. samples.py adds their tensors. */
#include <normfuse/normfuse.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

extern nf_context *ctx;
extern nf_stream *stream;
extern nf_step steps[];
extern size_t count;
extern float host_x[], host_y[], eps, cap, factor;
extern nf_axes last;
extern nf_conv_options options;
extern nf_pool_options windows;
extern int64_t rows, width, tiles, start, tokens, head;

/* A strided tensor on the target, in memory of its own whose every other byte is watched. */
#ifndef NF_TESTS_BUFFER_H
#define NF_TESTS_BUFFER_H

#include "harness/case.h"

typedef struct buffer {
    char label[32];
    tensor_spec spec; /* with its shape, dtype and order settled */
    bool is_read, is_written, holds_records;
    bool accumulates, nan_is_infinity; /* of a gradient */
    struct buffer *gradient;           /* the one that backward writes, if any */

    nf_tensor view;
    size_t bytes; /* of the whole memory */
    nf_tensor memory;
    void *mapping; /* with a fence */
    uint16_t poison;
    void *image; /* the whole memory as uploaded */

    ref_array before; /* if read */
    ref_array want;   /* if written */
    void *result;     /* if written: row-major, after buffer_check */
} buffer;

/* Sets the view's shape and strides and the memory's size from the spec. */
void buffer_lay_out(buffer *b, bool guarded);

/* Makes the image: NaNs that are particular to `id`, and the data if the tensor is read. */
void buffer_fill(buffer *b, int id, uint64_t seed);

/* Puts row-major values into the image. */
void buffer_write_image(buffer *b, const double *values);

/* The view takes its memory from elsewhere, or the buffer gets its own. */
void buffer_place(buffer *b, const nf_tensor *memory, size_t offset);
nf_status buffer_allocate(buffer *b, nf_context *context, fence where);
nf_status buffer_upload(const buffer *b, nf_stream *stream);

/* Reads the memory back. If `written`, the elements must meet `want`; every other byte must be as
 * uploaded. Otherwise describes the first fault in `text`, of FAULT_TEXT bytes. */
enum { FAULT_TEXT = 512 };
bool buffer_check(buffer *b, nf_stream *stream, bool written, char *text);

void buffer_release(buffer *b, nf_context *context); /* only its memory on the target */
void buffer_free(buffer *b, nf_context *context);

/* Appends to a string of `capacity` bytes. */
NF_PRINTF(3) void append(char *text, size_t capacity, const char *format, ...);
void append_list(char *text, size_t capacity, int count, const int64_t *values);

#endif

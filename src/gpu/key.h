/* A *key* is all that a kernel for one chain is compiled from. It holds no size, stride or scalar,
 * so many shapes share it. Nor does it say anything of the order of sums, which the launch fixes:
 * the kernel of a key gives the interpreter's bits. */
#ifndef NF_GPU_KEY_H
#define NF_GPU_KEY_H

#include "core/runtime/message.h"
#include "gpu/launch.h"

#include <stdbool.h>

/* The function that a kernel runs. */
/* clang-format off */
#define NF_BODIES(X) \
    X(merge) X(long_rows) X(short_rows) X(row_parts) X(columns) X(windows) \
    X(backward) X(merge_sums) \
    X(clear_records) X(pipe_rows) X(pipe_columns) X(grid) \
    X(big_tiles) X(small_tiles) X(one_row) X(few_rows) X(direct_product)
/* clang-format on */

#define NF_BODY_ENUMERATOR(name) NF_BODY_##name,
typedef enum nf_body { NF_BODIES(NF_BODY_ENUMERATOR) } nf_body;
#undef NF_BODY_ENUMERATOR

static inline bool nf_is_backward_body(nf_body body)
{
    return body == NF_BODY_backward || body == NF_BODY_merge_sums;
}

/* Whether its general kernel interprets steps, and its launches have keys. */
static inline bool nf_is_interpreter_body(nf_body body)
{
    return body >= NF_BODY_long_rows && body <= NF_BODY_backward;
}

static inline bool nf_is_pipe_body(nf_body body)
{
    return body >= NF_BODY_clear_records && body <= NF_BODY_grid;
}

static inline bool nf_is_product_body(nf_body body)
{
    return body >= NF_BODY_big_tiles;
}

const char *nf_body_name(nf_body body);

typedef struct nf_key {
    unsigned char body, vector;
    unsigned char mode; /* an nf_mode, or backward a mask of nf_work */
    unsigned char statistic, steps_before;
    unsigned char count; /* of codes; the rest are not initialized */
    nf_u32 traits;       /* traits.h */
    /* Forward, one for each step that runs on whole tiles, from the load of x to the write of y.
     * backward/launch.h describes those of a backward kernel. */
    nf_u32 codes[NF_KEY_CODES];
} nf_key;

uint64_t nf_hash_key(const nf_key *key);
bool nf_keys_are_equal(const nf_key *a, const nf_key *b);

/* The kernel's name if the key is in built_in.h, and else NULL. */
const char *nf_built_in_name(const nf_key *key);

/* Enough for any key as text. */
enum { NF_KEY_TEXT_BYTES = 256 + 32 * NF_KEY_CODES };

/* Appends the key as the arguments of a row of built_in.h, from the body on, and so without traits.
 */
void nf_append_key(const nf_key *key, nf_text *text);

#endif

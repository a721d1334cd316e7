/* Names as people type them. */
#ifndef NF_CLI_NAMES_H
#define NF_CLI_NAMES_H

#include <normfuse/normfuse.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

/* Whatever their letter case, spaces, underscores and hyphens. */
bool is_same_name(const char *a, const char *b);

/* The index of `text` among `names`, some of which may be NULL. If it is none of them, the error
 * says what it should have been ("step"), and gives the nearest name. */
nf_status find_name(const char *text, const char *what, const char *const *names, int count,
                    int *index);

/* One of the mask `dtypes`, by our name or PyTorch's. */
nf_status find_dtype(const char *text, unsigned dtypes, nf_dtype *dtype);

const char *dtype_name(nf_dtype dtype);

#endif

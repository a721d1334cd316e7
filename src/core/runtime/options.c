#include "core/runtime/options.h"

#include <string.h>

/* No release will come near this, so a larger size is an uninitialized one. */
enum { MAX_STRUCT_BYTES = 4096 };

/* Every struct has a field besides its size, so the size of a pointer to it is refused too. */
static bool is_struct_size(size_t size)
{
    return size > sizeof(size_t) && size <= MAX_STRUCT_BYTES && size % sizeof(size_t) == 0;
}

static nf_status check_size(const char *name, size_t size)
{
    if (!is_struct_size(size))
        return nf_fail(NF_ERROR_INVALID, "%s->size is %zu; set it to the struct's sizeof", name,
                       size);
    return NF_OK;
}

/* The first byte from `at` on that is set; `size` or more if there is none. */
static size_t first_set_byte(const unsigned char *bytes, size_t at, size_t size)
{
    while (at < size && bytes[at] == 0)
        at++;
    return at;
}

bool nf_try_read_options(const void *theirs, void *ours, size_t our_size)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return true;

    const size_t size = *(const size_t *)theirs;
    if (!is_struct_size(size) || first_set_byte(theirs, our_size, size) < size)
        return false;
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return true;
}

nf_status nf_read_options(const void *theirs, void *ours, size_t our_size)
{
    if (nf_try_read_options(theirs, ours, our_size))
        return NF_OK;

    const size_t size = *(const size_t *)theirs;
    NF_TRY(check_size("options", size));
    return nf_fail(NF_ERROR_INVALID,
                   "options->size is %zu and byte %zu is set; normfuse %s knows only the first %zu "
                   "bytes, so the rest must be zero",
                   size, first_set_byte(theirs, our_size, size), nf_version(), our_size);
}

nf_status nf_write_device_info(const nf_device_info *ours, nf_device_info *theirs)
{
    if (!theirs)
        return nf_fail(NF_ERROR_INVALID, "info is NULL");
    const size_t size = theirs->size;
    NF_TRY(check_size("info", size));

    memset(theirs, 0, size);
    memcpy(theirs, ours, size < sizeof *ours ? size : sizeof *ours);
    theirs->size = size;
    return NF_OK;
}

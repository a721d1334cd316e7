/* Structs that begin with their size, which callers may know in an older or a newer category. */
#ifndef NF_CORE_RUNTIME_OPTIONS_H
#define NF_CORE_RUNTIME_OPTIONS_H

#include "core/runtime/message.h"

/* Fills `ours` from the caller's options, or NULL, with zero for the fields that they lack. */
nf_status nf_read_options(const void *theirs, void *ours, size_t our_size);

/* The same, without a message. */
bool nf_try_read_options(const void *theirs, void *ours, size_t our_size);

/* Fills as much of the caller's info as it has room for. */
nf_status nf_write_device_info(const nf_device_info *ours, nf_device_info *theirs);

#endif

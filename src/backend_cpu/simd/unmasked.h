/* Partial reads and writes for instruction sets without masks. Include it after defining `vec`. */
#ifndef NF_CPU_SIMD_UNMASKED_H
#define NF_CPU_SIMD_UNMASKED_H

#include <string.h>

/* Copies of fixed sizes compile to single moves, where one of `bytes` would be a call. */
NF_INLINE void copy_part(char *to, const char *from, int bytes)
{
    int done = 0;
    NF_UNROLLED
    for (int size = sizeof(vec) / 2; size >= 2; size /= 2) {
        if (bytes & size) {
            memcpy(to + done, from + done, size);
            done += size;
        }
    }
}

static __attribute__((noinline, unused)) vec vec_read_part(const void *from, int bytes)
{
    vec v = {0};
    copy_part((char *)&v, from, bytes);
    return v;
}

static __attribute__((noinline, unused)) void vec_write_part(void *to, vec v, int bytes)
{
    copy_part(to, (const char *)&v, bytes);
}

#endif

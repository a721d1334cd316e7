/* Adding up terms and partial sums. No order of additions depends on an address. */
#include "backend_cpu/backward/entries.h"
#include "backend_cpu/kernels/vector.h"

NF_INLINE void add_to(float *to, const float *from, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int left = (int)(count - i);
        const vec sum = vec_load(to, NF_F32, i, left) + vec_load(from, NF_F32, i, left);
        vec_put(to + i, sum, left * 4, false);
    }
}

/* Turns [outer][length][inner] into [outer][inner], by a tree of additions. */
static void sum_middle(float *terms, int64_t outer, int64_t length, int64_t inner)
{
    for (int64_t i = 0; i < outer; i++) {
        float *rows = terms + i * length * inner;
        for (int64_t left = length; left > 1; left -= left / 2)
            add_to(rows, rows + (left - left / 2) * inner, left / 2 * inner);
        if (i > 0)
            memcpy(terms + i * inner, rows, (size_t)inner * sizeof(float));
    }
}

void KERNEL(fold)(const nf_cpu_walk *sums, float *terms, bool zeroes)
{
    int64_t count = 1;
    for (int axis = 0; axis < sums->rank; axis++)
        count *= sums->size[axis];

    sweep_arrays of_rows;
    float *left = terms;
    int64_t outer = count, inner = 1;
    for (int axis = 0; axis < sums->rank; axis++) {
        const int64_t length = sums->size[axis];
        outer /= length;
        if (sums->stride[axis] != 0) {
            inner *= length;
        } else if (axis > 0) {
            sum_middle(left, outer, length, inner);
        } else {
            const nf_cpu_panel rows = {.data = (const char *)terms,
                                       .dtype = NF_F32,
                                       .rows = (int)outer,
                                       .width = (int)length,
                                       .pitch = length * (int64_t)sizeof(float)};
            KERNEL(sweep)(SWEEP_SUM, &rows, &of_rows);
            left = of_rows.first;
        }
    }
    add_to((float *)sums->origin, left, inner);
    if (zeroes)
        memset(terms, 0, (size_t)count * sizeof(float));
}

void KERNEL(add_up)(double *totals, const float *first, int64_t parts, int64_t pitch, int64_t count)
{
    for (int64_t part = 0; part < parts; part++, first += pitch) {
        for (int64_t i = 0; i < count; i++)
            totals[i] += first[i];
    }
}

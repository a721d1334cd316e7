/* Arrays of values with bounds, and seeded data. */
#include "reference/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int64_t ref_count(const ref_shape *shape)
{
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= shape->size[axis];
    return count;
}

ref_shape ref_broadcast_shape(const ref_shape *a, const ref_shape *b)
{
    ref_shape shape = a->rank > b->rank ? *a : *b;
    for (int back = 1; back <= a->rank && back <= b->rank; back++) {
        int64_t size = a->size[a->rank - back];
        shape.size[shape.rank - back] = size == 1 ? b->size[b->rank - back] : size;
    }
    return shape;
}

void *ref_alloc(int64_t count, size_t size)
{
    void *memory = calloc(count > 0 ? (size_t)count : 1, size);
    if (!memory) {
        fprintf(stderr, "the float64 reference ran out of memory\n");
        _Exit(EXIT_FAILURE);
    }
    return memory;
}

ref_array ref_zeros(ref_shape shape)
{
    int64_t count = ref_count(&shape);
    return (ref_array){shape, ref_alloc(count, sizeof(double)), ref_alloc(count, sizeof(double))};
}

ref_array ref_copy(const ref_array *array)
{
    ref_array copy = ref_zeros(array->shape);
    size_t bytes = (size_t)ref_count(&array->shape) * sizeof(double);
    memcpy(copy.value, array->value, bytes);
    memcpy(copy.bound, array->bound, bytes);
    return copy;
}

void ref_free(ref_array *array)
{
    free(array->value);
    free(array->bound);
    *array = (ref_array){0};
}

ref_array ref_from_host(const void *host, nf_dtype dtype, ref_shape shape)
{
    ref_array array = ref_zeros(shape);
    for (int64_t i = 0, count = ref_count(&shape); i < count; i++)
        array.value[i] = ref_read(host, dtype, i);
    return array;
}

ref_cursor ref_broadcast_cursor(const ref_shape *of, const ref_shape *over)
{
    ref_cursor cursor = {.shape = *over};
    int64_t stride = 1;
    for (int back = 1; back <= of->rank; back++) {
        int64_t size = of->size[of->rank - back];
        cursor.stride[over->rank - back] = size == 1 ? 0 : stride;
        stride *= size;
    }
    return cursor;
}

/* SplitMix64. */
uint64_t ref_random(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31);
}

double ref_uniform(uint64_t *state)
{
    return (double)(ref_random(state) >> 11) * 0x1p-53;
}

/* The sum of four uniform numbers: fast, and free of libm's differences between platforms. */
double ref_normal(uint64_t *state)
{
    uint64_t bits = ref_random(state);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return ((double)sum - 2.0 * 0xffff) * (1.7320508075688772 / 0x10000);
}

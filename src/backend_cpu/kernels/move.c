/* Moving data: between any view and a dense f32 array, and the plain copy. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/vector.h"
#include "backend_cpu/windows/kernels.h"

#include <stdlib.h>

/* `count` runs of `length` elements, `pitch` bytes apart, whose elements are `stride` apart. */
typedef struct runs {
    char *data;
    int64_t count, length, pitch, stride;
} runs;

/* Takes as many whole runs from the walk as make at most `limit` elements, or a part of one. */
NF_INLINE runs take_runs(nf_cpu_walk *walk, int64_t limit)
{
    runs r = {walk->origin + walk->offset, 1, min_i64(limit, walk_left(walk, 0)), 0,
              walk->stride[0]};
    if (r.length < walk->size[0] || walk->rank == 1) {
        walk_advance(walk, 0, r.length);
        return r;
    }
    r.count = walk_left(walk, 1);
    if (r.count * r.length > limit)
        r.count = limit / r.length;
    r.pitch = walk->stride[1];
    walk_advance(walk, 1, r.count);
    return r;
}

/* In a transposed view the neighbours in memory are in neighbouring runs. Taking them together
 * uses a line at once, before others that are a power of two away push it out. */
NF_INLINE bool is_transposed(runs r)
{
    return r.count > 1 && llabs(r.pitch) < llabs(r.stride);
}

/* Fills each run with its one value, by writing at least `floats` of them. */
NF_INLINE void spread_as(runs r, nf_dtype dtype, int64_t floats, float *to)
{
    for (int64_t run = 0; run < r.count; run++, to += r.length) {
        const vec v = vec_splat(read_element(r.data + run * r.pitch, dtype));
        if (floats < LANES)
            memcpy(to, &v, VECTOR_BYTES / 2);
        for (int64_t i = 0; floats >= LANES && i < floats; i += LANES)
            vec_write(to + i, v);
    }
}

/* Short rows spend much of their time here, on their coefficients. A constant count needs no inner
 * loop, and half a vector straddles fewer lines. */
NF_INLINE void spread_runs(runs r, nf_dtype dtype, float *to)
{
    if (dtype != NF_F32 || r.length > 2 * LANES)
        spread_as(r, dtype, max_i64(r.length, LANES), to);
    else if (r.length > LANES)
        spread_as(r, dtype, 2 * LANES, to);
    else if (r.length > LANES / 2)
        spread_as(r, dtype, LANES, to);
    else
        spread_as(r, dtype, LANES / 2, to);
}

/* Reads no further than the run's last element. */
NF_INLINE void gather_strided(const char *from, nf_dtype dtype, int64_t stride, int64_t length,
                              float *restrict to)
{
    enum { AT_A_TIME = 8 };
    int64_t i = 0;
    if (stride == 2 * element_bytes(dtype) && dtype != NF_F16) {
        for (; i + LANES < length; i += LANES) {
            prefetch(from, i * stride + NF_CPU_PREFETCH_BYTES);
            const vec first = vec_read(from + i * stride);
            if (dtype == NF_F32)
                prefetch(from, i * stride + NF_CPU_PREFETCH_BYTES + NF_CPU_LINE);
            vec_write(to + i, dtype == NF_F32
                                  ? vec_evens(first, vec_read(from + i * stride + VECTOR_BYTES))
                                  : (vec)((vec_bits)first << 16));
        }
    }
    for (; i + AT_A_TIME <= length; i += AT_A_TIME) {
        prefetch(from, i * stride + NF_CPU_PREFETCH_BYTES);
        NF_UNROLLED
        for (int j = 0; j < AT_A_TIME; j++)
            to[i + j] = read_element(from + (i + j) * stride, dtype);
    }
    for (; i < length; i++)
        to[i] = read_element(from + i * stride, dtype);
}

/* A run's last vector may spill into the next run's place, which is written after it. */
NF_INLINE void gather_runs(runs r, nf_dtype dtype, float *to)
{
    if (r.stride == 0) {
        spread_runs(r, dtype, to);
    } else if (r.stride == element_bytes(dtype)) {
        for (int64_t run = 0; run < r.count; run++, to += r.length) {
            for (int64_t i = 0; i < r.length; i += LANES)
                vec_write(to + i, vec_load(r.data + run * r.pitch, dtype, i, (int)(r.length - i)));
        }
    } else if (is_transposed(r)) {
        for (int64_t i = 0; i < r.length; i++) {
            for (int64_t run = 0; run < r.count; run++)
                to[run * r.length + i] = read_element(r.data + run * r.pitch + i * r.stride, dtype);
        }
    } else {
        for (int64_t run = 0; run < r.count; run++, to += r.length)
            gather_strided(r.data + run * r.pitch, dtype, r.stride, r.length, to);
    }
}

NF_INLINE void scatter_runs(runs r, nf_dtype dtype, const float *from)
{
    if (r.stride == element_bytes(dtype)) {
        for (int64_t run = 0; run < r.count; run++, from += r.length) {
            for (int64_t i = 0; i < r.length; i += 2L * LANES) {
                vec_store_pair(r.data + run * r.pitch, dtype, i, vec_read(from + i),
                               vec_read(from + i + LANES), (int)(r.length - i), false);
            }
        }
    } else if (r.stride == 0) { /* a group's one value */
        for (int64_t run = 0; run < r.count; run++)
            write_element(r.data + run * r.pitch, dtype, from[run * r.length]);
    } else if (is_transposed(r)) {
        for (int64_t i = 0; i < r.length; i++) {
            for (int64_t run = 0; run < r.count; run++)
                write_element(r.data + run * r.pitch + i * r.stride, dtype,
                              from[run * r.length + i]);
        }
    } else {
        for (int64_t run = 0; run < r.count; run++, from += r.length) {
            for (int64_t i = 0; i < r.length; i++)
                write_element(r.data + run * r.pitch + i * r.stride, dtype, from[i]);
        }
    }
}

/* Squares of a transposed view are transposed in registers. These give how many runs they took. */

enum { SQUARE = NF_CPU_PIXEL_GRAIN };

static bool has_squares(runs r, nf_dtype dtype)
{
    return r.pitch == element_bytes(dtype) && r.stride > r.pitch && r.count >= SQUARE &&
           r.length >= SQUARE;
}

static __attribute__((noinline)) int64_t gather_squares(runs r, nf_dtype dtype, float *to)
{
    nf_cpu_panel panel = {r.data, dtype, (int)(r.length / SQUARE * SQUARE),
                          (int)(r.count / SQUARE * SQUARE), .pitch = r.stride};
    panel.ahead = 2L * NF_CPU_LINE;
    KERNEL(window_kernels).transpose(&panel, to, r.length);
    if (panel.rows < r.length) { /* the last squares step back over some elements */
        panel.data += (r.length - SQUARE) * r.stride;
        panel.rows = SQUARE;
        KERNEL(window_kernels).transpose(&panel, to + r.length - SQUARE, r.length);
    }
    return panel.width;
}

static __attribute__((noinline)) int64_t scatter_squares(runs r, nf_dtype dtype, const float *from)
{
    float turned[SQUARE * SQUARE + NF_CPU_SLACK];
    for (int64_t i = 0; i < r.length; i += SQUARE) {
        i = min_i64(i, r.length - SQUARE);
        for (int64_t run = 0; run + SQUARE <= r.count; run += SQUARE) {
            const nf_cpu_panel panel = {(const char *)(from + run * r.length + i), NF_F32, SQUARE,
                                        SQUARE, .pitch = r.length * (int64_t)sizeof(float)};
            KERNEL(window_kernels).transpose(&panel, turned, SQUARE);
            nf_cpu_walk square = {r.data + run * r.pitch + i * r.stride, .dtype = dtype, .rank = 2,
                                  .size = {SQUARE, SQUARE}, .stride = {r.pitch, r.stride}};
            KERNEL(scatter)(&square, turned, SQUARE * SQUARE);
        }
    }
    return r.count / SQUARE * SQUARE;
}

/* Drops the first runs, and gives their count of elements. */
static inline int64_t skip_runs(runs *r, int64_t count)
{
    r->data += count * r->pitch;
    r->count -= count;
    return count * r->length;
}

void KERNEL(gather)(nf_cpu_walk *walk, float *to, int64_t count)
{
    if (!nf_is_floating(walk->dtype)) {
        (nf_is_generated(walk->dtype) ? KERNEL(generate) : KERNEL(decode))(walk, to, count);
        return;
    }
    for (int64_t done = 0; done < count;) {
        runs r = take_runs(walk, count - done);
        if (has_squares(r, walk->dtype))
            done += skip_runs(&r, gather_squares(r, walk->dtype, to + done));
        if (walk->dtype == NF_F32)
            gather_runs(r, NF_F32, to + done);
        else if (walk->dtype == NF_F16)
            gather_runs(r, NF_F16, to + done);
        else
            gather_runs(r, NF_BF16, to + done);
        done += r.count * r.length;
    }
}

void KERNEL(scatter)(nf_cpu_walk *walk, const float *from, int64_t count)
{
    if (!nf_is_floating(walk->dtype)) {
        KERNEL(encode)(walk, from, count);
        return;
    }
    for (int64_t done = 0; done < count;) {
        runs r = take_runs(walk, count - done);
        if (has_squares(r, walk->dtype))
            done += skip_runs(&r, scatter_squares(r, walk->dtype, from + done));
        if (walk->dtype == NF_F32)
            scatter_runs(r, NF_F32, from + done);
        else if (walk->dtype == NF_F16)
            scatter_runs(r, NF_F16, from + done);
        else
            scatter_runs(r, NF_BF16, from + done);
        done += r.count * r.length;
    }
}

void KERNEL(fence)(void)
{
    vec_stream_fence();
}

void KERNEL(copy)(char *to, const char *from, int64_t bytes)
{
    const int64_t head = min_i64(bytes, (int64_t)(-(uintptr_t)to % NF_CPU_LINE));
    const int64_t tail = bytes - (bytes - head) % NF_CPU_LINE;
    memcpy(to, from, (size_t)head);
    for (int64_t at = head; at < tail; at += NF_CPU_LINE) {
        prefetch(from, at + NF_CPU_PREFETCH_BYTES);
        NF_UNROLLED
        for (int i = 0; i < NF_CPU_LINE; i += VECTOR_BYTES)
            vec_stream(to + at + i, vec_read(from + at + i));
    }
    memcpy(to + tail, from + tail, (size_t)(bytes - tail));
}

/* Poolings. Each window tries all of its positions, and takes those that lie inside the value. */
#include "reference/internal.h"

#include <stdlib.h>

/* One window along one axis, with its padding. */
typedef struct range {
    int64_t first, end, step;
} range;

typedef struct window {
    ref_array taps;
    int64_t *places; /* of the taps in the value */
    double divisor;  /* of an average */
} window;

static bool takes_maximum(const ref_step *step)
{
    return step->op == REF_MAX_POOL || step->op == REF_ADAPTIVE_MAX_POOL;
}

static range range_of(const ref_step *step, int i, int64_t length, int64_t index)
{
    const nf_pool_options *pool = &step->pool;
    const int64_t size = pool->kernel[i];
    if (step->op >= REF_ADAPTIVE_MAX_POOL)
        return (range){(int64_t)floor((double)(index * length) / (double)size),
                       (int64_t)ceil((double)((index + 1) * length) / (double)size), 1};
    const int64_t first = index * (pool->stride[i] ? pool->stride[i] : size) - pool->padding[i];
    const int64_t dilation = pool->dilation[i] ? pool->dilation[i] : 1;
    return (range){first, first + (size - 1) * dilation + 1, dilation};
}

/* Windows follow each other while they fit. In ceil mode, so does one more if the last has left
 * room, unless it would start in the padding after the value. */
static int64_t count_windows(const ref_step *step, int i, int64_t length)
{
    if (step->op >= REF_ADAPTIVE_MAX_POOL)
        return step->pool.kernel[i];
    const int64_t end = length + step->pool.padding[i];
    int64_t count = 0;
    while (range_of(step, i, length, count).end <= end)
        count++;
    if (!step->pool.ceil_mode)
        return count;
    count += range_of(step, i, length, count - 1).end < end;
    return count - (range_of(step, i, length, count - 1).first >= length);
}

ref_shape ref_pooled_shape(const ref_step *step, const ref_shape *value)
{
    ref_shape shape = *value;
    for (int i = 0, axis = value->rank - step->dimensions; i < step->dimensions; i++, axis++)
        shape.size[axis] = count_windows(step, i, value->size[axis]);
    return shape;
}

/* Adds the taps from pooled axis `i` inward. `place` counts in the axes before it. */
static void add_taps(const ref_step *step, const ref_array *v, const int64_t *index, int i,
                     int64_t place, window *w)
{
    if (i == step->dimensions || i == 3) {
        const int64_t j = w->taps.shape.size[0]++;
        w->places[j] = place;
        w->taps.value[j] = v->value[place];
        w->taps.bound[j] = v->bound[place];
        return;
    }
    const int axis = v->shape.rank - step->dimensions + i;
    const int64_t length = v->shape.size[axis];
    const range r = range_of(step, i, length, index[axis]);
    for (int64_t at = r.first; at < r.end && at < length; at += r.step) {
        if (at >= 0)
            add_taps(step, v, index, i + 1, place * length + at, w);
    }
}

static void find_window(const ref_step *step, const ref_array *v, const int64_t *index, window *w)
{
    const int leading = v->shape.rank - step->dimensions;
    int64_t plane = 0;
    for (int axis = 0; axis < leading; axis++)
        plane = plane * v->shape.size[axis] + index[axis];
    w->taps.shape.size[0] = 0;
    add_taps(step, v, index, 0, plane, w);

    w->divisor = 1;
    for (int i = 0; i < step->dimensions; i++) {
        const int64_t length = v->shape.size[leading + i];
        const range r = range_of(step, i, length, index[leading + i]);
        w->divisor *= fmin((double)r.end, (double)length + step->pool.padding[i]) - (double)r.first;
    }
    if (step->pool.divisor || step->pool.exclude_padding)
        w->divisor = step->pool.divisor ? step->pool.divisor : (double)w->taps.shape.size[0];
}

static window open_window(const ref_array *v)
{
    const int64_t most = ref_count(&v->shape);
    return (window){ref_zeros((ref_shape){1, {most}}), .places = ref_alloc(most, sizeof(int64_t))};
}

static void close_window(window *w)
{
    ref_free(&w->taps);
    free(w->places);
}

static ref_number average(const window *w)
{
    ref_number sum = {0, 0};
    for (int64_t j = 0; j < w->taps.shape.size[0]; j++)
        sum = ref_plus(sum, ref_term(ref_at(&w->taps, j)));
    return ref_scaled(ref_total(sum), 1 / w->divisor);
}

void ref_apply_pool(const ref_step *step, ref_array *const arrays[REF_SLOTS], const ref_array *v,
                    ref_array *out)
{
    (void)arrays;
    window w = open_window(v);
    ref_cursor at = {.shape = out->shape};
    for (int64_t k = 0, count = ref_count(&out->shape); k < count; k++, ref_advance(&at)) {
        find_window(step, v, at.index, &w);
        ref_put(out, k, takes_maximum(step) ? ref_extreme(&w.taps, 1) : average(&w));
    }
    close_window(&w);
}

void ref_pull_pool(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                   ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                   ref_array *dv)
{
    (void)arrays, (void)gradients;
    window w = open_window(v);
    ref_cursor at = {.shape = g->shape};
    for (int64_t k = 0, count = ref_count(&g->shape); k < count; k++, ref_advance(&at)) {
        find_window(step, v, at.index, &w);
        if (takes_maximum(step))
            ref_share_by_winner(&w.taps, 1, ref_winner(&w.taps, 1, true));
        for (int64_t j = 0; j < w.taps.shape.size[0]; j++) {
            const ref_number share =
                takes_maximum(step) ? ref_at(&w.taps, j) : (ref_number){1 / w.divisor, 0};
            ref_add_to(dv, w.places[j], ref_selected(ref_at(g, k), share));
        }
    }
    close_window(&w);
}

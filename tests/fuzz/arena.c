#include "arena.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SLOT_BYTES = 2 << 20,
    FENCE_BYTES = 64 << 10, /* a multiple of any page size */
    MARGIN_BYTES = 256,     /* watched, on the side that touches no fence */
    POISON = 0xff           /* NaN in every floating dtype */
};

/* Memory --------------------------------------------------------------------------------------- */

/* Mapped once for the whole run, since system calls would take most of its time. */
static char *slot_start(int index)
{
    static char *slots[MAX_TENSORS + 1];
    if (!slots[index]) {
        char *all =
            mmap(NULL, SLOT_BYTES + 2 * FENCE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (all == MAP_FAILED || mprotect(all + FENCE_BYTES, SLOT_BYTES, PROT_READ | PROT_WRITE))
            found("no memory for the arena");
        slots[index] = all + FENCE_BYTES;
    }
    return slots[index];
}

static region *add_region(arena *a, size_t bytes, bool at_end)
{
    region *r = &a->regions[a->region_count];
    *r = (region){slot_start(a->region_count++) + (at_end ? SLOT_BYTES - bytes : 0), bytes, NULL};
    memset(r->start, POISON, bytes);
    return r;
}

void arena_begin(arena *a, input *in)
{
    a->in = in;
    a->tensor_count = a->region_count = 0;
    a->may_fail = a->has_garbage = a->has_outlier = false;
}

void arena_end(arena *a)
{
    for (int i = 0; i < a->region_count; i++)
        free(a->regions[i].before);
}

bool arena_scratch(arena *a, size_t bytes, nf_tensor *scratch)
{
    enum { ALIGNMENT = 16 };
    const size_t room = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (room > SLOT_BYTES)
        return false;
    char *start = slot_start(MAX_TENSORS) + SLOT_BYTES - room;
    memset(start, below(a->in, 256), room);
    const int64_t words = (int64_t)(bytes + 1) / 2;
    return nf_tensor_wrap(NF_MEMORY_HOST, 0, start, NF_F16, 1, &words, NULL, scratch) == NF_OK;
}

void arena_remember(arena *a)
{
    for (region *r = a->regions; r < a->regions + a->region_count; r++)
        r->before = memcpy(ref_alloc((int64_t)r->bytes, 1), r->start, r->bytes);
}

bool arena_is_unchanged(const arena *a)
{
    for (const region *r = a->regions; r < a->regions + a->region_count; r++) {
        if (memcmp(r->before, r->start, r->bytes) != 0)
            return false;
    }
    return true;
}

/* Elements ------------------------------------------------------------------------------------- */

/* Its offsets count elements from the start of the region, which is aligned for every dtype. */
static ref_cursor cursor_of(const tensor *t)
{
    const char *first = (char *)t->view.data + t->view.offset;
    ref_cursor at = {.shape = t->shape};
    at.offset = (first - t->region->start) / (int64_t)nf_dtype_size(t->view.dtype);
    for (int axis = 0; axis < t->shape.rank; axis++)
        at.stride[axis] = t->shape.size[axis] > 1 ? t->view.strides[axis] : 0;
    return at;
}

ref_array tensor_before(const tensor *t)
{
    ref_array array = ref_zeros(t->shape);
    if (t->is_broken)
        return array;
    ref_cursor at = cursor_of(t);
    for (int64_t i = 0, count = ref_count(&t->shape); i < count; i++, ref_advance(&at))
        array.value[i] = ref_round(ref_read(t->region->before, t->view.dtype, at.offset), NF_F32);
    return array;
}

void *tensor_take_result(const tensor *t)
{
    const int64_t count = ref_count(&t->shape), size = (int64_t)nf_dtype_size(t->view.dtype);
    char *result = ref_alloc(count, size);
    ref_cursor at = cursor_of(t);
    for (int64_t i = 0; i < count; i++, ref_advance(&at)) {
        char *element = t->region->start + at.offset * size;
        memcpy(result + i * size, element, size);
        memcpy(element, t->region->before + at.offset * size, size);
    }
    return result;
}

static double record_field(int64_t field, double value, double noise)
{
    const double fields[] = {floor(2 + 20 * fabs(noise)), value, 0x1p-27 * noise, 1 + fabs(value)};
    return fields[field];
}

/* Every number is an f32, as tensor_before gives it. */
static void fill_indices(arena *a, const tensor *t, numbers kind)
{
    const double outliers[] = {-1, (float)kind.limit, 0x1p24, 0x1p32, 0x1p63, -0x1p63};
    const int64_t count = ref_count(&t->shape);
    const int64_t outlier_at = one_in(a->in, 8) ? count * below(a->in, 256) / 256 : -1;
    uint64_t state = (uint64_t)below(a->in, 256);
    a->has_outlier |= outlier_at >= 0 || kind.limit == 0;

    ref_cursor at = cursor_of(t);
    for (int64_t i = 0; i < count; i++, ref_advance(&at)) {
        double value = ref_round(floor(ref_uniform(&state) * (double)kind.limit), NF_F32);
        if (ref_random(&state) % 6 == 0)
            value = (double)kind.stray;
        ref_write(t->region->start, t->view.dtype, at.offset,
                  i == outlier_at ? PICK(a->in, outliers) : value);
    }
}

static void fill(input *in, const tensor *t, content use)
{
    static const struct {
        double mean, spread;
    } kinds[] = {{0.4, 1.3}, {0, 1}, {0, 0}, {3, 0}, {100, 0.01}, {0, 1e-3}, {0, 30}, {0, 1e10}};
    static const double specials[] = {0, -0.0, INFINITY, -INFINITY, NAN, 1e4};
    const int kind = one_in(in, 4) ? below(in, COUNT(kinds)) : 0;
    const int64_t count = ref_count(&t->shape);
    const bool has_special = use == ANY_VALUES && one_in(in, 16);
    const int64_t special_at = has_special ? count * below(in, 256) / 256 : -1;
    uint64_t state = (uint64_t)below(in, 256);

    ref_cursor at = cursor_of(t);
    for (int64_t i = 0; i < count; i++, ref_advance(&at)) {
        const double noise = ref_normal(&state);
        double value = kinds[kind].mean + kinds[kind].spread * noise;
        if (i == special_at)
            value = PICK(in, specials);
        if (use == RECORDS || use == POSITIVE_VALUES)
            value = use == RECORDS ? record_field(i % 4, value, noise) : 0.25 + fabs(value);
        ref_write(t->region->start, t->view.dtype, at.offset, ref_round(value, NF_F32));
    }
}

/* Layouts -------------------------------------------------------------------------------------- */

int64_t volume_of(const ref_shape *shape)
{
    double volume = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        volume *= shape->size[axis] ? (double)shape->size[axis] : 1;
    return (int64_t)fmin(volume, INT32_MAX);
}

/* Any order of axes, with gaps and reversals: no two elements meet. */
static void choose_strides(input *in, tensor *t, bool plain)
{
    int order[NF_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    int64_t stride = !plain && one_in(in, 8) ? 2 : 1;
    for (int i = t->shape.rank - 1; i >= 0; i--) {
        const int chosen = plain ? i : i - below(in, i + 1), axis = order[chosen];
        order[chosen] = order[i];
        const int64_t size = t->shape.size[axis];
        t->view.strides[axis] = !plain && one_in(in, 8) ? -stride : stride;
        stride *= (size ? size : 1) + (!plain && one_in(in, 8) ? 1 + below(in, 3) : 0);
        /* No address depends on the stride of an axis of size 1. */
        if (size == 1 && !plain && one_in(in, 4))
            t->view.strides[axis] = one_in(in, 2) ? INT64_MIN : INT64_MAX;
    }
}

/* The bytes that the view spans, and in *lead those before element 0. */
static int64_t span_of(const tensor *t, int64_t *lead)
{
    const int64_t size = (int64_t)nf_dtype_size(t->view.dtype);
    int64_t span = size;
    *lead = 0;
    for (int axis = 0; axis < t->shape.rank; axis++) {
        if (t->shape.size[axis] <= 1)
            continue;
        const int64_t reach = (t->shape.size[axis] - 1) * t->view.strides[axis] * size;
        span += llabs(reach);
        *lead -= reach < 0 ? reach : 0;
    }
    return ref_count(&t->shape) ? span : 0;
}

/* Lays the tensor over an earlier one's memory, if that has room. */
static bool overlay(arena *a, tensor *t, int64_t span, int64_t lead)
{
    region *r = &a->regions[below(a->in, a->region_count)];
    const int64_t size = (int64_t)nf_dtype_size(t->view.dtype), room = (int64_t)r->bytes - span;
    if (room < 0)
        return false;
    const int64_t shift = one_in(a->in, 2) ? room * below(a->in, 256) / 255 / size * size
                                           : below(a->in, 8) * size % (room + size);
    t->region = r;
    t->view.data = r->start;
    t->view.offset = (uint64_t)(lead + (one_in(a->in, 2) ? room - shift : shift));
    return true;
}

static void place(arena *a, tensor *t, content use, numbers kind)
{
    int64_t lead, span = span_of(t, &lead);
    if (span + 2 * MARGIN_BYTES > SLOT_BYTES) {
        choose_strides(a->in, t, true);
        span = span_of(t, &lead);
    }
    if (a->region_count > 0 && one_in(a->in, 32) && overlay(a, t, span, lead)) {
        a->may_fail = true;
        a->has_garbage |=
            use == RECORDS || use == POSITIVE_VALUES || !REF_IS_FLOATING(t->view.dtype);
        return;
    }
    const bool at_end = !one_in(a->in, 4);
    t->region = add_region(a, (size_t)(span + 7) / 8 * 8 + MARGIN_BYTES, at_end);
    char *first = t->region->start + (at_end ? (int64_t)t->region->bytes - span : 0) + lead;
    t->view.offset = one_in(a->in, 2) ? (uint64_t)(first - t->region->start) : 0;
    t->view.data = first - t->view.offset;
    if (use == INDICES)
        fill_indices(a, t, kind);
    else if (use < OUTPUT)
        fill(a->in, t, use);
}

/* Mistakes ------------------------------------------------------------------------------------- */

static ref_shape distort(input *in, ref_shape shape)
{
    ref_shape wrong = shape;
    if (shape.rank == 0 || one_in(in, 3)) {
        wrong.rank = below(in, NF_MAX_RANK + 1);
        for (int axis = shape.rank; axis < wrong.rank; axis++)
            wrong.size[axis] = 1 + one_in(in, 4);
    } else {
        wrong.size[below(in, shape.rank)] = below(in, 6);
    }
    return volume_of(&wrong) <= MAX_ELEMENTS ? wrong : shape;
}

static void break_field(input *in, tensor *t)
{
    static const int32_t bad_numbers[] = {-1, NF_F8_E5M2 + 1, INT32_MAX, INT32_MIN};
    static const int64_t huge[] = {INT64_MAX, INT64_MIN, INT64_C(1) << 61, -(INT64_C(1) << 61)};
    nf_tensor *view = &t->view;
    const int axis = view->rank ? below(in, view->rank) : 0, fault = below(in, 9);
    const bool has_elements = ref_count(&t->shape) > 0;
    if (fault == 0)
        view->rank = PICK(in, bad_numbers);
    else if (fault == 1)
        view->dtype = PICK(in, bad_numbers);
    else if (fault == 2)
        view->memory = one_in(in, 2) ? PICK(in, bad_numbers) : NF_MEMORY_CUDA + below(in, 2);
    else if (fault == 3)
        view->offset = (uint64_t)PICK(in, huge);
    else if (fault == 4 && has_elements && nf_dtype_size(view->dtype) > 1)
        view->offset++;
    else if (fault == 5 && has_elements)
        view->data = NULL;
    else if (fault == 6 && view->rank > 0)
        view->shape[axis] = PICK(in, huge);
    else if (fault == 7 && view->shape[axis] > 1)
        view->strides[axis] = PICK(in, huge);
    else
        view->reserved[below(in, COUNT(view->reserved))] = 1;
    t->is_broken = true;
}

static tensor *find_alike(arena *a, const ref_shape *shape)
{
    for (int i = 0, first = below(a->in, a->tensor_count); i < a->tensor_count; i++) {
        tensor *t = &a->tensors[(first + i) % a->tensor_count];
        if (t->shape.rank == shape->rank &&
            memcmp(t->shape.size, shape->size, (size_t)shape->rank * sizeof(int64_t)) == 0)
            return t;
    }
    return NULL;
}

static void make_tensor(arena *a, tensor *t, content use, numbers kind)
{
    input *in = a->in;
    const bool is_records = use == SUMS || use == RECORDS || use == OUTPUT_RECORDS;
    const bool is_irregular = t->shape.rank > 0 && one_in(in, 32);
    t->view = (nf_tensor){.memory = NF_MEMORY_HOST, .rank = t->shape.rank};
    t->view.dtype =
        kind.dtype ? (int)kind.dtype : NF_F32 + (is_records && !is_irregular ? 0 : below(in, 3));
    memcpy(t->view.shape, t->shape.size, (size_t)t->shape.rank * sizeof(int64_t));
    choose_strides(in, t, is_records || !one_in(in, 2));
    for (int axis = 0; is_irregular && axis < t->shape.rank; axis++) {
        if (one_in(in, 2))
            t->view.strides[axis] = one_in(in, 2) ? 0 : below(in, 32) - 8;
    }
    a->may_fail |= is_irregular && use != ANY_VALUES;
    place(a, t, use, kind);
}

numbers any_numbers(input *in)
{
    return (numbers){.dtype = one_in(in, 8) ? NF_I32 + below(in, NF_F8_E5M2 - NF_I32 + 1) : 0};
}

tensor *arena_tensor(arena *a, ref_shape shape, content use)
{
    return arena_tensor_of(a, shape, use, (numbers){0});
}

tensor *arena_tensor_of(arena *a, ref_shape shape, content use, numbers kind)
{
    if (a->tensor_count == MAX_TENSORS)
        found("the target made too many tensors");
    tensor *t = &a->tensors[a->tensor_count];
    tensor *alike = a->tensor_count > 0 && one_in(a->in, 8) ? find_alike(a, &shape) : NULL;
    if (alike) {
        a->may_fail = true;
        a->has_garbage |= use == RECORDS || use == POSITIVE_VALUES;
        if (!one_in(a->in, 2))
            return alike;
        *t = *alike;
    } else {
        const bool is_distorted = one_in(a->in, 64), is_broken = one_in(a->in, 64);
        *t = (tensor){.shape = is_distorted ? distort(a->in, shape) : shape};
        make_tensor(a, t, use, kind);
        if (is_broken)
            break_field(a->in, t);
        a->may_fail |= is_distorted || is_broken;
    }
    a->tensor_count++;
    return t;
}

void arena_print(const arena *a)
{
    for (int i = 0; i < a->tensor_count; i++) {
        const tensor *t = &a->tensors[i];
        fprintf(stderr, "tensor %d%s: dtype %d at %p + %" PRIu64 ", size:stride", i,
                t->is_broken ? " (broken)" : "", t->view.dtype, t->view.data, t->view.offset);
        for (int axis = 0; axis < t->shape.rank; axis++)
            fprintf(stderr, " %" PRId64 ":%" PRId64, t->view.shape[axis], t->view.strides[axis]);
        fputc('\n', stderr);
    }
}

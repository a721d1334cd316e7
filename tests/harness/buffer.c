#include "harness/buffer.h"

#include <inttypes.h>

/* Wider than any vector access, and a multiple of every alignment that a kernel looks for. */
enum { GUARD_BYTES = 256 };

void append(char *text, size_t capacity, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}

void append_list(char *text, size_t capacity, int count, const int64_t *values)
{
    append(text, capacity, "(");
    for (int i = 0; i < count; i++)
        append(text, capacity, "%s%" PRId64, i ? "," : "", values[i]);
    append(text, capacity, ")");
}

static size_t element_size(const buffer *b)
{
    return nf_dtype_size(b->spec.dtype);
}

void buffer_lay_out(buffer *b, bool guarded)
{
    const ref_shape *shape = &b->spec.shape;
    const layout *plan = &b->spec.layout;
    const char *order = plan->order[0] ? plan->order : "01234567";
    b->view = (nf_tensor){.dtype = b->spec.dtype, .rank = shape->rank};
    int64_t stride = plan->spacing ? plan->spacing : 1;
    int64_t first = plan->shift, last = plan->shift;
    for (int i = (int)strlen(order) - 1; i >= 0; i--) {
        int axis = order[i] - '0';
        if (axis >= shape->rank)
            continue;
        int64_t size = b->view.shape[axis] = shape->size[axis];
        if (plan->repeated & AXIS(axis))
            continue;
        int64_t reach = size > 0 ? (size - 1) * stride : 0;
        b->view.strides[axis] = plan->reversed & AXIS(axis) ? -stride : stride;
        first += plan->reversed & AXIS(axis) ? reach : 0;
        last += reach;
        stride *= (size > 0 ? size : 1) + plan->gap[axis];
    }
    size_t guard = guarded ? GUARD_BYTES : 0;
    b->view.offset = guard + (size_t)first * element_size(b);
    b->bytes = 2 * guard + (size_t)(last + 1) * element_size(b);
    b->bytes += b->bytes % 2; /* the memory is made of 16-bit words */
}

/* Its offsets count elements from the start of the memory. */
static ref_cursor cursor_of(const buffer *b)
{
    ref_cursor cursor = {.shape = b->spec.shape,
                         .offset = (int64_t)(b->view.offset / element_size(b))};
    memcpy(cursor.stride, b->view.strides, sizeof cursor.stride);
    return cursor;
}

void buffer_write_image(buffer *b, const double *values)
{
    ref_cursor at = cursor_of(b);
    for (int64_t i = 0, count = ref_count(&b->spec.shape); i < count; i++, ref_advance(&at))
        ref_write(b->image, b->spec.dtype, at.offset, values[i]);
}

static double draw_value(const tensor_spec *spec, uint64_t *seed)
{
    if (spec->limit == 0)
        return spec->mean + spec->spread * ref_normal(seed);
    const bool strays = spec->stray && ref_random(seed) % 6 == 0;
    return strays ? (double)spec->stray : (double)(ref_random(seed) % (uint64_t)spec->limit);
}

void buffer_fill(buffer *b, int id, uint64_t seed)
{
    /* NaN in every floating dtype, so a stray read shows; and no two tensors' are alike, so a stray
     * copy from one guard to another shows too. */
    b->poison = (uint16_t)(0xff81 + id % 62);
    uint16_t *words = b->image = ref_alloc((int64_t)b->bytes, 1);
    for (size_t i = 0; i < b->bytes / 2; i++)
        words[i] = b->poison;
    if (!b->is_read)
        return;

    const tensor_spec *spec = &b->spec;
    int64_t count = ref_count(&spec->shape);
    b->before = ref_zeros(spec->shape);
    double *values = b->before.value;
    for (int64_t i = 0; i < count; i++)
        values[i] =
            spec->data.count ? spec->data.values[i % spec->data.count] : draw_value(spec, &seed);
    if (spec->edit)
        spec->edit(&b->before);
    buffer_write_image(b, values);
    ref_cursor at = cursor_of(b);
    for (int64_t i = 0; i < count; i++, ref_advance(&at))
        values[i] = ref_read(b->image, spec->dtype, at.offset);
}

static size_t whole_pages(const buffer *b)
{
    return (b->bytes + page_size() - 1) / page_size() * page_size();
}

static nf_status map_between_fences(buffer *b, fence where, const int64_t *words)
{
    size_t page = page_size(), usable = whole_pages(b);
    char *start = map_fenced(usable, getenv("NORMFUSE_TEST_READABLE_FENCES") != NULL);
    if (!start)
        return NF_ERROR_OUT_OF_MEMORY;
    b->mapping = start;
    char *data = start + page + (where == FENCE_AFTER ? usable - b->bytes : 0);
    return nf_tensor_wrap(NF_MEMORY_HOST, 0, data, NF_BF16, 1, words, NULL, &b->memory);
}

void buffer_place(buffer *b, const nf_tensor *memory, size_t offset)
{
    b->view.data = memory->data;
    b->view.memory = memory->memory;
    b->view.device = memory->device;
    b->view.offset += offset;
}

nf_status buffer_allocate(buffer *b, nf_context *context, fence where)
{
    int64_t words = (int64_t)b->bytes / 2;
    nf_status status = where == NO_FENCE ? nf_tensor_alloc(context, NF_BF16, 1, &words, &b->memory)
                                         : map_between_fences(b, where, &words);
    buffer_place(b, &b->memory, 0);
    return status;
}

nf_status buffer_upload(const buffer *b, nf_stream *stream)
{
    return nf_upload(stream, &b->memory, b->image, b->bytes);
}

/* In the other dtypes poison is a number like any other, which the comparison finds. */
static bool is_poison(const buffer *b, const unsigned char *element)
{
    if (b->spec.dtype == NF_BOOL)
        return *element > 1;
    return REF_IS_FLOATING(b->spec.dtype) &&
           memcmp(element + element_size(b) - 2, &b->poison, 2) == 0;
}

/* Moves the elements from `after` to the result, and leaves the image's in their place. Returns
 * the index of the first that is still poison, or -1. */
static int64_t extract_result(buffer *b, uint16_t *after)
{
    int64_t count = ref_count(&b->spec.shape), unwritten = -1;
    const size_t size = element_size(b);
    free(b->result);
    unsigned char *result = b->result = ref_alloc(count, size);
    ref_cursor at = cursor_of(b);
    for (int64_t i = 0; i < count; i++, ref_advance(&at)) {
        for (size_t byte = 0, place = (size_t)at.offset * size; byte < size; byte++, place++) {
            result[byte] = ((unsigned char *)after)[place];
            ((unsigned char *)after)[place] = ((const unsigned char *)b->image)[place];
        }
        if (unwritten < 0 && is_poison(b, result))
            unwritten = i;
        result += size;
    }
    return unwritten;
}

static void append_position(char *text, const buffer *b, int64_t index)
{
    int64_t position[NF_MAX_RANK] = {0};
    for (int axis = b->spec.shape.rank - 1; axis >= 0; axis--) {
        position[axis] = index % b->spec.shape.size[axis];
        index /= b->spec.shape.size[axis];
    }
    append(text, FAULT_TEXT, "%s at ", b->label);
    append_list(text, FAULT_TEXT, b->spec.shape.rank, position);
}

static void accept_any_non_finite(buffer *b)
{
    for (int64_t i = 0, count = ref_count(&b->spec.shape); i < count; i++) {
        double got = ref_read(b->result, b->spec.dtype, i);
        if (!isfinite(got) && !isfinite(b->want.value[i]))
            b->want.value[i] = got;
    }
}

static void check_result(buffer *b, uint16_t *after, char *text)
{
    int64_t unwritten = extract_result(b, after);
    if (b->nan_is_infinity)
        accept_any_non_finite(b);
    ref_verdict verdict = b->holds_records ? ref_compare_records(&b->want, b->result)
                                           : ref_compare(&b->want, b->result, b->spec.dtype);
    if (unwritten >= 0) {
        append_position(text, b, unwritten);
        append(text, FAULT_TEXT, " was not written; ");
    }
    if (verdict.wrong) {
        append_position(text, b, verdict.index);
        append(text, FAULT_TEXT,
               ": got %.9g, want %.9g, bound %.3g; %" PRId64 " of %" PRId64 " wrong; ", verdict.got,
               verdict.want, verdict.bound, verdict.wrong, ref_count(&b->spec.shape));
    }
}

bool buffer_check(buffer *b, nf_stream *stream, bool written, char *text)
{
    text[0] = '\0';
    uint16_t *after = ref_alloc((int64_t)b->bytes, 1);
    if (nf_download(stream, &b->memory, after, b->bytes) != NF_OK) {
        append(text, FAULT_TEXT, "reading %s back: %s", b->label, nf_last_error());
        free(after);
        return false;
    }
    if (written)
        check_result(b, after, text);
    if (memcmp(after, b->image, b->bytes) != 0) {
        int64_t word = 0;
        while (after[word] == ((const uint16_t *)b->image)[word])
            word++;
        append(text, FAULT_TEXT, "stray write %" PRId64 " bytes from the first element of %s",
               2 * word - (int64_t)b->view.offset, b->label);
    }
    free(after);
    return text[0] == '\0';
}

void buffer_release(buffer *b, nf_context *context)
{
    if (b->mapping)
        unmap_fenced(b->mapping, whole_pages(b));
    else if (b->memory.data && nf_tensor_free(context, &b->memory) != NF_OK)
        report_failure("freeing %s: %s", b->label, nf_last_error());
    b->mapping = NULL;
    b->memory = (nf_tensor){0};
}

void buffer_free(buffer *b, nf_context *context)
{
    buffer_release(b, context);
    free(b->image);
    free(b->result);
    ref_free(&b->before);
    ref_free(&b->want);
}

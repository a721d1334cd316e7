#include "check.h"

#include "core/runtime/message.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A slice grows to SLICE_ELEMENTS. Where one group is larger, only the first and last are checked.
 */
enum { SLICE_ELEMENTS = 1 << 17, SLICE_COUNT = 6 };

/* A product's outputs cost the reference thousands of terms each, and a slice needs the rows of x
 * and of the weight for all of its sides. */
enum { PRODUCT_SLICE_SIDE = 48, PRODUCT_SLICE_COUNT = 3 };

static int64_t granule_of(const problem *p, int axis)
{
    const int64_t size = p->value.size[axis];
    int64_t granule = 1;
    for (int s = 0; s < p->step_count; s++) {
        const ref_step *step = &p->chain[s].recipe;
        const bool has_statistic = step->op < REF_MERGE_STATS;
        if (has_statistic && step->axes & REF_AXIS(axis))
            return size;
        if (step->op == REF_GROUP_NORM && axis == 1)
            granule = size / step->groups;
    }
    return granule;
}

static slicing plan_slices(const problem *p)
{
    const workload *row = p->row;
    slicing plan = {0};
    int64_t elements = 1;
    for (int axis = 0; axis < row->rank; axis++)
        elements *= plan.granule[axis] = granule_of(p, axis);
    plan.count = has_product(row) ? PRODUCT_SLICE_COUNT : SLICE_COUNT;
    if (elements > SLICE_ELEMENTS * SLICE_COUNT)
        plan.count = 2;
    for (int axis = row->rank; axis-- > 0;) {
        int64_t room = elements < SLICE_ELEMENTS ? SLICE_ELEMENTS / elements : 1;
        if (has_product(row) && room * plan.granule[axis] > PRODUCT_SLICE_SIDE)
            room = (PRODUCT_SLICE_SIDE + plan.granule[axis] - 1) / plan.granule[axis];
        const int64_t granules = p->value.size[axis] / plan.granule[axis];
        const int64_t taken = granules < room ? granules : room;
        plan.length[axis] = taken * plan.granule[axis];
        elements *= taken;
    }
    return plan;
}

void place_slice(const problem *p, const slicing *plan, int index, int64_t *start)
{
    uint64_t state = (uint64_t)index;
    for (int axis = 0; axis < p->row->rank; axis++) {
        const int64_t last = (p->value.size[axis] - plan->length[axis]) / plan->granule[axis];
        const int64_t random = (int64_t)(ref_random(&state) % (uint64_t)(last + 1));
        start[axis] = plan->granule[axis] * (index == 0 ? 0 : index == 1 ? last : random);
    }
}

/* Cuts x and the weight down to what the slice's outputs are made of. */
static nf_status cut_factors(problem *slice, const slicing *plan, const int64_t *start)
{
    ref_step *product = &slice->chain[0].recipe;
    nf_tensor *x = &slice->tensors[TENSOR_X].view, *weight = &slice->tensors[TENSOR_WEIGHT].view;
    NF_TRY(nf_tensor_slice(x, 0, start[0], plan->length[0], x));
    NF_TRY(nf_tensor_slice(weight, product->op == REF_LINEAR ? 0 : 1, start[1], plan->length[1],
                           weight));

    /* A convolution's window of x gives more outputs than the slice has; padding trims them. */
    for (int axis = 2; axis < x->rank; axis++) {
        const int64_t reach = product->taps[axis - 2] - 1, end = start[axis] + plan->length[axis];
        const int64_t before = start[axis] < reach ? start[axis] : reach;
        const int64_t first = start[axis] - before;
        const int64_t length = (end < x->shape[axis] ? end : x->shape[axis]) - first;
        NF_TRY(nf_tensor_slice(x, axis, first, length, x));
        product->padding[axis - 2] = (int)before;
        product->output_padding[axis - 2] = (int)(plan->length[axis] - length - reach + 2 * before);
    }
    return NF_OK;
}

nf_status cut_slice(problem *slice, const slicing *plan, const int64_t *start)
{
    memcpy(slice->value.size, plan->length, sizeof plan->length);
    if (has_product(slice->row))
        NF_TRY(cut_factors(slice, plan, start));
    for (int t = 0; t < slice->tensor_count; t++) {
        if (has_product(slice->row) && (t == TENSOR_X || t == TENSOR_WEIGHT))
            continue;
        nf_tensor *view = &slice->tensors[t].view;
        for (int axis = 0; axis < view->rank; axis++)
            if (view->shape[axis] > 1)
                NF_TRY(nf_tensor_slice(view, axis, start[axis], plan->length[axis], view));
    }
    problem_bind(slice);
    return NF_OK;
}

ref_shape shape_of(const nf_tensor *tensor)
{
    ref_shape shape = {.rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape.size[axis] = tensor->shape[axis];
    return shape;
}

nf_status read_input(nf_stream *stream, const nf_tensor *tensor, ref_array *array)
{
    void *host = ref_alloc(1, nf_tensor_bytes(tensor));
    const nf_status status = nf_download(stream, tensor, host, nf_tensor_bytes(tensor));
    if (status == NF_OK)
        *array = ref_from_host(host, tensor->dtype, shape_of(tensor));
    free(host);
    return status;
}

/* One sample's convolution would take the reference a minute. But each plane can shrink to one
 * pixel that gives the same mean, within the allowance for a sum of its values. The test suite
 * holds the library to the real convolution at sizes that allow it. */
static void shrink_planes(const problem *slice, ref_array *x)
{
    const int *taps = slice->chain[0].recipe.taps;
    const int64_t plane = x->shape.size[2] * x->shape.size[3];
    const double scale = taps[0] * taps[1] / (double)(slice->value.size[2] * slice->value.size[3]);
    ref_array pixels = ref_zeros((ref_shape){4, {x->shape.size[0], x->shape.size[1], 1, 1}});
    for (int64_t pixel = 0; pixel < ref_count(&pixels.shape); pixel++) {
        for (int64_t i = pixel * plane; i < (pixel + 1) * plane; i++) {
            pixels.value[pixel] += scale * x->value[i];
            pixels.bound[pixel] += scale * 1e-6 * fabs(x->value[i]);
        }
    }
    ref_free(x);
    *x = pixels;
}

/* Leaves in arrays[t] what each output t should hold after the next run. */
static nf_status predict(const problem *slice, nf_stream *stream, ref_array *arrays)
{
    ref_array *value = &arrays[TENSOR_Y];
    NF_TRY(read_input(stream, &slice->tensors[TENSOR_X].argument, value));
    if (is_pooled(slice->row))
        shrink_planes(slice, value);
    for (int s = 0; s < slice->step_count; s++) {
        const problem_step *step = &slice->chain[s];
        ref_array *operands[REF_SLOTS] = {0};
        for (int slot = 0; slot < step->operand_count; slot++) {
            const problem_tensor *tensor = &slice->tensors[step->first_operand + slot];
            operands[slot] = &arrays[step->first_operand + slot];
            if (tensor->use & USE_READ)
                NF_TRY(read_input(stream, &tensor->argument, operands[slot]));
            else
                *operands[slot] = ref_zeros(shape_of(&tensor->argument));
        }
        ref_apply(&step->recipe, operands, value);
    }
    return NF_OK;
}

static nf_status report_wrong(const problem *slice, int t, const int64_t *start,
                              ref_verdict verdict)
{
    const problem_tensor *tensor = &slice->tensors[t];
    char place[128];
    nf_text text = {.data = place, .capacity = sizeof place};
    const ref_shape shape = shape_of(&tensor->view);
    int64_t inner = ref_count(&shape);
    for (int axis = 0; axis < shape.rank; axis++) {
        inner /= shape.size[axis];
        nf_text_append(&text, "%s%" PRId64, axis ? ", " : "",
                       start[axis] + verdict.index / inner % shape.size[axis]);
    }
    const char *name = t == slice->tensors[TENSOR_X].gradient ? "dx"
                       : slice->row->backward                 ? "an operand's gradient"
                       : t == TENSOR_Y                        ? "y"
                       : tensor->use == USE_UPDATED           ? "a running statistic"
                                                              : "the stored value";
    return nf_fail(NF_ERROR_DEVICE,
                   "wrong result: %s at (%s) is %.9g, not %.9g within %.3g; %" PRId64 " of %" PRId64
                   " values in this slice are wrong",
                   name, place, verdict.got, verdict.want, verdict.bound, verdict.wrong,
                   ref_count(&shape));
}

nf_status compare_output(const problem *slice, nf_stream *stream, int t, const int64_t *start,
                         const ref_array *want)
{
    const nf_tensor *tensor = &slice->tensors[t].argument;
    void *host = ref_alloc(1, nf_tensor_bytes(tensor));
    nf_status status = nf_download(stream, tensor, host, nf_tensor_bytes(tensor));
    if (status == NF_OK) {
        const ref_verdict verdict = ref_compare(want, host, tensor->dtype);
        if (verdict.wrong)
            status = report_wrong(slice, t, start, verdict);
    }
    free(host);
    return status;
}

/* Each slice gets a run of its own: running statistics move, and a later run may be the faulty one.
 */
static nf_status check_slice(const problem *p, nf_stream *stream, const slicing *plan, int index,
                             ref_array *arrays)
{
    problem slice = *p;
    int64_t start[NF_MAX_RANK] = {0};
    place_slice(p, plan, index, start);
    NF_TRY(cut_slice(&slice, plan, start));
    NF_TRY(predict(&slice, stream, arrays));
    NF_TRY(problem_run(p, stream));
    for (int t = 0; t < slice.tensor_count; t++)
        if (slice.tensors[t].use & USE_WRITTEN)
            NF_TRY(compare_output(&slice, stream, t, start, &arrays[t]));
    return NF_OK;
}

nf_status check_problem(const problem *p, nf_stream *stream)
{
    const slicing plan = plan_slices(p);
    if (p->row->backward)
        return check_backward(p, stream, &plan);
    nf_status status = NF_OK;
    for (int index = 0; index < plan.count && status == NF_OK; index++) {
        ref_array arrays[MAX_TENSORS] = {0};
        status = check_slice(p, stream, &plan, index, arrays);
        for (int t = 0; t < MAX_TENSORS; t++)
            ref_free(&arrays[t]);
    }
    return status;
}

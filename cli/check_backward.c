/* A weight's gradient is a sum over the whole batch. So backward is checked in bands: each is a
 * slice in all of its places along axis 0. */
#include "check.h"

#include "core/runtime/message.h"

#include <string.h>

typedef struct band {
    const problem *whole;
    nf_stream *stream;
    slicing plan;
    int64_t start[NF_MAX_RANK];
    ref_array arrays[MAX_TENSORS]; /* by tensor: what it holds, or should */
    ref_array values[MAX_CHAIN];   /* the input of each step */
} band;

/* Whether the tensor is the same in each slice of a band. */
static bool spans_band(const band *b, int t)
{
    return b->whole->tensors[t].view.shape[0] == 1;
}

static nf_status read_slice(band *b, const problem *slice)
{
    for (int t = 0; t < slice->tensor_count; t++) {
        const problem_tensor *tensor = &slice->tensors[t];
        if (b->arrays[t].value && spans_band(b, t))
            continue;
        ref_free(&b->arrays[t]);
        if (tensor->use & USE_READ)
            NF_TRY(read_input(b->stream, &tensor->argument, &b->arrays[t]));
        else
            b->arrays[t] = ref_zeros(shape_of(&tensor->argument));
    }
    return NF_OK;
}

static void pull_back_step(band *b, const problem *slice, int s, ref_array *const *operands,
                           ref_array *g)
{
    const problem_step *step = &slice->chain[s];
    ref_array *gradients[REF_SLOTS] = {0}, given = {0};
    for (int slot = 0; slot < step->operand_count && slot <= REF_BIAS; slot++)
        gradients[slot] = &b->arrays[slice->tensors[step->first_operand + slot].gradient];
    if (step->recipe.op == REF_STORE) {
        given = ref_gradient_terms(gradients[REF_OPERAND]);
        gradients[REF_OPERAND] = &given;
    }
    ref_pull_back(&step->recipe, operands, gradients, &b->values[s], g);
    ref_free(&given);
}

static void predict(band *b, const problem *slice)
{
    ref_array *operands[MAX_CHAIN][REF_SLOTS] = {0};
    for (int s = 0; s < slice->step_count; s++) {
        const problem_step *step = &slice->chain[s];
        for (int slot = 0; slot < step->operand_count; slot++)
            operands[s][slot] = &b->arrays[step->first_operand + slot];
        b->values[s] = ref_copy(s == 0 ? &b->arrays[TENSOR_X] : &b->values[s - 1]);
        if (s > 0)
            ref_apply(&step[-1].recipe, operands[s - 1], &b->values[s]);
    }
    ref_array *dx = &b->arrays[slice->tensors[TENSOR_X].gradient];
    ref_free(dx);
    *dx = ref_gradient_terms(&b->arrays[TENSOR_Y]);
    for (int s = slice->step_count; s-- > 0;) {
        pull_back_step(b, slice, s, operands[s], dx);
        ref_free(&b->values[s]);
    }
}

static nf_status compare_gradient(const band *b, const problem *slice, int t)
{
    int64_t start[NF_MAX_RANK];
    memcpy(start, b->start, sizeof start);
    if (spans_band(b, t))
        start[0] = 0;
    return compare_output(slice, b->stream, t, start, &b->arrays[t]);
}

static nf_status check_band(band *b)
{
    const int64_t batch = b->whole->value.size[0], length = b->plan.length[0];
    for (b->start[0] = 0; b->start[0] < batch; b->start[0] += length) {
        const bool is_last = b->start[0] + length >= batch;
        if (is_last)
            b->plan.length[0] = batch - b->start[0];
        problem slice = *b->whole;
        NF_TRY(cut_slice(&slice, &b->plan, b->start));
        NF_TRY(read_slice(b, &slice));
        predict(b, &slice);
        for (int t = 0; t < slice.tensor_count; t++)
            if (slice.tensors[t].use == USE_WRITTEN && (is_last || !spans_band(b, t)))
                NF_TRY(compare_gradient(b, &slice, t));
    }
    return NF_OK;
}

nf_status check_backward(const problem *p, nf_stream *stream, const slicing *plan)
{
    int count = 1;
    for (int axis = 1; axis < p->value.rank; axis++)
        if (plan->length[axis] < p->value.size[axis])
            count = plan->count;

    nf_status status = problem_run(p, stream);
    for (int index = 0; index < count && status == NF_OK; index++) {
        band b = {.whole = p, .stream = stream, .plan = *plan};
        place_slice(p, plan, index, b.start);
        status = check_band(&b);
        for (int t = 0; t < MAX_TENSORS; t++)
            ref_free(&b.arrays[t]);
    }
    return status;
}

/* Any step of the user's chain may join any values, so no slice can stand for the whole. A small
 * chain is checked whole, and a large one at a smaller shape. */
#include "chain_text.h"
#include "check.h"

#include "core/runtime/message.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* In values that the reference holds: what takes it about a second, and the most that it gets. */
enum { USUAL_WORK = 1 << 22, MOST_WORK = 1 << 25, FLOPS_PER_VALUE = 64 };

typedef struct trial {
    workload row;
    own_chain chain;
    problem p;
    ref_program program;
    ref_array arrays[MAX_TENSORS];  /* by tensor: what it holds, or should */
    ref_array inputs[NF_MAX_STEPS]; /* of each step, for backward */
} trial;

static double work_of(const problem *p)
{
    double values = p->flops / FLOPS_PER_VALUE;
    for (int s = 0; s < p->step_count; s++)
        values += (double)ref_count(&p->chain[s].result);
    for (int t = 0; t < p->tensor_count; t++) {
        const ref_shape shape = shape_of(&p->tensors[t].view);
        values += (double)ref_count(&shape);
    }
    return values;
}

/* Halves an axis of x, and of the operands that were given its size, unless a step objects. */
static bool halve(trial *t, int axis, nf_dtype dtype)
{
    const own_chain before = t->chain;
    const int64_t size = t->row.shape[axis];
    if (size < 4)
        return false;
    t->row.shape[axis] = size / 2;
    for (int s = 0; s < t->chain.count; s++) {
        ref_shape *operand = &t->chain.steps[s].operand_shape;
        const int aligned = axis + operand->rank - t->row.rank;
        if (aligned >= 0 && operand->size[aligned] == size)
            operand->size[aligned] = size / 2;
    }
    if (problem_describe(&t->p, &t->row, dtype) == NF_OK)
        return true;
    t->chain = before;
    t->row.shape[axis] = size;
    problem_describe(&t->p, &t->row, dtype);
    return false;
}

/* Leading axes go first: the last ones choose the kernel. */
static void shrink(trial *t, nf_dtype dtype)
{
    problem_describe(&t->p, &t->row, dtype);
    for (int axis = 0; axis < t->row.rank && work_of(&t->p) > USUAL_WORK;)
        axis += !halve(t, axis, dtype);
}

/* The step without its records, which the reference has no need of, and its arrays by slot. */
static ref_step gather(trial *t, int s, ref_array **operands, ref_array **gradients)
{
    const problem_step *step = &t->p.chain[s];
    for (int i = step->first_operand; i < step->first_operand + step->operand_count; i++) {
        const problem_tensor *tensor = &t->p.tensors[i];
        operands[tensor->slot] = tensor->slot == REF_RECORDS ? NULL : &t->arrays[i];
        gradients[tensor->slot] = tensor->gradient ? &t->arrays[tensor->gradient] : NULL;
    }
    ref_step recipe = step->recipe;
    recipe.stats = REF_OWN_STATS;
    return recipe;
}

static ref_array predict_forward(trial *t)
{
    ref_array value = ref_copy(&t->arrays[TENSOR_X]);
    for (int s = 0; s < t->p.step_count; s++) {
        ref_array *operands[REF_SLOTS] = {0}, *gradients[REF_SLOTS] = {0};
        const ref_step recipe = gather(t, s, operands, gradients);
        if (t->row.backward)
            t->inputs[s] = ref_copy(&value);
        ref_program_apply(&t->program, &recipe, operands, &value);
    }
    return value;
}

static ref_array predict_backward(trial *t)
{
    ref_array g = ref_gradient_terms(&t->arrays[TENSOR_Y]);
    for (int s = t->p.step_count; s-- > 0;) {
        ref_array *operands[REF_SLOTS] = {0}, *gradients[REF_SLOTS] = {0}, given = {0};
        const ref_step recipe = gather(t, s, operands, gradients);
        if (recipe.op == REF_STORE) {
            given = ref_gradient_terms(gradients[REF_OPERAND]);
            gradients[REF_OPERAND] = &given;
        }
        ref_program_pull_back(&t->program, &recipe, operands, gradients, &t->inputs[s], &g);
        ref_free(&given);
        ref_free(&t->inputs[s]);
    }
    return g;
}

/* Random data may leave a step's domain, as a logarithm's. Where the reference then has no finite
 * value and bound, any result passes. */
static nf_status compare(trial *t, nf_stream *stream, int index, int64_t *compared)
{
    static const int64_t start[NF_MAX_RANK];
    ref_array *want = &t->arrays[index], got = {0};
    NF_TRY(read_input(stream, &t->p.tensors[index].argument, &got));
    for (int64_t i = 0, count = ref_count(&got.shape); i < count; i++) {
        if (isfinite(want->value[i]) && isfinite(want->bound[i])) {
            ++*compared;
        } else {
            want->value[i] = got.value[i];
            want->bound[i] = 0;
        }
    }
    ref_free(&got);
    return compare_output(&t->p, stream, index, start, want);
}

static nf_status run_trial(trial *t, nf_context *context, int64_t *compared)
{
    nf_stream *stream = nf_default_stream(context);
    problem *p = &t->p;
    NF_TRY(problem_allocate(p, context));
    for (int i = 0; i < p->tensor_count; i++) {
        if (p->tensors[i].fill == FILL_NAN)
            t->arrays[i] = ref_zeros(shape_of(&p->tensors[i].view));
        else
            NF_TRY(read_input(stream, &p->tensors[i].argument, &t->arrays[i]));
    }
    ref_array result = predict_forward(t);
    if (t->row.backward) {
        ref_free(&result);
        result = predict_backward(t);
    }
    ref_array *expected = &t->arrays[t->row.backward ? p->tensors[TENSOR_X].gradient : TENSOR_Y];
    ref_free(expected);
    *expected = result;

    NF_TRY(problem_run(p, stream));
    for (int i = 0; i < p->tensor_count; i++)
        if (p->tensors[i].use & USE_WRITTEN)
            NF_TRY(compare(t, stream, i, compared));
    return NF_OK;
}

nf_status check_chain(const problem *p, nf_context *context, bool *is_checked)
{
    trial *t = ref_alloc(1, sizeof *t);
    t->chain = *p->row->own;
    t->row = *p->row;
    t->row.own = &t->chain;
    shrink(t, p->tensors[TENSOR_X].view.dtype);
    int64_t compared = 0;
    const nf_status status = work_of(&t->p) <= MOST_WORK ? run_trial(t, context, &compared) : NF_OK;
    *is_checked = compared > 0;
    problem_release(&t->p, context);
    ref_program_free(&t->program);
    for (int i = 0; i < MAX_TENSORS; i++)
        ref_free(&t->arrays[i]);
    free(t);
    return status;
}

#include "backward.h"

#include "fill.h"

#include "core/runtime/message.h"

#include <string.h>

static void add_gradient(problem *p, int t, tensor_use use)
{
    p->tensors[t].gradient = p->tensor_count;
    p->tensors[p->tensor_count++] = (problem_tensor){.use = use, .view = p->tensors[t].view};
}

void backward_describe(problem *p)
{
    p->tensors[TENSOR_Y].use = USE_READ;
    add_gradient(p, TENSOR_X, USE_WRITTEN);
    for (int s = 0; s < p->step_count; s++) {
        const problem_step *step = &p->chain[s];
        const bool is_store = step->recipe.op == REF_STORE;
        for (int slot = 0; slot < step->operand_count && slot <= REF_BIAS; slot++)
            add_gradient(p, step->first_operand + slot, is_store ? USE_READ : USE_WRITTEN);
        if (is_store)
            p->tensors[step->first_operand].use = USE_NONE;
        if (REF_IS_NORM(step->recipe.op)) {
            const ref_shape shape = ref_norm_shape(&step->recipe, REF_RECORDS, &p->value);
            p->records = (nf_tensor){.dtype = NF_F32, .rank = shape.rank};
            memcpy(p->records.shape, shape.size, sizeof shape.size);
        }
    }
}

void backward_bind_gradients(problem *p)
{
    p->gradient_count = 0;
    for (problem_tensor *of = p->tensors; of < &p->tensors[p->tensor_count]; of++) {
        if (!of->gradient)
            continue;
        problem_tensor *gradient = &p->tensors[of->gradient];
        gradient->argument = of->argument;
        gradient->argument.data = gradient->view.data;
        gradient->argument.offset = gradient->view.offset;
        p->gradients[p->gradient_count++] = (gradient->use == USE_READ ? nf_grad_given : nf_grad)(
            &of->argument, &gradient->argument);
    }
}

void backward_bind(problem *p)
{
    backward_bind_gradients(p);
    for (int s = 0; s < p->step_count; s++)
        if (REF_IS_NORM(p->chain[s].recipe.op))
            p->steps[s] = nf_save_stats(p->steps[s], &p->records);
}

static nf_status save_records(problem *p, nf_context *context)
{
    nf_stream *stream = nf_default_stream(context);
    const nf_tensor unallocated = p->records;
    NF_TRY(nf_tensor_alloc(context, NF_F32, unallocated.rank, unallocated.shape, &p->records));

    /* Backward needs no y, so dx lends it room. */
    const problem_tensor *x = &p->tensors[TENSOR_X], *dx = &p->tensors[x->gradient];
    NF_TRY(nf_run(stream, &x->argument, p->steps, (size_t)p->step_count, &dx->argument));
    return fill_storage(stream, &dx->storage, FILL_NAN, 0);
}

nf_status backward_prepare(problem *p, nf_context *context)
{
    NF_TRY(save_records(p, context));
    return nf_backward_prepare(nf_default_stream(context), &p->tensors[TENSOR_X].argument, p->steps,
                               (size_t)p->step_count, &p->tensors[TENSOR_Y].argument, p->gradients,
                               p->gradient_count);
}

nf_status backward_run(const problem *p, nf_stream *stream)
{
    return nf_backward(stream, &p->tensors[TENSOR_X].argument, p->steps, (size_t)p->step_count,
                       &p->tensors[TENSOR_Y].argument, p->gradients, p->gradient_count);
}

nf_status backward_explain(const problem *p, nf_stream *stream, char *text, size_t capacity)
{
    return nf_backward_explain(stream, &p->tensors[TENSOR_X].argument, p->steps,
                               (size_t)p->step_count, &p->tensors[TENSOR_Y].argument, p->gradients,
                               p->gradient_count, text, capacity, NULL);
}

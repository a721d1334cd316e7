/* Checks a backward call, and links each gradient to the places where its tensor is used. */
#include "core/backward/call.h"

static nf_short_text name_of(const nf_chain *chain, const nf_link *link, bool is_gradient)
{
    return nf_name_of(chain, link->step, link->role, is_gradient);
}

static bool is_store(const nf_step *step)
{
    return nf_kind_of(step)->category == NF_CATEGORY_STORE;
}

/* Whether backward reads the tensor in that role. */
static bool is_input(const nf_step *step, int role)
{
    const bool is_running = role == NF_RUNNING_MEAN || role == NF_RUNNING_VAR;
    return step->tensors[role] && !nf_is_kept(step->tensors[role]) && !is_store(step) &&
           !(is_running && nf_kind_of(step)->category == NF_CATEGORY_BATCH_NORM);
}

/* Links ---------------------------------------------------------------------------------------- */

/* Why the link's place can't have its gradient, or NULL. */
static const char *objection_to(const nf_chain *chain, const nf_link *link)
{
    const bool given = link->gradient->mode == NF_GRADIENT_GIVEN;
    const nf_step *step = link->role == NF_ROLE_X ? NULL : &chain->steps[link->step];
    if (step && nf_kind_of(step)->roles[link->role].is_constant)
        return "that is a constant, which has no gradient";
    if (link->role == NF_RUNNING_MEAN || link->role == NF_RUNNING_VAR)
        return "running statistics have no gradient";
    if (link->role == NF_RECORDS)
        return step->flags & NF_USE_STATS ? NULL : "only the records of nf_use_stats have sums";
    if (step && is_store(step))
        return given ? NULL : "a store's gradient is an input, which takes nf_grad_given";
    const int dtype = link->gradient->tensors[NF_GRADIENT_OF]->dtype;
    if (nf_is_dtype(dtype) && !nf_is_floating(dtype))
        return "only a floating tensor has a gradient";
    return given ? "nf_grad_given takes only a store's target or the records of nf_use_stats"
                 : NULL;
}

static nf_status add_link(nf_backward_call *call, const nf_gradient *gradient, int step, int role)
{
    const nf_link link = {gradient, (int16_t)step, (int16_t)role, false, {0}};
    const char *objection = objection_to(&call->chain, &link);
    if (objection)
        return nf_fail(NF_ERROR_INVALID, "it is of %s, but %s",
                       name_of(&call->chain, &link, false).text, objection);
    if (nf_find_link(call, step, role))
        return nf_fail(NF_ERROR_INVALID, "an earlier one is also of %s",
                       name_of(&call->chain, &link, false).text);

    call->links[call->link_count++] = link;
    if (gradient->mode != NF_GRADIENT_GIVEN && step < call->first_wanted)
        call->first_wanted = step;
    return NF_OK;
}

static nf_status check_shape(const nf_chain *chain, const nf_link *link)
{
    const nf_tensor *tensor = link->gradient->tensors[NF_GRADIENT_TENSOR];
    const nf_status status = nf_check_shape(tensor);
    if (status != NF_OK)
        return nf_named(name_of(chain, link, true).text, status);

    nf_shape shape = nf_shape_of(link->gradient->tensors[NF_GRADIENT_OF]);
    if (link->role == NF_RECORDS)
        shape.size[shape.rank - 1] = NF_SUMS_FLOATS;
    if (nf_has_shape(&shape, tensor->rank, tensor->shape))
        return NF_OK;
    return nf_fail(NF_ERROR_INVALID, "%s has shape %s; it must be %s, %s",
                   name_of(chain, link, true).text, nf_sizes_text(tensor->rank, tensor->shape).text,
                   nf_sizes_text(shape.rank, shape.size).text,
                   link->role == NF_RECORDS ? "two sums for each group" : "its tensor's");
}

static nf_status link_gradient(nf_backward_call *call, const nf_gradient *gradient)
{
    if (gradient->mode < NF_GRADIENT_WRITTEN || gradient->mode > NF_GRADIENT_GIVEN ||
        gradient->flags | gradient->reserved[0] | gradient->reserved[1])
        return nf_fail(NF_ERROR_INVALID,
                       "it must come from nf_grad, nf_grad_accumulate or nf_grad_given");
    const nf_tensor *of = gradient->tensors[NF_GRADIENT_OF];
    if (!gradient->tensors[NF_GRADIENT_TENSOR])
        return NF_OK;
    if (!of)
        return nf_fail(NF_ERROR_INVALID, "`of` is NULL");
    if (nf_is_kept(of))
        return nf_fail(NF_ERROR_INVALID, "`of` is a kept value; only tensors have gradients");

    const nf_chain *chain = &call->chain;
    const int first = call->link_count;
    if (of == chain->x)
        NF_TRY(add_link(call, gradient, -1, NF_ROLE_X));
    for (int i = 0; i < chain->count; i++) {
        for (int role = 0; role < NF_STEP_TENSORS; role++) {
            if (chain->steps[i].tensors[role] == of)
                NF_TRY(add_link(call, gradient, i, role));
        }
    }
    if (call->link_count == first)
        return nf_fail(NF_ERROR_INVALID, "`of` is not the pointer passed as x, nor one that a step "
                                         "was given; a copy of the struct does not count");

    for (nf_link *link = &call->links[first]; link < &call->links[call->link_count]; link++) {
        NF_TRY(check_shape(chain, link));
        const bool adds_sums =
            link->role == NF_RECORDS && gradient->mode == NF_GRADIENT_ACCUMULATED;
        link->is_staged =
            gradient->mode != NF_GRADIENT_GIVEN && (call->link_count > first + 1 || adds_sums);
    }
    return NF_OK;
}

nf_status nf_link_gradients(nf_backward_call *call)
{
    call->link_count = 0;
    call->first_wanted = call->chain.count;
    for (size_t i = 0; i < call->gradient_count; i++) {
        const nf_status status = link_gradient(call, &call->gradients[i]);
        if (status != NF_OK)
            return nf_fail(status, "gradient %zu: %s", i, nf_last_error());
    }
    return NF_OK;
}

/* Steps ---------------------------------------------------------------------------------------- */

static nf_status check_differentiable(const nf_backward_call *call, int index)
{
    const nf_step *step = &call->chain.steps[index];
    const bool of_records = step->kind == NF_STEP_MERGE_STATS || step->flags & NF_ONLY_STATS;
    const bool blocks = step->kind == NF_STEP_CONV_TRANSPOSE2D || step->kind == NF_STEP_ARGMAX ||
                        step->kind == NF_STEP_ARGMIN;
    if (!of_records && nf_kind_of(step)->category != NF_CATEGORY_QUANTIZE &&
        (!blocks || index < call->first_wanted))
        return NF_OK;
    return nf_fail(NF_ERROR_UNSUPPORTED, "step %d (%s): %s has no backward", index,
                   nf_kind_of(step)->name, step->flags & NF_ONLY_STATS ? "nf_compute_stats" : "it");
}

static bool begin_together(const nf_tensor *a, const nf_tensor *b)
{
    if (a->memory == NF_MEMORY_OPENCL || b->memory == NF_MEMORY_OPENCL)
        return a->data == b->data && a->offset == b->offset;
    return (uintptr_t)a->data + a->offset == (uintptr_t)b->data + b->offset;
}

/* A target's memory may be gone by now, so this only compares where the two begin. */
static bool overwrote(const nf_tensor *target, const nf_tensor *input)
{
    return target == input ||
           (begin_together(target, input) && nf_elements(target) > 0 && nf_elements(input) > 0);
}

static nf_status check_store(const nf_use_list *inputs, int index)
{
    const nf_chain *chain = inputs->chain;
    const nf_tensor *target = chain->steps[index].tensors[NF_OPERAND];
    if (nf_dtype_size((nf_dtype)target->dtype) == 0)
        return nf_fail(NF_ERROR_INVALID, "%s has dtype %d, which is no nf_dtype",
                       nf_name_of(chain, index, NF_OPERAND, false).text, target->dtype);

    for (const nf_use *use = inputs->entries; use < &inputs->entries[inputs->count]; use++) {
        if (use->tensor->data && overwrote(target, use->tensor))
            return nf_fail(NF_ERROR_INVALID,
                           "step %d (store) overwrote %s, which backward needs; after an in-place "
                           "store, pass the stored tensor as x, with the steps after it",
                           index, nf_name_of(chain, use->step, use->role, false).text);
    }
    return NF_OK;
}

/* Memory --------------------------------------------------------------------------------------- */

/* Then one pointwise pass reads x for the last time, and writes its gradient. */
static bool may_overwrite_x(const nf_chain *chain)
{
    bool may = chain->count > 0 && chain->steps[chain->count - 1].kind == NF_STEP_CROSS_ENTROPY;
    for (int i = 0; may && i < chain->count - 1; i++) {
        const nf_category category = nf_kind_of(&chain->steps[i])->category;
        may = category <= NF_CATEGORY_SCALAR || category == NF_CATEGORY_ROUND;
    }
    return may;
}

static void list_inputs(nf_use_list *list)
{
    const nf_chain *chain = list->chain;
    nf_add_use(list, chain->x, -1, NF_ROLE_X, may_overwrite_x(chain) ? NF_USE_ELEMENTWISE : 0);
    for (int i = 0; i < chain->count; i++) {
        for (int role = 0; role < NF_STEP_TENSORS; role++) {
            if (is_input(&chain->steps[i], role))
                nf_add_use(list, chain->steps[i].tensors[role], i, role,
                           role == NF_RECORDS && !nf_winners_of(&chain->steps[i]) ? NF_USE_RECORDS
                                                                                  : 0);
        }
    }
}

static void list_gradients(const nf_backward_call *call, nf_use_list *list)
{
    nf_add_use(list, call->chain.y, call->chain.count, NF_ROLE_DY, NF_USE_ELEMENTWISE);
    for (int i = 0; i < call->link_count; i++) {
        const nf_link *link = &call->links[i];
        const bool given = link->gradient->mode == NF_GRADIENT_GIVEN;
        if (!given && i > 0 && link[-1].gradient == link->gradient)
            continue;

        unsigned mode = NF_USE_GRADIENT | (given ? 0 : NF_USE_WRITTEN);
        if (link->role == NF_RECORDS)
            mode |= NF_USE_RECORDS;
        else if (given || link->role == NF_ROLE_X)
            mode |= NF_USE_ELEMENTWISE;
        nf_add_use(list, link->gradient->tensors[NF_GRADIENT_TENSOR], link->step, link->role, mode);
    }
}

nf_status nf_check_backward(const nf_stream *stream, const nf_tensor *x, const nf_step *steps,
                            size_t count, const nf_tensor *dy, const nf_gradient *gradients,
                            size_t gradient_count, const nf_tensor *scratch, nf_backward_call *call)
{
    nf_chain *chain = &call->chain;
    NF_TRY(nf_check_chain(x, steps, count, chain));
    NF_TRY(nf_check_output(chain, "dy", dy));
    if (gradient_count > 0 && !gradients)
        return nf_fail(NF_ERROR_INVALID, "gradients is NULL, but gradient_count is %zu",
                       gradient_count);

    nf_use_list list;
    list.chain = chain;
    list.count = 0;
    list_inputs(&list);
    for (int i = 0; i < chain->count; i++) {
        if (is_store(&steps[i]))
            NF_TRY(check_store(&list, i));
    }

    call->gradients = gradients;
    call->gradient_count = gradient_count;
    NF_TRY(nf_link_gradients(call));
    for (int i = 0; i < chain->count; i++)
        NF_TRY(check_differentiable(call, i));

    list_gradients(call, &list);
    NF_TRY(nf_check_uses(stream, &list, scratch));
    call->is_expanded = chain->composites != 0;
    if (call->is_expanded)
        call->given = *chain;
    return NF_OK;
}

#include "harness/gradients.h"

static buffer *add_gradient(trial *t, buffer *of, const gradient_spec *wanted, gradient_mode mode)
{
    tensor_spec spec = {.shape = of->spec.shape,
                        .dtype = wanted->dtype ? wanted->dtype : of->spec.dtype,
                        .layout = wanted->layout,
                        .name = wanted->name};
    if (of->holds_records && of != t->x) {
        spec.shape.size[spec.shape.rank - 1] = 2;
        spec.layout = (layout){"01234567", .shift = wanted->layout.shift};
        spec.dtype = NF_F32;
    } else if (!spec.layout.order[0]) {
        memcpy(spec.layout.order, of->spec.layout.order, sizeof spec.layout.order);
    }
    char label[sizeof of->label + 2];
    snprintf(label, sizeof label, "d_%s", of->label);
    buffer *b = trial_add_buffer(t, spec, label, false);
    b->is_read |= mode != GRADIENT_WRITTEN;
    b->is_written |= mode != GRADIENT_GIVEN;
    b->accumulates = mode == GRADIENT_ADDED;
    b->nan_is_infinity = t->c->nan_is_infinity;
    t->gradients[t->gradient_count++] = (mode == GRADIENT_GIVEN   ? nf_grad_given
                                         : mode == GRADIENT_ADDED ? nf_grad_accumulate
                                                                  : nf_grad)(&of->view, &b->view);
    return b;
}

/* A tensor of several steps has one gradient, as its first use describes it. */
static buffer *gradient_of_input(trial *t, buffer *input)
{
    const gradient_spec *wanted = &input->spec.gradient;
    if (!input->gradient && wanted->mode != GRADIENT_NONE && REF_IS_FLOATING(input->spec.dtype))
        input->gradient =
            add_gradient(t, input, wanted, wanted->mode ? wanted->mode : GRADIENT_WRITTEN);
    return input->gradient;
}

static buffer *gradient_in_slot(trial *t, size_t index, enum ref_slot slot)
{
    const case_step *step = &t->c->steps[index];
    const gradient_spec *wanted = &step->tensors[slot].gradient;
    buffer *of = t->tensors[index][slot];
    if (!of || ref_role_of(&step->step, slot).is_constant || !REF_IS_FLOATING(of->spec.dtype))
        return NULL;
    if (step->step.op == REF_STORE)
        return wanted->mode == GRADIENT_NONE ? NULL : add_gradient(t, of, wanted, GRADIENT_GIVEN);
    if (slot == REF_RECORDS && (step->step.stats != REF_USE_STATS || !wanted->mode))
        return NULL;
    return gradient_of_input(t, of);
}

void plan_gradients(trial *t)
{
    gradient_of_input(t, t->x);
    for (size_t i = 0; i < t->count; i++)
        for (int slot = 0; slot < REF_SLOTS; slot++)
            t->tensor_gradients[i][slot] = gradient_in_slot(t, i, slot);
}

void supply_records(buffer *records)
{
    ref_array *saved = &records->want;
    for (int64_t i = 0; i < ref_count(&saved->shape); i += 4)
        saved->value[i + 2] = saved->value[i + 1] - ref_round(saved->value[i + 1], NF_F32);
    buffer_write_image(records, saved->value);
}

static void pull_back_step(trial *t, ref_program *program, size_t index, const ref_array *input,
                           ref_array *g)
{
    ref_step step = t->c->steps[index].step;
    step.sums_given = t->c->steps[index].records.gradient.mode == GRADIENT_GIVEN;
    ref_array *arrays[REF_SLOTS] = {0}, *gradients[REF_SLOTS] = {0}, given = {0};
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        buffer *tensor = t->tensors[index][slot], *gradient = t->tensor_gradients[index][slot];
        arrays[slot] = tensor ? &tensor->before : NULL;
        if (gradient && (step.op == REF_STORE || (slot == REF_RECORDS && step.sums_given))) {
            given = ref_gradient_terms(&gradient->before);
            gradients[slot] = &given;
        } else if (gradient) {
            gradients[slot] = &gradient->want;
        }
    }
    ref_program_pull_back(program, &step, arrays, gradients, input, g);
    ref_free(&given);
}

void predict_gradients(trial *t, ref_program *program, const ref_array *inputs)
{
    for (int i = 0; i < t->buffer_count; i++) {
        buffer *b = t->buffers[i];
        if (b->is_written)
            b->want = b->accumulates ? ref_gradient_terms(&b->before) : ref_zeros(b->spec.shape);
    }
    ref_array g = ref_gradient_terms(&t->y->before);
    for (size_t i = t->count; i-- > 0 && t->c->steps[i].step.op != REF_CONV_TRANSPOSE2D;)
        pull_back_step(t, program, i, &inputs[i], &g);
    t->looseness = looseness_of(&g);
    if (t->x->gradient)
        ref_accumulate(&t->x->gradient->want, &g);
    ref_free(&g);
}

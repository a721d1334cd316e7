/* Fuzzes nf_run: it must fail with nothing written, or give what the float64 reference gives and
 * touch nothing else. */
#include "checks.h"

/* A step that only computes records takes the shapes of its tensors, and not their memory. */
static bool uses_broken_tensor(const call *c, const tensor *y)
{
    bool broken = c->x->is_broken || y->is_broken;
    for (size_t i = 0; i < c->count; i++) {
        for (int slot = 0; slot < REF_SLOTS && c->plain[i].stats != REF_COMPUTE_STATS; slot++)
            broken |= c->tensors[i][slot] && c->tensors[i][slot]->is_broken;
    }
    return broken;
}

/* Applies a step to `v`, and checks what the step itself wrote. Clears *judged once the promise
 * no longer holds. */
static void follow_step(const call *c, ref_program *program, size_t index, ref_array *v,
                        bool *judged)
{
    const ref_step *step = &c->plain[index];
    step_arrays arrays;
    call_load_arrays(c, index, &arrays);

    /* Where NaN or an infinity meets a value that has a bound, either may be right, so they are
     * judged only in the first step. Even there a group's mean may be infinite or NaN. */
    const bool keeps_mean = step->stats != REF_OWN_STATS || step->op == REF_BATCH_NORM_TRAINING;
    const bool is_exact = index == 0 && !keeps_mean;
    *judged = *judged && is_promised(v, is_exact) && arrays.are_promised;
    ref_program_apply(program, step, arrays.slots, v);
    *judged = *judged && is_promised(v, is_exact);

    for (int slot = 0; slot < REF_SLOTS; slot++) {
        const tensor *t = c->tensors[index][slot];
        if (t && step_writes(step, slot))
            call_check_output(c, t, arrays.slots[slot], slot == REF_RECORDS, *judged);
    }
    call_free_arrays(&arrays);
}

static outcome check_results(const call *c, const tensor *y)
{
    bool judged = !c->has_extreme_scalar && !c->arena.has_garbage;
    ref_array v = tensor_before(c->x);
    ref_program program = {0};
    for (size_t i = 0; i < c->count; i++)
        follow_step(c, &program, i, &v, &judged);
    ref_program_free(&program);
    judged = judged && is_promised(&v, true);
    call_check_output(c, y, &v, call_gives_records(c), judged);
    ref_free(&v);
    call_check_rest(c);
    return judged ? RIGHT : UNJUDGED;
}

/* The queries must agree with the run about what is valid, and write to no tensor. */
static nf_status run(call *c, const nf_tensor *y)
{
    const nf_tensor *x = &c->x->view;
    if (!one_in(c->arena.in, 2))
        return nf_run(c->stream, x, c->steps, c->count, y);

    char text[64];
    size_t bytes = 0;
    nf_tensor scratch;
    nf_run_options options = {.size = sizeof options};
    const nf_status explained =
        nf_explain(c->stream, x, c->steps, c->count, y, text, sizeof text, NULL);
    const nf_status measured = nf_scratch_size(c->stream, x, c->steps, c->count, y, &bytes);
    if (arena_scratch(&c->arena, bytes, &scratch))
        options.scratch = &scratch;
    const nf_status status = nf_run_with(c->stream, x, c->steps, c->count, y, &options);
    if (explained != measured || (explained != status && !found_outlier()))
        call_fault(c, "the queries and the run disagree");
    return status;
}

static const tensor *add_y(call *c)
{
    if (call_gives_records(c))
        return arena_tensor(&c->arena, c->result, OUTPUT_RECORDS);
    numbers kind = any_numbers(c->arena.in);
    if (c->count > 0 && REF_IS_QUANTIZER(c->plain[c->count - 1].op) && !c->must_fail)
        kind.dtype = c->plain[c->count - 1].dtype;
    return arena_tensor_of(&c->arena, c->result, OUTPUT, kind);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, size};
    call *c = call_decode(&in);
    const tensor *y = add_y(c);
    c->must_fail |= uses_broken_tensor(c, y);
    call_get_ready(c);
    record_outcome(call_succeeded(c, run(c, &y->view)) ? check_results(c, y) : REFUSED);
    arena_end(&c->arena);
    return 0;
}

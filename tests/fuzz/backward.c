/* Fuzzes nf_backward: it must fail with nothing written, or give the float64 reference's gradients
 * and touch nothing else. */
#include "checks.h"

#include <stdlib.h>

typedef enum mode { WRITTEN, ACCUMULATED, GIVEN } mode;

typedef struct gradient {
    const tensor *of, *tensor;
    mode mode;
    ref_array array; /* what is given, or what to expect */
} gradient;

typedef struct request {
    call *call;
    const tensor *dy;
    size_t count;
    gradient gradients[MAX_TENSORS];
    nf_gradient entries[MAX_TENSORS];
    bool judged;
} request;

/* Decoding ------------------------------------------------------------------------------------- */

static gradient *gradient_of(request *r, const tensor *of)
{
    for (size_t i = 0; i < r->count; i++) {
        if (r->gradients[i].of == of)
            return &r->gradients[i];
    }
    return NULL;
}

static void add_gradient(request *r, const tensor *of, mode how, bool is_sums)
{
    static nf_gradient (*const make[])(const nf_tensor *, const nf_tensor *) = {
        [WRITTEN] = nf_grad, [ACCUMULATED] = nf_grad_accumulate, [GIVEN] = nf_grad_given};
    arena *a = &r->call->arena;
    if (a->tensor_count == MAX_TENSORS || gradient_of(r, of) || !REF_IS_FLOATING(of->view.dtype))
        return;
    ref_shape shape = of->shape;
    if (is_sums && shape.rank > 0)
        shape.size[shape.rank - 1] = shape.size[shape.rank - 1] > 1 ? 2 : 1;
    const content use = is_sums          ? SUMS
                        : how == WRITTEN ? OUTPUT
                        : how == GIVEN   ? ANY_VALUES
                                         : TOTALS;
    const tensor *t = arena_tensor(a, shape, use);
    r->call->must_fail |= t->is_broken;
    r->gradients[r->count] = (gradient){.of = of, .tensor = t, .mode = how};
    r->entries[r->count++] = make[how](&of->view, &t->view);
}

static void decode_gradients(request *r)
{
    const call *c = r->call;
    input *in = c->arena.in;
    if (!one_in(in, 4))
        add_gradient(r, c->x, one_in(in, 4) ? ACCUMULATED : WRITTEN, false);
    for (size_t i = 0; i < c->count; i++) {
        tensor *const *tensors = c->tensors[i];
        for (int slot = REF_OPERAND; slot <= REF_BIAS; slot++) {
            const mode usual = one_in(in, 4) ? ACCUMULATED : WRITTEN;
            if (tensors[slot] && !ref_role_of(&c->plain[i], slot).is_constant && !one_in(in, 4))
                add_gradient(r, tensors[slot], c->plain[i].op == REF_STORE ? GIVEN : usual, false);
        }
        if (tensors[REF_RECORDS] && c->plain[i].stats == REF_USE_STATS && one_in(in, 2))
            add_gradient(r, tensors[REF_RECORDS], one_in(in, 2) ? GIVEN : WRITTEN, true);
    }
}

/* Mistakes in the list itself, which must all be refused. */
static void spoil_entry(request *r)
{
    static const nf_tensor stranger;
    input *in = r->call->arena.in;
    const int index = below(in, (int)r->count), fault = below(in, 4);
    const gradient *g = &r->gradients[index];
    if (fault == 0)
        r->entries[index] = nf_grad(one_in(in, 2) ? &stranger : NULL, &g->tensor->view);
    else if (fault == 1)
        r->entries[index].mode = one_in(in, 2) ? -1 : INT32_MAX;
    else if (fault == 2)
        r->entries[index].reserved[below(in, 2)] = 1;
    else
        r->entries[r->count++] = r->entries[index];
    r->call->must_fail = true;
}

/* Checking ------------------------------------------------------------------------------------- */

/* One pointer as both a store's target or a statistic and something else has no one gradient. */
static bool has_two_roles(const call *c, size_t index, enum ref_slot slot)
{
    const tensor *t = c->tensors[index][slot];
    if (slot <= REF_BIAS && c->plain[index].op != REF_STORE)
        return false;
    int uses = t == c->x;
    for (size_t i = 0; i < c->count; i++) {
        for (int other = 0; other < REF_SLOTS; other++)
            uses += c->tensors[i][other] == t;
    }
    return uses > 1;
}

/* Decides what may be expected, and has nf_run write the records and indices that backward will
 * read. */
static void survey(request *r)
{
    call *c = r->call;
    bool saves = false;
    r->judged = !c->has_extreme_scalar && !c->arena.has_garbage && !call_gives_records(c);
    for (size_t i = 0; i < c->count; i++) {
        saves |= c->plain[i].stats == REF_SAVE_STATS ||
                 (REF_IS_EXTREME(c->plain[i].op) && c->tensors[i][REF_INDICES]);
        for (int slot = 0; slot < REF_SLOTS; slot++) {
            const tensor *t = c->tensors[i][slot];
            r->judged &= !t || !(t->is_broken || has_two_roles(c, i, slot));
        }
    }
    if (!saves)
        return;
    nf_tensor y;
    float *values = ref_alloc(ref_count(&c->result), sizeof *values);
    nf_tensor_wrap(NF_MEMORY_HOST, 0, values, NF_F32, c->result.rank, c->result.size, NULL, &y);
    r->judged &=
        !c->arena.may_fail && nf_run(c->stream, &c->x->view, c->steps, c->count, &y) == NF_OK;
    free(values);
}

static bool blocks_gradient(ref_op op)
{
    return op == REF_CONV_TRANSPOSE2D || !REF_HAS_BACKWARD(op);
}

static bool may_be_unsupported(const call *c)
{
    bool found_one = call_gives_records(c);
    for (size_t i = 0; i < c->count; i++)
        found_one |= blocks_gradient(c->plain[i].op);
    return found_one;
}

static ref_array terms_of(request *r, const tensor *t)
{
    ref_array before = tensor_before(t), terms = ref_gradient_terms(&before);
    r->judged &= is_promised(&before, false);
    ref_free(&before);
    return terms;
}

static void pull_back(request *r, ref_program *program, size_t index, const ref_array *value,
                      ref_array *g)
{
    ref_step step = r->call->plain[index];
    ref_array *gradients[REF_SLOTS] = {0};
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        gradient *named = gradient_of(r, r->call->tensors[index][slot]);
        gradients[slot] = named ? &named->array : NULL;
        step.sums_given |= named && slot == REF_RECORDS && named->mode == GIVEN;
    }
    step_arrays arrays;
    call_load_arrays(r->call, index, &arrays);
    ref_program_pull_back(program, &step, arrays.slots, gradients, value, g);
    call_free_arrays(&arrays);
    r->judged &= is_promised(g, false);
}

static void predict(request *r)
{
    const call *c = r->call;
    ref_array values[NF_MAX_STEPS + 1] = {tensor_before(c->x)};
    ref_program program = {0};
    r->judged &= is_promised(&values[0], false);
    for (size_t i = 0; i < c->count; i++) {
        step_arrays arrays;
        call_load_arrays(c, i, &arrays);
        values[i + 1] = ref_copy(&values[i]);
        ref_program_apply(&program, &c->plain[i], arrays.slots, &values[i + 1]);
        r->judged &= arrays.are_promised && is_promised(&values[i + 1], false);
        call_free_arrays(&arrays);
    }

    ref_array g = terms_of(r, r->dy);
    size_t left = c->count;
    for (; left > 0 && (!blocks_gradient(c->plain[left - 1].op) || program.is_dropped); left--)
        pull_back(r, &program, left - 1, &values[left - 1], &g);
    ref_program_free(&program);
    gradient *of_x = gradient_of(r, c->x);
    if (of_x && left > 0)
        call_fault(c, "a gradient through a step without one was accepted");
    if (of_x)
        ref_accumulate(&of_x->array, &g);
    ref_free(&g);
    for (size_t i = 0; i <= c->count; i++)
        ref_free(&values[i]);
}

static outcome check_gradients(request *r)
{
    for (gradient *g = r->gradients; g < r->gradients + r->count; g++)
        g->array = g->mode == WRITTEN ? ref_zeros(g->tensor->shape) : terms_of(r, g->tensor);
    if (r->judged)
        predict(r);
    for (gradient *g = r->gradients; g < r->gradients + r->count; g++) {
        r->judged = r->judged && is_promised(&g->array, false);
        if (g->mode != GIVEN)
            call_check_output(r->call, g->tensor, &g->array, false, r->judged);
        ref_free(&g->array);
    }
    call_check_rest(r->call);
    return r->judged ? RIGHT : UNJUDGED;
}

/* The queries must agree with the call about what is valid, and write to no tensor. */
static nf_status run_backward(const request *r)
{
    call *c = r->call;
#define ARGUMENTS c->stream, &c->x->view, c->steps, c->count, &r->dy->view, r->entries, r->count
    if (!one_in(c->arena.in, 2))
        return nf_backward(ARGUMENTS);

    char text[64];
    size_t bytes = 0;
    nf_tensor scratch;
    nf_run_options options = {.size = sizeof options};
    const nf_status explained = nf_backward_explain(ARGUMENTS, text, sizeof text, NULL);
    const nf_status measured = nf_backward_scratch_size(ARGUMENTS, &bytes);
    if (arena_scratch(&c->arena, bytes, &scratch))
        options.scratch = &scratch;
    const nf_status status = nf_backward_with(ARGUMENTS, &options);
    if (explained != measured || (explained != status && !found_outlier()))
        call_fault(c, "the queries and the call disagree");
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, size};
    call *c = call_decode(&in);
    request r = {.call = c, .dy = arena_tensor(&c->arena, c->result, ANY_VALUES)};
    c->must_fail |= c->x->is_broken || r.dy->is_broken;
    survey(&r);
    decode_gradients(&r);
    if (r.count > 0 && one_in(&in, 64))
        spoil_entry(&r);
    c->arena.may_fail |= may_be_unsupported(c);

    call_get_ready(c);
    record_outcome(call_succeeded(c, run_backward(&r)) ? check_gradients(&r) : REFUSED);
    arena_end(&c->arena);
    return 0;
}

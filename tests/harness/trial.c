#include "harness/trial.h"

#include "harness/defaults.h"
#include "harness/gradients.h"

void draft_begin(draft *d, const test_case *from)
{
    d->c = *from;
    d->c.steps = d->steps;
    d->step_count = 0;
    d->steps[0].step.op = REF_END;
    for (const case_step *step = from->steps; step && step->step.op != REF_END; step++)
        draft_add(d, *step);
}

void draft_add(draft *d, case_step step)
{
    d->steps[d->step_count++] = step;
    d->steps[d->step_count].step.op = REF_END;
}

void draft_prepend(draft *d, case_step step)
{
    memmove(d->steps + 1, d->steps, (size_t)++d->step_count * sizeof step);
    d->steps[0] = step;
}

/* Planning ------------------------------------------------------------------------------------- */

static void make_records_plausible(ref_array *records)
{
    for (int64_t i = 0; i < ref_count(&records->shape); i += 4) {
        double *record = records->value + i;
        record[0] = 5 + floor(20 * fabs(record[0]));
        record[2] *= 0x1p-27 * record[1];
        record[3] = record[0] * (0.5 + fabs(record[3]));
    }
}

buffer *trial_add_buffer(trial *t, tensor_spec spec, const char *label, bool holds_records)
{
    for (int i = 0; spec.name && i < t->buffer_count; i++)
        if (t->buffers[i]->spec.name == spec.name)
            return t->buffers[i];
    if (holds_records) {
        spec.dtype = NF_F32;
        spec.edit = spec.edit ? spec.edit : make_records_plausible;
    } else if (!spec.layout.order[0] && spec.shape.rank == t->c->x.shape.rank) {
        memcpy(spec.layout.order, t->c->x.layout.order, sizeof spec.layout.order);
    }
    if (!spec.dtype)
        spec.dtype = t->c->dtype ? t->c->dtype : NF_F32;
    set_default_data(&spec, 0.4, 1.3);

    buffer *b = t->buffers[t->buffer_count++] = ref_alloc(1, sizeof *b);
    snprintf(b->label, sizeof b->label, "%.*s", (int)sizeof b->label - 1, label);
    b->spec = spec;
    b->holds_records = holds_records;
    buffer_lay_out(b, !target.no_guards && t->c->fence == NO_FENCE);
    return b;
}

static bool writes_slot(const ref_step *step, enum ref_slot slot)
{
    bool moves = step->op == REF_BATCH_NORM_TRAINING && step->stats != REF_COMPUTE_STATS &&
                 (slot == REF_RUNNING_MEAN || slot == REF_RUNNING_VAR);
    return moves || ref_role_of(step, slot).is_output;
}

static buffer *plan_tensor(trial *t, const case_step *from, enum ref_slot slot,
                           const ref_shape *value)
{
    static const char *const slot_names[] = {"operand", "bias",    "mean",
                                             "var",     "records", "indices"};
    const ref_step *step = &from->step;
    tensor_spec spec = settle_spec(from, slot, value);
    if (step->op == REF_STORE && t->c->backward)
        spec.name = 0; /* backward needs the inputs that an in-place store would overwrite */

    char label[32];
    snprintf(label, sizeof label, "%s%d", slot_names[slot], (int)t->count);
    buffer *b = trial_add_buffer(t, spec, label, slot == REF_RECORDS);
    b->is_read |= !ref_role_of(step, slot).is_output;
    b->is_written |= writes_slot(step, slot) && !t->c->backward;
    return b;
}

/* `kept` has the shapes of the kept values. */
static void plan_step(trial *t, const case_step *from, ref_shape *value, ref_shape *kept)
{
    const nf_tensor *views[REF_SLOTS] = {0};
    ref_shape result = ref_result_shape(&from->step, value);
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        const int number = slot <= REF_BIAS ? from->step.kept[slot] - 1 : -1;
        ref_shape *shape = number >= 0 && number < NF_MAX_KEPT ? &kept[number] : NULL;
        if (spec_is_present(&from->tensors[slot])) {
            buffer *b = t->tensors[t->count][slot] = plan_tensor(t, from, slot, value);
            views[slot] = &b->view;
            shape = &b->spec.shape;
        }
        if (!shape)
            continue;
        if (from->step.op == REF_KEEP)
            *shape = *value;
        else if (from->step.op == REF_LOAD)
            result = *shape;
        else if ((from->step.op >= REF_ADD && from->step.op <= REF_MODULATE) ||
                 REF_IS_MASK(from->step.op))
            result = ref_broadcast_shape(&result, shape);
    }
    t->steps[t->count++] = ref_make_step(&from->step, views);
    *value = result;
}

trial *trial_plan(const test_case *c)
{
    trial *t = ref_alloc(1, sizeof *t);
    *t = (trial){.c = c, .context = target.context, .stream = target.stream};
    bool records = c->steps && c->steps[0].step.op == REF_MERGE_STATS;
    t->x = trial_add_buffer(t, c->x, "x", records);
    t->x->is_read = true;

    tensor_spec y = c->y;
    y.shape = c->x.shape;
    ref_shape kept[NF_MAX_KEPT] = {0};
    for (const case_step *step = c->steps; step && step->step.op != REF_END; step++) {
        plan_step(t, step, &y.shape, kept);
        records |= step->step.stats == REF_COMPUTE_STATS;
        if (REF_IS_QUANTIZER(step->step.op) && !c->backward)
            y.dtype = step->step.dtype;
    }
    if (c->backward) {
        y.name = y.gradient.name;
        t->y = trial_add_buffer(t, y, "dy", records);
        t->y->is_read = true;
        plan_gradients(t);
    } else {
        t->y = trial_add_buffer(t, y, "y", records);
        t->y->is_written = true;
    }
    return t;
}

void trial_place(trial *t, const nf_tensor *pool)
{
    size_t used = 0;
    for (int i = 0; i < t->buffer_count; i++) {
        buffer_place(t->buffers[i], pool, used);
        used += (t->buffers[i]->bytes + 255) / 256 * 256;
    }
    require(used <= nf_tensor_bytes(pool));
}

/* Data and the reference ----------------------------------------------------------------------- */

void trial_fill(trial *t)
{
    uint64_t state = t->c->seed;
    for (int i = 0; i < t->buffer_count; i++)
        buffer_fill(t->buffers[i], i, ref_random(&state));
}

static void predict_step(trial *t, ref_program *program, size_t index, ref_array *v)
{
    ref_step step = t->c->steps[index].step;
    ref_array *arrays[REF_SLOTS] = {0};
    for (int slot = 0; slot < REF_SLOTS; slot++) {
        buffer *b = t->tensors[index][slot];
        if (!b)
            continue;
        bool writes = writes_slot(&step, slot);
        if (writes)
            b->want = b->is_read ? ref_copy(&b->before) : ref_zeros(b->spec.shape);
        if (step.op == REF_STORE)
            step.dtype = b->spec.dtype;
        if (step.op == REF_QUANTIZE_DYNAMIC)
            step.scales_dtype = b->spec.dtype;
        arrays[slot] = writes ? &b->want : &b->before;
    }
    ref_program_apply(program, &step, arrays, v);
    if (t->c->backward && step.stats == REF_SAVE_STATS)
        supply_records(t->tensors[index][REF_RECORDS]);
    if (t->c->backward && REF_IS_EXTREME(step.op) && arrays[REF_INDICES])
        buffer_write_image(t->tensors[index][REF_INDICES], arrays[REF_INDICES]->value);
    for (int64_t i = 0, count = ref_count(&v->shape); i < count && !isnan(t->peak); i++)
        if (!(fabs(v->value[i]) <= t->peak))
            t->peak = fabs(v->value[i]);
}

double looseness_of(const ref_array *want)
{
    double size = 0, bound = 0;
    for (int64_t i = 0, count = ref_count(&want->shape); i < count; i++) {
        size += fabs(want->value[i]);
        bound += want->bound[i];
    }
    return bound / size;
}

static void predict_backward(trial *t, ref_array v)
{
    ref_array inputs[NF_MAX_STEPS + 1];
    ref_program program = {0};
    for (size_t i = 0; i < t->count; i++) {
        inputs[i] = ref_copy(&v);
        predict_step(t, &program, i, &v);
    }
    ref_free(&v);
    predict_gradients(t, &program, inputs);
    ref_program_free(&program);
    for (size_t i = 0; i < t->count; i++)
        ref_free(&inputs[i]);
}

void trial_predict(trial *t)
{
    ref_array v = ref_copy(&t->x->before);
    if (t->c->backward) {
        predict_backward(t, v);
        return;
    }
    ref_program program = {0};
    for (size_t i = 0; i < t->count; i++)
        predict_step(t, &program, i, &v);
    ref_program_free(&program);
    t->looseness = looseness_of(&v);
    if (t->c->exact)
        memset(v.bound, 0, (size_t)ref_count(&v.shape) * sizeof *v.bound);
    t->y->want = v;
}

/* Running and checking ------------------------------------------------------------------------- */

nf_status trial_call(const trial *t, const nf_run_options *options)
{
    if (t->c->backward)
        return options ? nf_backward_with(BACKWARD_ARGUMENTS(t), options)
                       : nf_backward(BACKWARD_ARGUMENTS(t));
    return options ? nf_run_with(RUN_ARGUMENTS(t), options) : nf_run(RUN_ARGUMENTS(t));
}

nf_status trial_prepare(const trial *t)
{
    return t->c->backward ? nf_backward_prepare(BACKWARD_ARGUMENTS(t))
                          : nf_prepare(RUN_ARGUMENTS(t));
}

nf_status trial_scratch_size(const trial *t, size_t *bytes)
{
    return t->c->backward ? nf_backward_scratch_size(BACKWARD_ARGUMENTS(t), bytes)
                          : nf_scratch_size(RUN_ARGUMENTS(t), bytes);
}

nf_status trial_explain(const trial *t, char *text, size_t capacity)
{
    return t->c->backward ? nf_backward_explain(BACKWARD_ARGUMENTS(t), text, capacity, NULL)
                          : nf_explain(RUN_ARGUMENTS(t), text, capacity, NULL);
}

void trial_report(const trial *t, const char *fault)
{
    enum { MAX_TENSORS_SHOWN = 14 };
    static const char *const dtypes[] = {"",    "f32",  "f16", "bf16", "i32",
                                         "i64", "bool", "i8",  "e4m3", "e5m2"};
    char chain[1024] = "", tensors[1024] = "", kernels[EXPLAIN_TEXT] = "";
    for (size_t i = 0; i < t->count; i++)
        append(chain, sizeof chain, " %s%s", t->c->steps[i].step.gate ? "gate:" : "",
               ref_op_name(t->c->steps[i].step.op));
    for (int i = 0; i < t->buffer_count; i++) {
        const buffer *b = t->buffers[i];
        if (i >= MAX_TENSORS_SHOWN && b != t->y)
            continue;
        append(tensors, sizeof tensors, " %s%s %s", b->label,
               b == t->y && !strchr(b->label, 'y') ? "=y"
               : b->accumulates                    ? "+="
                                                   : "",
               dtypes[b->spec.dtype]);
        append_list(tensors, sizeof tensors, b->view.rank, b->view.shape);
        append(tensors, sizeof tensors, ":");
        append_list(tensors, sizeof tensors, b->view.rank, b->view.strides);
        if (b->spec.layout.shift)
            append(tensors, sizeof tensors, "+%d", b->spec.layout.shift);
    }
    trial_explain(t, kernels, 1000);
    for (char *end = strchr(kernels, '\n'); end; end = strchr(end, '\n'))
        *end = ' ';
    report_failure("%s\n    %s:%s\n   %s\n    %s", fault, t->c->name ? t->c->name : "chain", chain,
                   tensors, kernels);
}

static bool succeeded(const trial *t, nf_status status)
{
    if (status != NF_OK) {
        char fault[FAULT_TEXT];
        snprintf(fault, sizeof fault, "%s: %s", nf_status_name(status), nf_last_error());
        trial_report(t, fault);
    }
    return status == NF_OK;
}

bool trial_load(trial *t)
{
    for (int i = 0; i < t->buffer_count; i++) {
        buffer *b = t->buffers[i];
        if (!b->memory.data && !succeeded(t, buffer_allocate(b, t->context, t->c->fence)))
            return false;
        if (!succeeded(t, buffer_upload(b, t->stream)))
            return false;
    }
    return true;
}

trial *trial_open(const test_case *c)
{
    if (c->is_beyond_llvmpipe && target_is_llvmpipe())
        end_skipped("it needs larger blocks or longer loops than llvmpipe has");
    trial *t = trial_plan(c);
    trial_fill(t);
    trial_predict(t);
    trial_load(t);
    return t;
}

static bool check_buffers(trial *t, bool ran)
{
    char fault[FAULT_TEXT];
    for (int i = 0; i < t->buffer_count; i++) {
        if (!buffer_check(t->buffers[i], t->stream, ran && t->buffers[i]->is_written, fault)) {
            trial_report(t, fault);
            return false;
        }
    }
    return true;
}

void trial_check_untouched(trial *t)
{
    check_buffers(t, false);
}

/* What the case itself states, and what the queries say. Returns NULL if all of it holds. */
static const char *check_claims(const trial *t)
{
    const numbers *expect = &t->c->expect;
    const ref_shape *want = &t->y->want.shape;
    for (int64_t i = 0; expect->count && i < ref_count(want); i++) {
        double got = ref_read(t->y->result, t->y->spec.dtype, i);
        double stated = expect->values[i % expect->count];
        if (!(got == stated || fabs(got - stated) <= 2e-6 || (isnan(got) && isnan(stated))))
            return "y is not what the case states";
    }
    ref_shape shape = {0};
    if (nf_output_shape(&t->x->view, t->steps, t->count, &shape.rank, shape.size) != NF_OK ||
        shape.rank != want->rank ||
        memcmp(shape.size, want->size, (size_t)want->rank * sizeof(int64_t)) != 0)
        return "nf_output_shape disagrees with the reference";
    return NULL;
}

static const char *check_passes(const trial *t)
{
    const int passes = t->c->backward ? t->c->backward_passes : t->c->passes;
    char text[16];
    if (passes &&
        (trial_explain(t, text, sizeof text) != NF_OK || strtol(text, NULL, 10) != passes))
        return "the number of passes is not what the case states";
    return NULL;
}

bool trial_check(trial *t)
{
    if (!check_buffers(t, true))
        return false;
    const char *fault = t->c->backward ? NULL : check_claims(t);
    fault = fault ? fault : check_passes(t);
    if (fault)
        trial_report(t, fault);
    return !fault;
}

bool trial_run(trial *t)
{
    return succeeded(t, trial_call(t, NULL)) && trial_check(t);
}

void trial_close(trial *t)
{
    for (int i = 0; i < t->buffer_count; i++) {
        buffer_free(t->buffers[i], t->context);
        free(t->buffers[i]);
    }
    free(t);
}

trial *trial_open_unpredicted(const test_case *c)
{
    trial *t = trial_plan(c);
    trial_fill(t);
    require(trial_load(t));
    return t;
}

void trial_close_untouched(trial *t)
{
    trial_check_untouched(t);
    trial_close(t);
}

void trial_rerun(trial *t, int cpu_threads, uint64_t digest, const char *fault)
{
    nf_stream *usual = t->stream;
    nf_stream_options options = {.size = sizeof options, .cpu_threads = cpu_threads};
    if (cpu_threads && !succeeded(t, nf_stream_create(t->context, &options, &t->stream)))
        t->stream = usual;
    if (trial_load(t) && trial_run(t) && trial_digest(t) != digest)
        trial_report(t, fault);
    if (t->stream != usual)
        nf_stream_destroy(t->stream);
    t->stream = usual;
}

void check_case(const test_case *c)
{
    /* From here the CPU uses threads, and with them other kernels. */
    enum { THREADED_ELEMENTS = 1 << 15 };
    trial *t = trial_open(c);
    if (trial_run(t) && target.device.backend == NF_BACKEND_CPU &&
        ref_count(&c->x.shape) >= THREADED_ELEMENTS)
        trial_rerun(t, 1, trial_digest(t), "the bits change on one thread");
    trial_close(t);
}

uint64_t trial_digest(const trial *t)
{
    uint64_t digest = 0;
    for (int i = 0; i < t->buffer_count; i++) {
        const buffer *b = t->buffers[i];
        const size_t bytes = b->result ? nf_tensor_bytes(&b->view) : 0;
        for (size_t byte = 0; byte < bytes; byte++)
            digest = (digest ^ ((const unsigned char *)b->result)[byte]) * 0x100000001b3U;
    }
    return digest;
}

bool device_flushes_subnormals(void)
{
    if (target_is_llvmpipe()) /* it lacks CL_FP_DENORM, and flushes in its functions alone */
        return true;
    const test_case c = {.x = {SHAPE(1), .data = NUMBERS(0x1p-120)}, CHAIN(SCALAR(MUL, 0x1p-20f))};
    trial *t = trial_open(&c);
    require(trial_run(t));
    const bool flushes = ref_read(t->y->result, NF_F32, 0) == 0;
    trial_close(t);
    return flushes && target.device.backend == NF_BACKEND_OPENCL;
}

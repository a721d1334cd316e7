/* Poolings (core/windows.h). A thread has one result position, in a few channels or samples, so all
 * of its tile has the same taps. Each tap's tile goes through the steps before the pooling, and the
 * cache serves those that several windows share. */

enum { NF_POOLED = NF_VEC == 1 ? (int)NF_POOLED_SINGLES : (int)NF_TILE };

typedef struct nf_pooler {
    int pooling;
    bool is_transposed;
    nf_place own;
    nf_span spans[NF_POOLED_AXES]; /* its taps, or if transposed its windows */
    int at[NF_POOLED_AXES];        /* which of those comes next */
    float number;                  /* and how many came before */
    float results[NF_POOLED], winners[NF_POOLED];
} nf_pooler;

/* Here an axis is a unit if it is not pooled at all, as D of an image. */
NF_FN nf_windows windows_along(const nf_launch *launch, int axis)
{
    const nf_windows none = {1, 1, 1, 1, 0, 1};
    if (is_unit(NF_AT_K1 + axis))
        return none;
    return launch->of.windows[axis];
}

NF_FN nf_place place_in_windows(const nf_launch *launch)
{
    const nf_windows_shape *shape = &launch->shape.windows;
    const bool in_planes = launch->flags & NF_FLAG_PLANES;
    nf_u32 thread = block_index() * block_size() + thread_index();
    const bool inside = thread < shape->threads;
    nf_place place;
    place.at[NF_AT_R1] = in_planes ? 0 : take(&thread, shape->channels);
    place.at[NF_AT_R0] = take(&thread, shape->width);
    place.at[NF_AT_K2] = take_along(NF_AT_K2, false, &thread, launch->k2);
    place.at[NF_AT_K1] = take_along(NF_AT_K1, false, &thread, launch->k1);
    place.at[NF_AT_R1] += in_planes ? take(&thread, shape->channels) : 0;
    place.at[NF_AT_K0] = thread;
    const nf_u32 start =
        if_stepping(launch, NF_AT_K0, thread) | if_stepping(launch, NF_AT_R1, place.at[NF_AT_R1]);
    place.valid =
        inside ? min((int)(shape->full + (start < shape->rest)), (int)(NF_POOLED / NF_VEC)) : 0;
    return place;
}

/* Gives whether there is anything to visit. */
NF_FN bool start_pooler(const nf_launch *launch, nf_pooler *p)
{
    bool any = true;
    p->pooling = (statistic_of(launch) - NF_STAT_POOL) % NF_TRANSPOSED;
    p->is_transposed = statistic_of(launch) - NF_STAT_POOL >= NF_TRANSPOSED;
    p->own = place_in_windows(launch);
    p->number = 0.0f;
    NF_UNROLL
    for (int axis = 0; axis < NF_POOLED_AXES; axis++) {
        const int position = (int)p->own.at[NF_AT_K1 + axis];
        const nf_span span = p->is_transposed
                                 ? nf_windows_over(windows_along(launch, axis), position)
                                 : nf_taps_of(windows_along(launch, axis), position);
        p->spans[axis].first = span.first, p->spans[axis].count = span.count,
        p->spans[axis].padded = span.padded;
        p->at[axis] = 0;
        any = any && span.count > 0;
    }
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++) {
        p->results[i] = p->pooling <= NF_POOL_WINNER && !p->is_transposed ? -INFINITY : 0.0f;
        p->winners[i] = p->pooling == NF_POOL_POSITIVE_WINNER ? (float)NF_NO_WINNER : 0.0f;
    }
    return any;
}

/* Once it no longer `visits`, its own place. */
NF_FN nf_place visited_place(const nf_launch *launch, const nf_pooler *p, bool visits)
{
    nf_place place = p->own;
    NF_UNROLL
    for (int axis = 0; axis < NF_POOLED_AXES; axis++) {
        const int step = p->is_transposed ? 1 : windows_along(launch, axis).dilation;
        if (visits)
            place.at[NF_AT_K1 + axis] = p->spans[axis].first + p->at[axis] * step;
    }
    return place;
}

/* Gives whether there is another to visit. */
NF_FN bool advance_pooler(nf_pooler *p)
{
    bool carries = true;
    p->number += 1.0f;
    NF_UNROLL
    for (int axis = NF_POOLED_AXES - 1; axis >= 0; axis--) {
        p->at[axis] += carries;
        carries = p->at[axis] == p->spans[axis].count;
        p->at[axis] = carries ? 0 : p->at[axis];
    }
    return !carries;
}

/* What a window's sum is divided by along one axis. */
NF_FN float divisor_along(int pooling, nf_span taps)
{
    return pooling == NF_POOL_MEAN          ? (float)taps.count
           : pooling == NF_POOL_PADDED_MEAN ? (float)taps.padded
                                            : 1.0f;
}

NF_FN void add_tap(nf_pooler *p, const float *v)
{
    if (nf_finds_winners(p->pooling)) {
        NF_UNROLL
        for (int i = 0; i < NF_POOLED; i++)
            p->winners[i] = v[i] > p->results[i] || isnan(v[i]) ? p->number : p->winners[i];
    }
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++)
        p->results[i] =
            p->pooling < NF_POOL_SUM ? max_or_nan(p->results[i], v[i]) : p->results[i] + v[i];
}

/* v is the gradient of the window at `place`. */
NF_FN void add_window(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                      const nf_place *place, const float *v)
{
    int number = 0;
    float divisor = 1.0f;
    bool is_tap = true;
    NF_UNROLL
    for (int axis = 0; axis < NF_POOLED_AXES; axis++) {
        const nf_span taps =
            nf_taps_of(windows_along(launch, axis), (int)place->at[NF_AT_K1 + axis]);
        const int tap =
            nf_tap_at(windows_along(launch, axis), taps, (int)p->own.at[NF_AT_K1 + axis]);
        is_tap = is_tap && tap >= 0;
        number = number * taps.count + tap;
        divisor *= divisor_along(p->pooling, taps);
    }
    if (p->pooling != NF_POOL_MAX) {
        const float share = divide(1.0f, divisor);
        NF_UNROLL
        for (int i = 0; i < NF_POOLED; i++)
            p->results[i] = fma(v[i], share, p->results[i]);
        return;
    }
    const int last = (NF_COMPILED ? (int)NF_STEPS_BEFORE : launch->steps_before) - 1;
    const nf_u32 code = NF_COMPILED ? NF_CODE_BEFORE(NF_STEPS_BEFORE, 1) : launch->steps[last].code;
    const nf_cursor from = cursor_of(launch, buffers, tensor_at(launch, last), place);
    float winners[NF_TILE] = {0};
    whole_tile(NF_OP_LOAD, NF_COMPILED ? NF_CODE_ACCESS(code) : NF_ACCESS_STRIDED,
               NF_CODE_TYPE(code) == NF_TYPE_F32 ? NF_TYPE_F32 : NF_TYPE_BF16, from, 0.0f, 0.0f,
               winners);
    const float own = is_tap ? (float)number : -1.0f;
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++) {
        if (winners[i] == own)
            p->results[i] += v[i];
    }
}

/* A mean's quotient is refined, so that equal values give exactly their value. */
NF_FN void finish_pooler(const nf_pooler *p, float *v)
{
    const bool averages = p->pooling >= NF_POOL_MEAN && !p->is_transposed;
    float divisor = 1.0f;
    NF_UNROLL
    for (int axis = 0; axis < NF_POOLED_AXES; axis++)
        divisor *= divisor_along(p->pooling, p->spans[axis]);
    const float share = divide(1.0f, divisor);
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++) {
        const float rough = p->results[i] * share;
        const float mean =
            isfinite(rough) ? fma(fma(-rough, divisor, p->results[i]), share, rough) : rough;
        v[i] = averages ? mean : nf_finds_winners(p->pooling) ? p->winners[i] : p->results[i];
    }
}

NF_FN void visit(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                 const nf_place *place, const float *v)
{
    if (p->is_transposed)
        add_window(launch, buffers, p, place, v);
    else
        add_tap(p, v);
}

NF_FN void compiled_windows(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                            bool more, float *v)
{
    nf_slots slots;
    nf_held held[NF_CODE_COUNT];
    NF_NO_UNROLL
    for (; more; more = advance_pooler(p)) {
        const nf_place place = visited_place(launch, p, true);
        run_steps(launch, buffers, &place, false, 0, false, &slots, v);
        visit(launch, buffers, p, &place, v);
    }
    finish_pooler(p, v);
    hold_operands(launch, buffers, &p->own, held);
    run_steps(launch, buffers, &p->own, true, held, false, &slots, v);
}

/* The loop goes round once more for the steps after, so that the kernel holds the interpreter once.
 */
NF_FN void interpreted_windows(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                               bool more, float *v)
{
    nf_slots slots;
    int stage = !more;
    NF_NO_UNROLL
    while (stage <= 1) {
        stage = afresh(stage);
        const nf_place place = visited_place(launch, p, stage == 0);
        if (stage == 1)
            finish_pooler(p, v);
        interpret(launch, buffers, &place, stage ? launch->steps_before : 0,
                  stage ? launch->step_count : launch->steps_before, false, false, &slots, v);
        stage = afresh(stage);
        if (stage == 0)
            visit(launch, buffers, p, &place, v);
        stage += stage || !advance_pooler(p);
    }
}

NF_FN void windows(const nf_launch *launch, const nf_buffers *buffers, NF_SHARED float *shared)
{
    nf_pooler p;
    float v[NF_TILE] = {0};
    const bool any = start_pooler(launch, &p);
    if (p.own.valid == 0)
        return;
    p.own.valid = within_depth(p.own.valid);
    NF_IF_KEY (NF_COMPILED)
        compiled_windows(launch, buffers, &p, any, v);
    else
        interpreted_windows(launch, buffers, &p, any, v);
}

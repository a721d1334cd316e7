/* Poolings (core/windows.h). A thread has one result position, in a few channels or samples, so all
 * of its tile has the same taps. Each tap's tile goes through the steps before the pooling, and the
 * cache serves those that several windows share. */

enum {
    NF_POOLED = NF_VEC > 1       ? (int)NF_TILE
                : NF_KNOWS_DEPTH ? NF_LEAST_DEPTH(NF_TRAITS) + NF_DEPTH_SPREAD(NF_TRAITS)
                                 : (int)NF_POOLED_SINGLES,
    NF_KNOWS_WINDOWS = NF_WINDOW_SIZE(NF_TRAITS) != 0,
    NF_HAS_WHOLE_WINDOWS = NF_KNOWS_WINDOWS && NF_WINDOW_PADDING(NF_TRAITS) == 0,
    NF_SAVES_WINNERS = NF_STATISTIC == NF_POOL_STATISTIC(NF_POOL_MAX_AND_WINNER, false),
    NF_IS_TRANSPOSED = NF_STATISTIC - NF_STAT_POOL >= NF_TRANSPOSED,
    /* The most visits along an axis, and in all. If those are few, a kernel of single values has
     * code for each, and their loads are in flight together. */
    NF_VISITS_ALONG = NF_IS_TRANSPOSED
                          ? (NF_WINDOW_SIZE(NF_TRAITS) - 1) / NF_WINDOW_STRIDE(NF_TRAITS) + 1
                          : NF_WINDOW_SIZE(NF_TRAITS),
    NF_VISITS = NF_VISITS_ALONG * (NF_TRAITS & NF_TRAIT_UNIT(NF_AT_K1) ? 1 : NF_VISITS_ALONG) *
                (NF_TRAITS & NF_TRAIT_UNIT(NF_AT_K2) ? 1 : NF_VISITS_ALONG),
    NF_SPELLS_OUT_VISITS = NF_VEC == 1 && !NF_COMPACT && NF_KNOWS_WINDOWS && NF_VISITS <= 9
};

typedef struct nf_pooler {
    int pooling;
    bool is_transposed;
    nf_place own;
    nf_span spans[NF_POOLED_AXES]; /* its taps, or if transposed its windows */
    int at[NF_POOLED_AXES];        /* which of those comes next */
    float number;                  /* and its number, from 1 on */
    float results[NF_POOLED], winners[NF_POOLED];
} nf_pooler;

/* Here an axis is a unit if it is not pooled at all, as D of an image. */
NF_FN nf_windows windows_along(const nf_launch *launch, int axis)
{
    const nf_windows none = {1, 1, 1, 1, 0, 1};
    if (is_unit(NF_AT_K1 + axis))
        return none;
    nf_windows windows = launch->of.windows[axis];
    if (NF_KNOWS_WINDOWS) {
        windows.size = NF_WINDOW_SIZE(NF_TRAITS);
        windows.stride = NF_WINDOW_STRIDE(NF_TRAITS);
        windows.padding = NF_WINDOW_PADDING(NF_TRAITS);
        windows.dilation = 1;
    }
    return windows;
}

NF_FN nf_span taps_along(const nf_launch *launch, int axis, int window)
{
    const nf_windows windows = windows_along(launch, axis);
    if (!NF_HAS_WHOLE_WINDOWS)
        return nf_taps_of(windows, window);
    const nf_span taps = {window * windows.stride, windows.size, windows.size};
    return taps;
}

/* In pairs, each half of a block takes one of a window's two positions. A warp then writes one run
 * of each plane. */
NF_FN nf_u32 thread_in_windows(void)
{
    const nf_u32 thread = thread_index(), middle = block_size() / 2;
    if (!(NF_TRAITS & NF_TRAIT_PAIRS))
        return thread;
    return thread < middle ? 2 * thread : 2 * (thread - middle) + 1;
}

NF_FN nf_place place_in_windows(const nf_launch *launch)
{
    const nf_windows_shape *shape = &launch->shape.windows;
    const bool in_planes = launch->flags & NF_FLAG_PLANES;
    nf_u32 thread = block_index() * block_size() + thread_in_windows();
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
    p->number = 1.0f;
    NF_UNROLL
    for (int axis = 0; axis < NF_POOLED_AXES; axis++) {
        const int position = (int)p->own.at[NF_AT_K1 + axis];
        const nf_span span = p->is_transposed
                                 ? nf_windows_over(windows_along(launch, axis), position)
                                 : taps_along(launch, axis, position);
        p->spans[axis].first = span.first, p->spans[axis].count = span.count,
        p->spans[axis].padded = span.padded;
        p->at[axis] = 0;
        any = any && span.count > 0;
    }
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++) {
        p->results[i] = nf_compares_taps(p->pooling) && !p->is_transposed ? -INFINITY : 0.0f;
        p->winners[i] = 1.0f;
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
            nf_compares_taps(p->pooling) ? max_or_nan(p->results[i], v[i]) : p->results[i] + v[i];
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
        const nf_span taps = taps_along(launch, axis, (int)place->at[NF_AT_K1 + axis]);
        const int tap =
            nf_tap_at(windows_along(launch, axis), taps, (int)p->own.at[NF_AT_K1 + axis]);
        is_tap = is_tap && tap >= 0;
        number = number * taps.count + tap;
        divisor *= divisor_along(p->pooling, taps);
    }
    if (!nf_compares_taps(p->pooling)) {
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
    const float own = is_tap ? (float)(number + 1) : 0.0f;
    NF_UNROLL
    for (int i = 0; i < NF_POOLED; i++) {
        if ((p->pooling == NF_POOL_MAX ? fabs(winners[i]) : winners[i]) == own)
            p->results[i] += v[i];
    }
}

/* A mean's quotient is refined, so that equal values give exactly their value. */
NF_FN void finish_pooler(const nf_pooler *p, bool gives_winners, float *v)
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
        const float winner = p->results[i] <= 0.0f ? -p->winners[i] : p->winners[i];
        v[i] = averages ? mean : gives_winners ? winner : p->results[i];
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

/* Every thread makes all the visits that any can have. One that is past its window's end reads the
 * last place again, and counts for nothing. */
NF_FN void visit_all(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p, float *v)
{
    const bool compares = nf_compares_taps(p->pooling) && !p->is_transposed;
    nf_slots slots;
    NF_UNROLL
    for (int n = 0; n < NF_VISITS; n++) {
        bool counts = true;
        NF_UNROLL
        for (int axis = NF_POOLED_AXES - 1, rest = n; axis >= 0; axis--) {
            const int visits = is_unit(NF_AT_K1 + axis) && axis + 1 < NF_POOLED_AXES
                                   ? 1
                                   : max((int)NF_VISITS_ALONG, 1);
            counts = counts && (rest % visits == 0 || rest % visits < p->spans[axis].count);
            p->at[axis] = rest % visits == 0 ? 0 : min(rest % visits, p->spans[axis].count - 1);
            rest /= visits;
        }
        const nf_place place = visited_place(launch, p, true);
        run_steps(launch, buffers, &place, false, 0, false, &slots, v);
        NF_UNROLL
        for (int i = 0; i < NF_POOLED; i++)
            v[i] = counts ? v[i] : compares ? -INFINITY : 0.0f;
        visit(launch, buffers, p, &place, v);
        p->number += counts ? 1.0f : 0.0f;
    }
}

NF_FN void store_pair(int type, nf_pointer to, float first, float second)
{
    const nf_u32 words[2] = {bits_of_float(first), bits_of_float(second)};
    if (type == NF_TYPE_F32) {
        store_words(to, 2, words);
    } else if (NF_COMPACT) { /* whose buffers may have any alignment */
        store_value(type, to, first);
        store_value(type, to + 2, second);
    } else {
        *(NF_GLOBAL nf_u32 *)to = pack(type, first, second);
    }
}

/* The two threads of a window would read the same values, and each write half of every pair. So
 * each takes both positions in half of the tile. */
NF_FN void unpool_pairs(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p, bool any,
                        float *v)
{
    enum { HALF = NF_POOLED / 2 };
    const nf_u32 second = p->own.at[NF_AT_R0] & 1, skipped = second * HALF * launch->step;
    p->own.at[NF_AT_R0] -= second;
    p->own.at[NF_AT_K0] += if_stepping(launch, NF_AT_K0, skipped);
    p->own.at[NF_AT_R1] += if_stepping(launch, NF_AT_R1, skipped);
    p->own.valid = HALF - (second & (p->own.valid < NF_POOLED));
    const nf_cursor y = cursor_of(launch, buffers, tensor_of_y(launch), &p->own);
    float firsts[NF_POOLED] = {0};
    if (any) {
        nf_slots slots;
        const nf_place window = visited_place(launch, p, true);
        run_steps(launch, buffers, &window, false, 0, false, &slots, v);
        add_window(launch, buffers, p, &window, v);
        NF_UNROLL
        for (int i = 0; i < HALF; i++)
            firsts[i] = p->results[i], p->results[i] = 0.0f;
        p->own.at[NF_AT_R0]++;
        add_window(launch, buffers, p, &window, v);
    }
    NF_UNROLL
    for (int i = 0; i < HALF; i++) {
        if (i < y.valid)
            store_pair(type_of_y(launch), y.base + i * y.delta, firsts[i], p->results[i]);
    }
}

NF_FN void compiled_windows(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                            bool more, float *v)
{
    nf_slots slots;
    nf_held held[NF_CODE_COUNT];
    NF_IF_KEY (NF_SPELLS_OUT_VISITS) {
        if (more)
            visit_all(launch, buffers, p, v);
        more = false;
    }
    NF_NO_UNROLL
    for (; more; more = advance_pooler(p)) {
        const nf_place place = visited_place(launch, p, true);
        run_steps(launch, buffers, &place, false, 0, false, &slots, v);
        visit(launch, buffers, p, &place, v);
    }
    finish_pooler(p, nf_finds_winners(p->pooling), v);
    hold_operands(launch, buffers, &p->own, held);
    NF_IF_KEY (NF_SAVES_WINNERS) {
        run_compiled(launch, buffers, &p->own, NF_STEPS_BEFORE, NF_STEPS_BEFORE + 1, held, false,
                     &slots, v);
        finish_pooler(p, false, v);
    }
    run_compiled(launch, buffers, &p->own, NF_STEPS_BEFORE + NF_SAVES_WINNERS, NF_CODE_COUNT, held,
                 false, &slots, v);
}

/* The loop goes round again for the store of the winners and for the steps after, so that the
 * kernel holds the interpreter once. */
NF_FN void interpreted_windows(const nf_launch *launch, const nf_buffers *buffers, nf_pooler *p,
                               bool more, float *v)
{
    enum { VISITING, SAVING, ENDING };
    const int saves = p->pooling == NF_POOL_MAX_AND_WINNER, after = saves ? SAVING : ENDING;
    nf_slots slots;
    int stage = more ? VISITING : after;
    NF_NO_UNROLL
    while (stage <= ENDING) {
        stage = afresh(stage);
        const nf_place place = visited_place(launch, p, stage == VISITING);
        if (stage != VISITING)
            finish_pooler(p, stage == SAVING || p->pooling == NF_POOL_WINNER, v);
        interpret(launch, buffers, &place,
                  stage == VISITING ? 0 : launch->steps_before + stage - after,
                  stage == ENDING ? launch->step_count : launch->steps_before + stage, false, false,
                  &slots, v);
        stage = afresh(stage);
        if (stage == VISITING)
            visit(launch, buffers, p, &place, v);
        stage = stage != VISITING ? stage + 1 : advance_pooler(p) ? VISITING : after;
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
    NF_IF_KEY (NF_COMPILED && (NF_TRAITS & NF_TRAIT_PAIRS))
        unpool_pairs(launch, buffers, &p, any, v);
    else NF_IF_KEY (NF_COMPILED)
        compiled_windows(launch, buffers, &p, any, v);
    else
        interpreted_windows(launch, buffers, &p, any, v);
}

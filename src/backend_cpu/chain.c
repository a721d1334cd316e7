#include "backend_cpu/chain.h"

#include "backend_cpu/scalar.h"

enum {
    /* Below these lengths, a span for each run costs more than going through a stage. */
    MIN_DENSE_RUN = 128,
    MIN_BROADCAST_RUN = 256,
    MIN_UNREPEATED_RUN = 512,
    WHOLE_BLOCKS = 128, /* values that leave no tail in any instruction set */
    /* A shorter span has too few whole lines for streaming to pay. */
    MIN_STREAMED_BYTES = 8 * NF_CPU_LINE
};

const enum nf_pass_axis nf_cpu_innermost_first[][NF_PASS_AXES] = {
    [NF_GEOMETRY_ROWS] = {NF_R1, NF_R0, NF_K2, NF_K1, NF_K0},
    [NF_GEOMETRY_COLUMNS] = {NF_R1, NF_K2, NF_R0, NF_K1, NF_K0},
};

static void list_axes(const nf_cpu_box *box, nf_cpu_axes *axes)
{
    int count = 0;
    for (int i = 0; i < NF_PASS_AXES; i++) {
        axes->axis[count] = nf_cpu_innermost_first[box->geometry][i];
        count += box->size[axes->axis[count]] > 1;
    }
    axes->count = count;
}

/* Until it is given an axis, the walk is a dense run of one element. */
static void start_walk(nf_cpu_walk *walk, char *origin, nf_dtype dtype)
{
    walk->origin = origin;
    walk->dtype = dtype;
    walk->rank = 1;
    walk->offset = walk->index[0] = 0;
    walk->size[0] = 1;
    walk->stride[0] = element_bytes(dtype);
}

static inline void add_axis(nf_cpu_walk *walk, bool first, int64_t size, int64_t stride)
{
    const int last = walk->rank - 1;
    if (first) {
        walk->size[0] = size;
        walk->stride[0] = stride;
    } else if (stride == walk->size[last] * walk->stride[last]) {
        walk->size[last] *= size;
    } else {
        walk->size[walk->rank] = size;
        walk->stride[walk->rank] = stride;
        walk->index[walk->rank++] = 0;
    }
}

static inline void open_view(nf_cpu_walk *walk, const nf_view *view, const nf_cpu_box *box,
                             const nf_cpu_axes *axes)
{
    const int64_t element = element_bytes(view->dtype);
    int64_t start = 0;
    for (int axis = 0; axis < NF_PASS_AXES; axis++)
        start += box->start[axis] * view->stride[axis];
    start_walk(walk, (char *)view->data + (view->offset + start * element), view->dtype);
    for (int i = 0; i < axes->count; i++)
        add_axis(walk, i == 0, box->size[axes->axis[i]], view->stride[axes->axis[i]] * element);
}

void nf_cpu_walk_open(nf_cpu_walk *walk, const nf_view *view, const nf_cpu_box *box)
{
    nf_cpu_axes axes;
    list_axes(box, &axes);
    open_view(walk, view, box, &axes);
}

static void open_array(nf_cpu_walk *walk, float *array, enum nf_cpu_array kind,
                       const nf_cpu_box *box, const nf_cpu_axes *axes)
{
    int64_t stride = sizeof(float);
    start_walk(walk, (char *)array, NF_F32);
    for (int i = 0; i < axes->count; i++) {
        const int64_t size = box->size[axes->axis[i]];
        const bool repeats = kind == NF_CPU_PER_GROUP && axes->axis[i] >= NF_R0;
        add_axis(walk, i == 0, size, repeats ? 0 : stride);
        stride *= repeats ? 1 : size;
    }
}

/* Building ------------------------------------------------------------------------------------- */

static bool has_runs(const nf_cpu_walk *walk, int64_t stride, int64_t length)
{
    return walk->stride[0] == stride && (walk->rank == 1 || walk->size[0] >= length);
}

static bool has_dense_runs(const nf_cpu_walk *walk, int64_t length)
{
    return has_runs(walk, element_bytes(walk->dtype), length);
}

/* If the view repeats a short pattern, as a per-channel weight does, splits its walk into that
 * pattern and a walk whose runs are the pattern's repetitions. */
static bool find_pattern(nf_cpu_cursor *cursor)
{
    nf_cpu_walk *walk = &cursor->walk;
    int axis = 1;
    int64_t period = walk->size[0];
    while (axis < walk->rank && walk->stride[axis] != 0)
        period *= walk->size[axis++];
    if (axis == walk->rank || period > NF_CPU_MAX_PERIOD)
        return false;
    const int64_t run = period * walk->size[axis];
    if (axis + 1 < walk->rank && run < NF_CPU_STAGED_SPAN)
        return false;

    /* With whole lines in a period, spans read the stage from the start of a line. */
    int64_t lines = period;
    while (lines % (NF_CPU_LINE / sizeof(float)) != 0)
        lines *= 2;
    cursor->period = lines <= NF_CPU_MAX_PERIOD ? lines : period;
    cursor->staged_offset = INT64_MIN;
    cursor->pattern = *walk;
    cursor->pattern.rank = axis + 1;
    walk->rank -= axis;
    for (int i = 0; i < walk->rank; i++) {
        walk->size[i] = walk->size[i + axis];
        walk->stride[i] = walk->stride[i + axis];
    }
    walk->size[0] = run;
    return true;
}

static enum nf_cpu_access choose_access(nf_cpu_cursor *cursor, bool writes)
{
    const nf_cpu_walk *walk = &cursor->walk;
    if (writes)
        return has_dense_runs(walk, MIN_DENSE_RUN) ? NF_CPU_DIRECT : NF_CPU_SCATTERED;
    if (has_runs(walk, 0, walk->size[0] % WHOLE_BLOCKS ? MIN_BROADCAST_RUN : WHOLE_BLOCKS))
        return NF_CPU_BROADCAST;
    if (!has_dense_runs(walk, MIN_UNREPEATED_RUN) && find_pattern(cursor))
        return NF_CPU_PERIODIC;
    return has_dense_runs(walk, MIN_DENSE_RUN) ? NF_CPU_DIRECT : NF_CPU_GATHERED;
}

static nf_cpu_instruction *emit(nf_cpu_chain *chain, int op, int kind, float a, float b)
{
    nf_cpu_instruction *instruction = &chain->program.instructions[chain->program.length++];
    *instruction = (nf_cpu_instruction){.op = op, .kind = kind, .a = a, .b = b};
    return instruction;
}

static nf_cpu_cursor *next_cursor(nf_cpu_chain *chain)
{
    nf_cpu_cursor *cursor = &chain->cursors[chain->cursor_count];
    __asm__("" : "+r"(cursor)); /* or GCC works out its address again for most fields */
    return cursor;
}

/* Spans of whole periods read the same short part of the stage each time, which spares L1. */
static void fit_spans_to(nf_cpu_chain *chain, int64_t period)
{
    int64_t span = period;
    while (span % WHOLE_BLOCKS != 0 || span < NF_CPU_STAGED_SPAN / 2)
        span *= 2;
    chain->longest_span = min_i64(chain->longest_span, span);
}

static void give_stage(nf_cpu_chain *chain, nf_cpu_cursor *cursor)
{
    cursor->stage = chain->stages[chain->stage_count++];
    chain->longest_span = min_i64(chain->longest_span, NF_CPU_STAGED_SPAN);
    if (cursor->access == NF_CPU_PERIODIC)
        fit_spans_to(chain, cursor->period);
    else
        chain->moves = true;
}

static void narrow_row(nf_cpu_chain *chain, const nf_cpu_cursor *cursor)
{
    const nf_cpu_walk *walk = &cursor->walk;
    if (cursor->access > NF_CPU_BROADCAST || walk->rank > 2)
        chain->row = 0;
    else if (walk->rank == 2)
        chain->row = chain->row == 1 || chain->row == walk->size[0] ? walk->size[0] : 0;
}

/* Puts the next cursor, whose walk is open, to use. */
static inline void bind(nf_cpu_chain *chain, nf_cpu_cursor *cursor, int op, float a, bool local)
{
    const nf_cpu_walk *walk = &cursor->walk;
    int kind = (int)walk->dtype;
    chain->cursor_count++;
    cursor->local = local;
    cursor->access = NF_CPU_DIRECT;
    if (walk->rank > 1 || walk->stride[0] != element_bytes(walk->dtype)) {
        cursor->access = choose_access(cursor, op == NF_OP_STORE || op == NF_CPU_OP_STREAM);
        narrow_row(chain, cursor);
        if (cursor->access == NF_CPU_BROADCAST) {
            kind = NF_CPU_SCALAR;
        } else if (cursor->access != NF_CPU_DIRECT) {
            give_stage(chain, cursor);
            kind = NF_F32;
        }
        if (cursor->access == NF_CPU_SCATTERED)
            op = NF_OP_STORE;
    }
    if (op == NF_CPU_OP_STREAM)
        chain->streams[chain->stream_count++] = cursor;
    cursor->instruction = emit(chain, op, kind, a, 0);
}

void nf_cpu_chain_open(nf_cpu_chain *chain, const nf_cpu_kernels *kernels, const nf_cpu_box *box)
{
    chain->kernels = kernels;
    chain->box = *box;
    list_axes(box, &chain->axes);
    chain->position = 0;
    chain->program.length = chain->program.prefetch_count = 0;
    chain->cursor_count = chain->stage_count = chain->stream_count = 0;
    chain->longest_span = INT64_MAX;
    chain->moves = false;
    chain->row = 1;
    chain->execute = NULL;
}

void nf_cpu_chain_add(nf_cpu_chain *chain, int op, const nf_view *view, float a, float b)
{
    if (!view) {
        emit(chain, op, NF_CPU_SCALAR, a, b);
        return;
    }
    nf_cpu_cursor *cursor = next_cursor(chain);
    open_view(&cursor->walk, view, &chain->box, &chain->axes);
    bind(chain, cursor, op, a, false);
}

void nf_cpu_chain_add_array(nf_cpu_chain *chain, int op, float *array, enum nf_cpu_array kind)
{
    nf_cpu_cursor *cursor = next_cursor(chain);
    open_array(&cursor->walk, array, kind, &chain->box, &chain->axes);
    bind(chain, cursor, op, 0, true);
}

void nf_cpu_chain_add_slot(nf_cpu_chain *chain, const nf_pass_step *step)
{
    const int op = step->op == NF_OP_KEEP ? NF_OP_STORE : (int)step->op;
    emit(chain, op, NF_F32, step->a, 0)->data = (char *)chain->slots[step->slot - 1];
    chain->longest_span = min_i64(chain->longest_span, NF_CPU_STAGED_SPAN);
    chain->row = 0;
}

void nf_cpu_chain_add_prefetch(nf_cpu_chain *chain, const nf_view *view, int64_t ahead)
{
    nf_cpu_cursor *cursor = next_cursor(chain);
    nf_cpu_walk_open(&cursor->walk, view, &chain->box);
    if (ahead == 0 || !has_dense_runs(&cursor->walk, MIN_DENSE_RUN))
        return;
    chain->cursor_count++;
    cursor->local = false;
    cursor->access = NF_CPU_DIRECT;
    narrow_row(chain, cursor);
    nf_cpu_prefetch *prefetch = &chain->program.prefetches[chain->program.prefetch_count++];
    *prefetch = (nf_cpu_prefetch){{.kind = (int)view->dtype}, ahead};
    cursor->instruction = &prefetch->array;
}

/* Running -------------------------------------------------------------------------------------- */

static float *stage_pattern(const nf_cpu_chain *chain, nf_cpu_cursor *cursor)
{
    const nf_cpu_walk *walk = &cursor->walk;
    if (cursor->staged_offset != walk->offset) {
        nf_cpu_walk pattern = cursor->pattern;
        pattern.offset = cursor->staged_offset = walk->offset;
        /* A span may start anywhere in the period. */
        chain->kernels->gather(&pattern, cursor->stage,
                               min_i64(walk->size[0], NF_CPU_STAGED_SPAN + cursor->period));
    }
    return cursor->stage + walk->index[0] % cursor->period;
}

/* Points the cursor's instruction at the next `span` elements. */
static void feed(const nf_cpu_chain *chain, nf_cpu_cursor *cursor, int64_t span)
{
    nf_cpu_walk *walk = &cursor->walk;
    nf_cpu_instruction *instruction = cursor->instruction;
    if (cursor->access <= NF_CPU_BROADCAST)
        instruction->data = walk->origin + walk->offset;
    else if (cursor->access == NF_CPU_PERIODIC)
        instruction->data = (char *)stage_pattern(chain, cursor);
    else
        instruction->data = (char *)cursor->stage;
    if (cursor->access == NF_CPU_BROADCAST)
        instruction->b = read_element(instruction->data, walk->dtype);
    if (cursor->access == NF_CPU_GATHERED)
        chain->kernels->gather(walk, cursor->stage, span);
}

static int64_t next_span(const nf_cpu_chain *chain, int64_t count)
{
    int64_t span = count;
    for (int i = 0; i < chain->cursor_count; i++) {
        if (chain->cursors[i].access <= NF_CPU_PERIODIC)
            span = min_i64(span, walk_left(&chain->cursors[i].walk, 0));
    }
    if (span <= chain->longest_span || chain->stream_count == 0)
        return min_i64(span, chain->longest_span);
    /* The cut is free to fall between two of the output's lines. */
    const nf_cpu_walk *output = &chain->streams[chain->stream_count - 1]->walk;
    const int64_t past = (int64_t)((uintptr_t)(output->origin + output->offset) % NF_CPU_LINE);
    return chain->longest_span - past / element_bytes(output->dtype);
}

/* Whether each span is a whole run of the cursor, rather than a part of one. */
static bool takes_runs(const nf_cpu_cursor *cursor, int64_t span)
{
    return span == cursor->walk.size[0] && cursor->walk.rank > 1;
}

/* Gives how many spans make a series within `count` values. */
static int64_t measure_series(const nf_cpu_chain *chain, int64_t span, int64_t count)
{
    if (chain->moves || count < 2 * span)
        return 1;
    for (int i = 0; i < chain->cursor_count; i++) {
        const nf_cpu_cursor *cursor = &chain->cursors[i];
        const nf_cpu_walk *walk = &cursor->walk;
        const bool runs = takes_runs(cursor, span);
        if (cursor->access == NF_CPU_PERIODIC && (runs || span % cursor->period != 0))
            return 1;
        count = min_i64(count, runs ? walk_left(walk, 1) * span : walk_left(walk, 0));
    }
    return count / span;
}

static int64_t step_of(const nf_cpu_cursor *cursor, int64_t span)
{
    return takes_runs(cursor, span) ? cursor->walk.stride[1] : span * cursor->walk.stride[0];
}

static void list_movers(const nf_cpu_chain *chain, int64_t span, nf_cpu_series *series)
{
    int arrays = 0, scalars = 0;
    for (int i = 0; i < chain->cursor_count; i++) {
        const nf_cpu_cursor *cursor = &chain->cursors[i];
        const struct nf_cpu_mover mover = {cursor->instruction, step_of(cursor, span),
                                           cursor->walk.dtype};
        if (mover.step != 0 && cursor->access == NF_CPU_BROADCAST)
            series->scalars[scalars++] = mover;
        else if (mover.step != 0)
            series->arrays[arrays++] = mover;
    }
    series->array_count = arrays;
    series->scalar_count = scalars;
}

static inline void step_in_series(const nf_cpu_series *series)
{
    const struct nf_cpu_mover *m = series->arrays, *end = m + series->array_count;
    for (; m < end; m++)
        m->instruction->data += m->step;
    for (m = series->scalars, end = m + series->scalar_count; m < end; m++) {
        m->instruction->data += m->step;
        m->instruction->b = read_element(m->instruction->data, m->dtype);
    }
}

static void pass_over(const nf_cpu_chain *chain, nf_cpu_cursor *cursor, int64_t span, int64_t spans)
{
    if (cursor->access == NF_CPU_SCATTERED)
        chain->kernels->scatter(&cursor->walk, cursor->stage, span);
    else if (cursor->access == NF_CPU_GATHERED)
        return;
    else if (takes_runs(cursor, span))
        walk_advance(&cursor->walk, 1, spans);
    else
        walk_advance(&cursor->walk, 0, span * spans);
}

/* Streams the whole lines of the last output, and of the others that are aligned like it. Values
 * don't depend on one another, so where the span is cut changes no bits. */
static void execute_streaming(const nf_cpu_chain *chain, int64_t span)
{
    const nf_cpu_cursor *last = chain->streams[chain->stream_count - 1];
    const char *data = last->instruction->data;
    const int64_t size = element_bytes(last->walk.dtype), bytes = span * size;
    if (bytes < MIN_STREAMED_BYTES) {
        chain->execute(&chain->program, 0, span, false);
        return;
    }
    const int64_t head = (int64_t)(-(uintptr_t)data % NF_CPU_LINE);
    const int64_t tail = (bytes - head) % NF_CPU_LINE;
    for (int i = 0; i < chain->stream_count; i++) {
        nf_cpu_instruction *store = chain->streams[i]->instruction;
        const nf_dtype dtype = chain->streams[i]->walk.dtype;
        const bool alike = element_bytes(dtype) == size &&
                           ((uintptr_t)store->data - (uintptr_t)data) % NF_CPU_LINE == 0;
        store->op = alike ? NF_CPU_OP_STREAM : NF_OP_STORE;
        if (tail) /* or the miss on this line would hold up the stores behind it */
            __builtin_prefetch(store->data + (span - 1) * element_bytes(dtype), 1);
    }
    const int64_t begin = head / size, end = span - tail / size;
    if (head)
        chain->execute(&chain->program, 0, begin, false);
    chain->execute(&chain->program, begin, end, true);
    if (tail)
        chain->execute(&chain->program, end, span, false);
}

static inline void execute_span(const nf_cpu_chain *chain, int64_t span)
{
    if (chain->stream_count)
        execute_streaming(chain, span);
    else
        chain->execute(&chain->program, 0, span, false);
}

/* Runs the spans after the first. */
static inline void continue_series(const nf_cpu_chain *chain, const nf_cpu_series *series,
                                   int64_t span, int64_t spans)
{
    for (int64_t i = 1; i < spans; i++) {
        step_in_series(series);
        execute_span(chain, span);
    }
}

/* Points the instructions at the start of a row. That takes no odometer, so the cursors stay. */
static void feed_row(const nf_cpu_chain *chain, int64_t row)
{
    const nf_cpu_cursor *const end = chain->cursors + chain->cursor_count;
    for (const nf_cpu_cursor *cursor = chain->cursors; cursor < end; cursor++) {
        const nf_cpu_walk *walk = &cursor->walk;
        const int64_t step = walk->rank == 2 ? walk->stride[1] : chain->row * walk->stride[0];
        char *data = walk->origin + (cursor->local ? 0 : row * step);
        cursor->instruction->data = data;
        if (cursor->access == NF_CPU_BROADCAST)
            cursor->instruction->b = read_element(data, walk->dtype);
    }
}

static void run_spans(nf_cpu_chain *chain, int64_t position, int64_t count)
{
    nf_cpu_cursor *const cursors = chain->cursors, *const end = cursors + chain->cursor_count;
    for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++) {
        if (position != chain->position)
            walk_seek(&cursor->walk, position);
        if (cursor->local)
            cursor->walk.offset = 0;
    }
    chain->position = position + count;

    while (count > 0) {
        const int64_t span = next_span(chain, count), spans = measure_series(chain, span, count);
        for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++)
            feed(chain, cursor, span);
        execute_span(chain, span);
        if (spans > 1) {
            nf_cpu_series series;
            list_movers(chain, span, &series);
            continue_series(chain, &series, span, spans);
        }
        for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++)
            pass_over(chain, cursor, span, spans);
        count -= span * spans;
    }
}

void nf_cpu_chain_run(nf_cpu_chain *chain, int64_t position, int64_t count)
{
    const int64_t row = chain->row;
    if (!chain->execute) {
        chain->execute = chain->kernels->choose(&chain->program);
        if (row > 1)
            list_movers(chain, row, &chain->rows);
    }
    if (row == 1) {
        feed_row(chain, position);
        execute_span(chain, count);
    } else if (row > 1 && count >= row && position % row == 0 && count % row == 0) {
        feed_row(chain, position / row);
        execute_span(chain, row);
        continue_series(chain, &chain->rows, row, count / row);
    } else {
        run_spans(chain, position, count);
    }
}

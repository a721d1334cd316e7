/* Running a chain, span by span. */
#include "backend_cpu/chain.h"
#include "backend_cpu/rotation.h"

/* A shorter span has too few whole lines for streaming to pay. */
enum { MIN_STREAMED_BYTES = 8 * NF_CPU_LINE };

__attribute__((noinline)) void nf_cpu_map_stage(const nf_cpu_kernels *kernels,
                                                const nf_pass_step *map, float *stage,
                                                int64_t count)
{
    nf_cpu_program program; /* an initializer would clear all its instructions */
    program.length = 3;
    program.prefetch_count = 0;
    nf_cpu_instruction *load = program.instructions, *apply = load + 1;
    *load = (nf_cpu_instruction){NF_OP_LOAD, NF_CPU_SCALAR, .b = 1};
    *apply = (nf_cpu_instruction){(int)map->op, NF_CPU_SCALAR, .a = map->a, .b = map->b};
    nf_cpu_instruction *reader = map->op < NF_OP_FIRST_BINARY ? load : apply;
    reader->kind = NF_F32;
    reader->data = (char *)stage;
    program.instructions[2] = (nf_cpu_instruction){NF_OP_STORE, NF_F32, .data = (char *)stage};
    kernels->execute(&program, 0, count, false);
}

static inline void read_scalar(const nf_cpu_chain *chain, nf_cpu_instruction *instruction,
                               nf_dtype dtype, const nf_pass_step *map)
{
    instruction->b = nf_cpu_read_scalar(chain->kernels, instruction->data, dtype);
    if (map)
        nf_cpu_map_stage(chain->kernels, map, &instruction->b, 1);
}

static float *stage_pattern(const nf_cpu_chain *chain, nf_cpu_cursor *cursor)
{
    const nf_cpu_walk *walk = &cursor->walk;
    if (cursor->staged_offset != walk->offset) {
        nf_cpu_walk pattern = cursor->pattern;
        pattern.offset = cursor->staged_offset = walk->offset;
        /* A span may start anywhere in the period. */
        const int64_t count = min_i64(walk->size[0], NF_CPU_STAGED_SPAN + cursor->period);
        chain->kernels->gather(&pattern, cursor->stage, count);
        if (cursor->map)
            nf_cpu_map_stage(chain->kernels, cursor->map, cursor->stage, count);
    }
    return cursor->stage + walk->index[0] % cursor->period;
}

static int lane_bits(const nf_cpu_chain *chain)
{
    return __builtin_ctz((unsigned)chain->kernels->lanes);
}

/* Stages a value for each vector of as many of `count` values as fit, and says how many do. */
static int64_t stage_vectors(nf_cpu_chain *chain, int64_t count)
{
    const int bits = lane_bits(chain);
    const int64_t most = (int64_t)(NF_CPU_STAGED_SPAN + NF_CPU_MAX_PERIOD) << bits;
    count = count <= most ? count : most - most % chain->grain;
    for (int i = 0; i < chain->cursor_count; i++) {
        nf_cpu_cursor *cursor = &chain->cursors[i];
        if (cursor->access != NF_CPU_BY_VECTOR)
            continue;
        cursor->taken = 0;
        cursor->walk.size[0] >>= bits;
        cursor->walk.index[0] >>= bits;
        chain->kernels->gather(&cursor->walk, cursor->stage, count >> bits);
        cursor->walk.size[0] <<= bits;
        cursor->walk.index[0] <<= bits;
    }
    return count;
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
        read_scalar(chain, instruction, walk->dtype, cursor->map);
    if (cursor->access == NF_CPU_GATHERED)
        chain->kernels->gather(walk, cursor->stage, span);
    else if (cursor->access == NF_CPU_BY_VECTOR)
        instruction->data = (char *)(cursor->stage + cursor->taken);
}

static bool may_cut_at(const nf_cpu_chain *chain, int64_t values)
{
    return !chain->spreads || (values & (chain->kernels->lanes - 1)) == 0;
}

static int64_t next_span(const nf_cpu_chain *chain, int64_t count)
{
    int64_t span = count;
    for (int i = 0; i < chain->cursor_count; i++) {
        if (chain->cursors[i].access <= NF_CPU_PERIODIC)
            span = min_i64(span, walk_left(&chain->cursors[i].walk, 0));
    }
    if (span > chain->longest_span && chain->grain > 1)
        return chain->longest_span - chain->longest_span % chain->grain;
    if (span <= chain->longest_span || chain->stream_count == 0)
        return min_i64(span, chain->longest_span);
    /* The cut is free to fall between two of the output's lines. */
    const nf_cpu_walk *output = &chain->streams[chain->stream_count - 1]->walk;
    const int64_t past = (int64_t)((uintptr_t)(output->origin + output->offset) % NF_CPU_LINE);
    const int64_t cut = chain->longest_span - past / element_bytes(output->dtype);
    return may_cut_at(chain, cut) ? cut : chain->longest_span;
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
        if (cursor->access == NF_CPU_BY_VECTOR)
            continue;
        if (cursor->access == NF_CPU_PERIODIC && (runs || span % cursor->period != 0))
            return 1;
        count = min_i64(count, runs ? walk_left(walk, 1) * span : walk_left(walk, 0));
    }
    return count / span;
}

static int64_t step_of(const nf_cpu_chain *chain, const nf_cpu_cursor *cursor, int64_t span)
{
    if (cursor->access == NF_CPU_BY_VECTOR)
        return (span >> lane_bits(chain)) * (int64_t)sizeof(float);
    return takes_runs(cursor, span) ? cursor->walk.stride[1] : span * cursor->walk.stride[0];
}

static void list_movers(const nf_cpu_chain *chain, int64_t span, nf_cpu_series *series)
{
    int arrays = 0, scalars = 0;
    for (int i = 0; i < chain->cursor_count; i++) {
        const nf_cpu_cursor *cursor = &chain->cursors[i];
        const struct nf_cpu_mover mover = {cursor->instruction, step_of(chain, cursor, span),
                                           cursor->walk.dtype, cursor->map};
        if (mover.step != 0 && cursor->access == NF_CPU_BROADCAST)
            series->movers[NF_CPU_MAX_CURSORS - ++scalars] = mover;
        else if (mover.step != 0)
            series->movers[arrays++] = mover;
    }
    series->array_count = arrays;
    series->scalar_count = scalars;
}

static inline void step_in_series(const nf_cpu_chain *chain, const nf_cpu_series *series)
{
    const struct nf_cpu_mover *m = series->movers, *end = m + series->array_count;
    for (; m < end; m++)
        m->instruction->data += m->step;
    end = series->movers + NF_CPU_MAX_CURSORS;
    for (m = end - series->scalar_count; m < end; m++) {
        m->instruction->data += m->step;
        read_scalar(chain, m->instruction, m->dtype, m->map);
    }
}

static void pass_over(const nf_cpu_chain *chain, nf_cpu_cursor *cursor, int64_t span, int64_t spans)
{
    if (cursor->access == NF_CPU_SCATTERED)
        chain->kernels->scatter(&cursor->walk, cursor->stage, span);
    else if (cursor->access == NF_CPU_GATHERED)
        return;
    else if (cursor->access == NF_CPU_BY_VECTOR)
        cursor->taken += span * spans >> lane_bits(chain);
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
    const int64_t head = (int64_t)(-(uintptr_t)data % NF_CPU_LINE);
    if (bytes < MIN_STREAMED_BYTES || (head && !may_cut_at(chain, head / size))) {
        chain->execute(chain->program, 0, span, false);
        return;
    }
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
        chain->execute(chain->program, 0, begin, false);
    chain->execute(chain->program, begin, end, true);
    if (tail)
        chain->execute(chain->program, end, span, false);
}

/* Whether running some values twice leaves the same: nothing that is written is read too. */
static bool may_repeat(const nf_cpu_chain *chain)
{
    const nf_cpu_cursor *const end = chain->cursors + chain->cursor_count;
    for (const nf_cpu_cursor *a = chain->cursors; a < end; a++) {
        for (const nf_cpu_cursor *b = a + 1; b < end; b++) {
            if (a->walk.origin == b->walk.origin && b->instruction->op >= NF_OP_STORE)
                return false;
        }
    }
    return !chain->spreads;
}

/* A long tail takes several short blocks. One whole block that steps back is faster. */
static __attribute__((noinline)) void execute_with_tail(const nf_cpu_chain *chain, int64_t span,
                                                        int64_t tail)
{
    const bool steps_back = chain->may_repeat && span > tail;
    chain->execute(chain->program, 0, steps_back ? span - tail : span, false);
    if (steps_back)
        chain->execute(chain->program, span - NF_CPU_WHOLE_BLOCKS, span, false);
}

static inline void execute_span(const nf_cpu_chain *chain, int64_t span)
{
    const int64_t tail = span & (NF_CPU_WHOLE_BLOCKS - 1);
    if (chain->stream_count)
        execute_streaming(chain, span);
    else if (tail > NF_CPU_WHOLE_BLOCKS / 2)
        execute_with_tail(chain, span, tail);
    else
        chain->execute(chain->program, 0, span, false);
}

/* Runs the spans after the first. */
static inline void continue_series(const nf_cpu_chain *chain, const nf_cpu_series *series,
                                   int64_t span, int64_t spans)
{
    for (int64_t i = 1; i < spans; i++) {
        step_in_series(chain, series);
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
            read_scalar(chain, cursor->instruction, walk->dtype, cursor->map);
    }
}

static void look_up(const nf_cpu_chain *chain, const nf_cpu_break *at, int64_t position,
                    int64_t span, float *values)
{
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, &at->pass->operands[at->step->operand], &chain->box);
    walk_seek(&walk, position);
    const int64_t pitch = at->step->pitch * element_bytes(walk.dtype);
    for (float *v = values; v < values + span; v++, walk_advance(&walk, 0, 1)) {
        *v = *v >= 0 && *v < at->step->a
                 ? nf_cpu_read_scalar(chain->kernels,
                                      walk.origin + (walk.offset + (int64_t)*v * pitch), walk.dtype)
                 : NAN;
    }
}

/* Runs all programs but the last, and the step after each. */
static void run_breaks(nf_cpu_chain *chain, int64_t position, int64_t span)
{
    for (int i = 0; i < chain->break_count; i++) {
        const nf_cpu_break *at = &chain->breaks[i];
        at->execute(&chain->programs[i], 0, span, false);
        if (at->step->op == NF_OP_LOOKUP)
            look_up(chain, at, position, span, chain->carried);
        else
            nf_cpu_rotate(chain->kernels, at->pass, at->step, &chain->box, position / chain->grain,
                          span / chain->grain, chain->carried, false);
    }
}

/* Such a chain needs no stage, since a workspace array has room for what a gather spills. */
static bool only_gathers(const nf_cpu_chain *chain)
{
    const nf_cpu_cursor *cursors = chain->cursors;
    return chain->programs[0].length == 2 && chain->cursor_count == 2 && !chain->break_count &&
           cursors[0].access == NF_CPU_GATHERED && cursors[1].access == NF_CPU_DIRECT &&
           cursors[1].local;
}

/* From where the cursors stand, which is `position`. */
static void run_spans(nf_cpu_chain *chain, int64_t position, int64_t count)
{
    nf_cpu_cursor *const cursors = chain->cursors, *const end = cursors + chain->cursor_count;
    while (count > 0) {
        const int64_t span = next_span(chain, count), spans = measure_series(chain, span, count);
        for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++)
            feed(chain, cursor, span);
        run_breaks(chain, position, span);
        execute_span(chain, span);
        if (spans > 1) {
            nf_cpu_series series;
            list_movers(chain, span, &series);
            continue_series(chain, &series, span, spans);
        }
        for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++)
            pass_over(chain, cursor, span, spans);
        position += span * spans;
        count -= span * spans;
    }
}

static void run_range(nf_cpu_chain *chain, int64_t position, int64_t count)
{
    nf_cpu_cursor *const cursors = chain->cursors, *const end = cursors + chain->cursor_count;
    for (nf_cpu_cursor *cursor = cursors; cursor < end; cursor++) {
        if (position != chain->position)
            walk_seek(&cursor->walk, position);
        if (cursor->local)
            cursor->walk.offset = 0;
    }
    chain->position = position + count;
    if (only_gathers(chain)) {
        chain->kernels->gather(&cursors[0].walk, (float *)cursors[1].walk.origin, count);
        return;
    }
    for (int64_t part; count > 0; position += part, count -= part) {
        part = chain->spreads ? stage_vectors(chain, count) : count;
        run_spans(chain, position, part);
    }
}

void nf_cpu_chain_run(nf_cpu_chain *chain, int64_t position, int64_t count)
{
    const int64_t row = chain->row;
    if (!chain->execute) {
        chain->execute = chain->kernels->choose(chain->program);
        /* Narrower vectors have shorter blocks, and a single run has a single tail. */
        chain->may_repeat = row != 1 && chain->kernels->lanes == 16 && may_repeat(chain);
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
        run_range(chain, position, count);
    }
}

/* Building a chain. spans.c runs it. */
#include "backend_cpu/chain.h"

#include "backend_cpu/scalar.h"

enum {
    /* Below these lengths, a span for each run costs more than going through a stage. */
    MIN_DENSE_RUN = 128,
    MIN_BROADCAST_RUN = 256,
    MIN_UNREPEATED_RUN = 512,
    MIN_MAPPED_RUN = 512 /* a step on one value takes about as long as on half as many */
};

const enum nf_pass_axis nf_cpu_innermost_first[][NF_PASS_AXES] = {
    [NF_GEOMETRY_ROWS] = {NF_R1, NF_R0, NF_K2, NF_K1, NF_K0},
    [NF_GEOMETRY_COLUMNS] = {NF_R1, NF_K2, NF_R0, NF_K1, NF_K0},
    [NF_GEOMETRY_WINDOWS] = {NF_K1, NF_R1, NF_R0, NF_K2, NF_K0},
    [NF_CPU_JOINED_COLUMNS] = {NF_R1, NF_K2, NF_K1, NF_R0, NF_K0},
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
    walk->first = view->offset + start * element;
    start_walk(walk, nf_is_generated(view->dtype) ? view->data : (char *)view->data + walk->first,
               view->dtype);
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

float nf_cpu_read_code(const nf_cpu_kernels *kernels, char *element, nf_dtype dtype)
{
    float value[NF_CPU_SLACK];
    nf_cpu_walk walk;
    start_walk(&walk, element, dtype);
    kernels->gather(&walk, value, 1);
    return value[0];
}

/* Building ------------------------------------------------------------------------------------- */

static bool has_runs(const nf_cpu_walk *walk, int64_t stride, int64_t length)
{
    return walk->stride[0] == stride && (walk->rank == 1 || walk->size[0] >= length);
}

static bool has_dense_runs(const nf_cpu_walk *walk, int64_t length)
{
    return walk_is_dense(walk) && has_runs(walk, walk->stride[0], length);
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

/* A rotation takes too long to set up for each short run. */
static int64_t shortest_run(const nf_cpu_chain *chain)
{
    return chain->grain > 1 ? MIN_UNREPEATED_RUN : MIN_DENSE_RUN;
}

static bool suits(int op, nf_dtype dtype)
{
    return dtype == NF_F32 || !NF_CPU_TAKES_ONLY_F32(op);
}

/* Every run of every cursor is a multiple of the box's innermost size. */
static bool may_spread(const nf_cpu_chain *chain, const nf_cpu_cursor *cursor, int op)
{
    const nf_cpu_walk *walk = &cursor->walk;
    return cursor->local && NF_CPU_TAKES_SPREAD(op) && walk->rank == 2 && walk->stride[0] == 0 &&
           chain->box.size[chain->axes.axis[0]] % chain->kernels->lanes == 0;
}

static enum nf_cpu_access choose_access(const nf_cpu_chain *chain, nf_cpu_cursor *cursor, int op)
{
    const nf_cpu_walk *walk = &cursor->walk;
    const int64_t shortest = shortest_run(chain);
    const bool is_direct = has_dense_runs(walk, shortest) && suits(op, walk->dtype);
    if (op == NF_OP_STORE || op == NF_CPU_OP_STREAM)
        return is_direct ? NF_CPU_DIRECT : NF_CPU_SCATTERED;
    const bool avoids_tails = walk->size[0] % NF_CPU_WHOLE_BLOCKS && !chain->prefers_scalars;
    const int64_t repeats = avoids_tails ? MIN_BROADCAST_RUN : NF_CPU_WHOLE_BLOCKS;
    const bool broadcasts =
        has_runs(walk, 0, max_i64(repeats, shortest)) && !nf_is_generated(walk->dtype);
    if ((!broadcasts || walk->size[0] < MIN_BROADCAST_RUN) && may_spread(chain, cursor, op))
        return NF_CPU_BY_VECTOR;
    if (broadcasts)
        return NF_CPU_BROADCAST;
    if (!has_dense_runs(walk, MIN_UNREPEATED_RUN) && find_pattern(cursor))
        return NF_CPU_PERIODIC;
    return is_direct ? NF_CPU_DIRECT : NF_CPU_GATHERED;
}

static nf_cpu_instruction *emit(nf_cpu_chain *chain, int op, int kind, float a, float b)
{
    nf_cpu_instruction *instruction = &chain->program->instructions[chain->program->length++];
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
    while (span % NF_CPU_WHOLE_BLOCKS != 0 || span < NF_CPU_STAGED_SPAN / 2)
        span *= 2;
    chain->longest_span = min_i64(chain->longest_span, span);
}

static void give_stage(nf_cpu_chain *chain, nf_cpu_cursor *cursor)
{
    cursor->stage = chain->stages[chain->stage_count++];
    if (cursor->access == NF_CPU_BY_VECTOR)
        return;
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
    cursor->map = NULL;
    cursor->access = NF_CPU_DIRECT;
    if (walk->rank > 1 || !walk_is_dense(walk) || !suits(op, walk->dtype)) {
        cursor->access = choose_access(chain, cursor, op);
        narrow_row(chain, cursor);
        if (cursor->access == NF_CPU_BROADCAST) {
            kind = NF_CPU_SCALAR;
        } else if (cursor->access != NF_CPU_DIRECT) {
            give_stage(chain, cursor);
            kind = cursor->access == NF_CPU_BY_VECTOR ? NF_CPU_SPREAD : NF_F32;
            chain->spreads |= cursor->access == NF_CPU_BY_VECTOR;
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
    chain->program = chain->programs;
    chain->program->length = chain->program->prefetch_count = 0;
    chain->break_count = 0;
    chain->grain = 1;
    chain->cursor_count = chain->stage_count = chain->stream_count = 0;
    chain->longest_span = INT64_MAX;
    chain->moves = chain->spreads = chain->prefers_scalars = false;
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

bool nf_cpu_chain_add_mapped(nf_cpu_chain *chain, int op, const nf_view *view,
                             const nf_pass_step *map)
{
    nf_cpu_cursor *cursor = next_cursor(chain);
    open_view(&cursor->walk, view, &chain->box, &chain->axes);
    cursor->local = false;
    if (cursor->walk.stride[0] == 0 && cursor->walk.size[0] >= MIN_MAPPED_RUN &&
        map->op < NF_OP_FIRST_BINARY) {
        bind(chain, cursor, op, 0, false);
        cursor->map = map;
        return true;
    }
    if (cursor->walk.rank == 1)
        return false;
    const enum nf_cpu_access access = choose_access(chain, cursor, op);
    if (access != NF_CPU_PERIODIC && (access != NF_CPU_DIRECT || !find_pattern(cursor)))
        return false;
    chain->cursor_count++;
    cursor->access = NF_CPU_PERIODIC;
    cursor->map = map;
    narrow_row(chain, cursor);
    give_stage(chain, cursor);
    cursor->instruction = emit(chain, op, NF_F32, 0, 0);
    return true;
}

nf_cpu_instruction *nf_cpu_chain_add_array(nf_cpu_chain *chain, int op, float *array,
                                           enum nf_cpu_array kind)
{
    nf_cpu_cursor *cursor = next_cursor(chain);
    open_array(&cursor->walk, array, kind, &chain->box, &chain->axes);
    bind(chain, cursor, op, 0, true);
    return cursor->instruction;
}

void nf_cpu_chain_add_slot(nf_cpu_chain *chain, const nf_pass_step *step)
{
    const int op = step->op == NF_OP_KEEP ? NF_OP_STORE : (int)step->op;
    emit(chain, op, NF_F32, step->a, 0)->data = (char *)chain->slots[step->slot - 1];
    chain->longest_span = min_i64(chain->longest_span, NF_CPU_STAGED_SPAN);
    chain->row = 0;
}

void nf_cpu_chain_add_break(nf_cpu_chain *chain, const nf_pass *pass, const nf_pass_step *step)
{
    emit(chain, NF_OP_STORE, NF_F32, 0, 0)->data = (char *)chain->carried;
    chain->breaks[chain->break_count++] =
        (nf_cpu_break){pass, step, chain->kernels->choose(chain->program)};
    chain->program++;
    chain->program->length = chain->program->prefetch_count = 0;
    emit(chain, NF_OP_LOAD, NF_F32, 0, 0)->data = (char *)chain->carried;
    chain->longest_span = min_i64(chain->longest_span, NF_CPU_STAGED_SPAN);
    chain->stream_count = 0; /* only the last program streams */
    chain->moves = true;
    chain->row = 0;
}

void nf_cpu_chain_add_prefetch(nf_cpu_chain *chain, const nf_view *view, int64_t ahead)
{
    nf_cpu_cursor *cursor = next_cursor(chain);
    nf_cpu_walk_open(&cursor->walk, view, &chain->box);
    if (ahead == 0 || !has_dense_runs(&cursor->walk, shortest_run(chain)))
        return;
    chain->cursor_count++;
    cursor->local = false;
    cursor->access = NF_CPU_DIRECT;
    cursor->map = NULL;
    narrow_row(chain, cursor);
    nf_cpu_prefetch *prefetch = &chain->program->prefetches[chain->program->prefetch_count++];
    *prefetch = (nf_cpu_prefetch){{.kind = (int)view->dtype}, ahead};
    cursor->instruction = &prefetch->array;
}

/* Running a pooling: the steps before it into pixels, the kernel, and the steps after it. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/windows/plan.h"

enum { POOLED = NF_CPU_POOLED, PLANES = NF_CPU_ALL_AXES & ~NF_CPU_POOLED };

/* Terms ---------------------------------------------------------------------------------------- */

/* The inputs that the outputs from `first` to `last` reach over. If there are none, any one. */
static nf_span reach_of(nf_windows axis, bool is_transposed, int first, int last)
{
    nf_windows undilated = axis;
    undilated.size = axis.size ? (axis.size - 1) * axis.dilation + 1 : 0;
    undilated.dilation = 1;
    const nf_span low = is_transposed ? nf_windows_over(axis, first) : nf_taps_of(undilated, first);
    const nf_span high = is_transposed ? nf_windows_over(axis, last) : nf_taps_of(undilated, last);
    const int end = (int)min_i64(high.first + high.count, is_transposed ? axis.count : axis.length);
    return end > low.first ? (nf_span){low.first, end - low.first, 0} : (nf_span){0, 1, 0};
}

/* The outputs and the inputs along one axis, and the floats from one input to the next. */
typedef struct extents {
    int64_t first_output, outputs, first_input, inputs, stride;
} extents;

static float divisor_of(const nf_pool *pool, nf_span taps)
{
    return (float)(pool->pooling == NF_POOL_PADDED_MEAN ? taps.padded : taps.count);
}

static struct nf_cpu_term *list_taps(const nf_pool *pool, nf_windows axis, nf_span taps,
                                     const extents *e, struct nf_cpu_term *term)
{
    const int64_t before = e->first_input - taps.first;
    for (int64_t tap = before > 0 ? divide_up(before, axis.dilation) : 0;
         tap < taps.count && tap * axis.dilation - before < e->inputs; tap++)
        *term++ = (struct nf_cpu_term){(tap * axis.dilation - before) * e->stride, (float)tap,
                                       divisor_of(pool, taps)};
    return term;
}

static struct nf_cpu_term *list_windows(const nf_pool *pool, nf_windows axis, int position,
                                        const extents *e, struct nf_cpu_term *term)
{
    const nf_span over = nf_windows_over(axis, position);
    const int64_t end = min_i64(over.first + over.count, e->first_input + e->inputs);
    for (int64_t window = max_i64(over.first, e->first_input); window < end; window++) {
        const nf_span taps = nf_taps_of(axis, (int)window);
        const int tap = nf_tap_at(axis, taps, position);
        if (tap >= 0)
            *term++ = (struct nf_cpu_term){(window - e->first_input) * e->stride, (float)tap,
                                           divisor_of(pool, taps)};
    }
    return term;
}

static void list_terms(const nf_pool *pool, nf_windows axis, const extents *e, nf_cpu_terms *list)
{
    struct nf_cpu_term *term = list->terms;
    list->outputs = (int)e->outputs;
    list->first[0] = 0;
    for (int i = 0; i < list->outputs; i++) {
        const int output = (int)e->first_output + i;
        const nf_span taps = pool->is_transposed ? (nf_span){0} : nf_taps_of(axis, output);
        term = pool->is_transposed ? list_windows(pool, axis, output, e, term)
                                   : list_taps(pool, axis, taps, e, term);
        list->divisors[i] = divisor_of(pool, taps);
        list->first[i + 1] = (int)(term - list->terms);
    }
}

/* Pixels --------------------------------------------------------------------------------------- */

typedef struct worker {
    const nf_cpu_job *job;
    const nf_cpu_window_plan *plan;
    nf_cpu_workspace *workspace;
    nf_cpu_window_workspace *own;
    int64_t pitch;                  /* floats in a pixel of the current tile */
    extents listed[NF_POOLED_AXES]; /* what the workspace's terms are for */
} worker;

/* An array as a view of a box, dense over each of two sets of axes. */
static nf_view array_view(float *array, const nf_cpu_box *box, unsigned inner, int64_t pitch)
{
    nf_view view = {.data = array, .dtype = NF_F32};
    int64_t strides[] = {pitch, 1};
    for (int axis = NF_R1; axis >= 0; axis--) {
        view.stride[axis] = strides[inner >> axis & 1];
        strides[inner >> axis & 1] *= box->size[axis];
    }
    view.offset = -elements_to(box->start, view.stride) * (int64_t)sizeof(float);
    return view;
}

/* Copies a box of x with its steps applied, or of the winners, to a view. */
static void run_before(const worker *w, const nf_view *from, const nf_cpu_box *box,
                       const nf_view *to)
{
    nf_cpu_chain *chain = &w->workspace->before;
    if (from == &w->job->pass->x) {
        nf_cpu_open_before_into(w->job, w->workspace, box, to);
    } else {
        nf_cpu_chain_open(chain, w->job->kernels, box);
        nf_cpu_chain_add(chain, NF_OP_LOAD, from, 0, 0);
    }
    nf_cpu_chain_add(chain, NF_OP_STORE, to, 0, 0);
    if (w->job->plan.prefetches)
        nf_cpu_chain_add_prefetch(chain, from, NF_CPU_PREFETCH_BYTES);
    nf_cpu_chain_run(chain, 0, values_along(box->size, NF_CPU_ALL_AXES));
}

static const nf_view *winners_of(const nf_pass *pass)
{
    const bool has_winners = pass->pool.is_transposed && nf_compares_taps(pass->pool.pooling);
    return has_winners ? &pass->operands[pass->steps[pass->steps_before - 1].operand] : NULL;
}

static bool needs_no_steps(const nf_pass *pass, const nf_view *view)
{
    return view != &pass->x || pass->steps_before == (winners_of(pass) != NULL);
}

/* Finds the box's planes in the view itself, each as a dense row. */
static bool find_planes(const nf_view *view, const nf_cpu_box *box, nf_cpu_panel *planes)
{
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, view, box);
    if (!walk_is_dense(&walk) ||
        (walk.rank > 1 && (walk.rank > 2 || walk.size[0] != planes->width)))
        return false;
    planes->data = walk.origin;
    planes->dtype = walk.dtype;
    planes->pitch = walk.rank == 1 ? planes->width * walk.stride[0] : walk.stride[1];
    return true;
}

/* Fills an array with the pixels of a piece. */
static void fetch(const worker *w, const nf_view *view, nf_cpu_box piece, float *pixels)
{
    const nf_pass *pass = w->job->pass;
    if (nf_cpu_lies_in_pixels(pass, view)) {
        const nf_view to = array_view(pixels, &piece, PLANES, w->pitch);
        piece.geometry = NF_GEOMETRY_WINDOWS;
        run_before(w, view, &piece, &to);
        return;
    }
    nf_cpu_panel planes = {.rows = (int)values_along(piece.size, PLANES),
                           .width = (int)values_along(piece.size, POOLED)};
    if (needs_no_steps(pass, view) && find_planes(view, &piece, &planes)) {
        planes.ahead = 4L * NF_CPU_LINE;
    } else {
        const nf_view to = array_view(w->own->planes, &piece, POOLED, planes.width);
        run_before(w, view, &piece, &to);
        find_planes(&to, &piece, &planes);
    }
    w->job->kernels->windows->transpose(&planes, pixels, w->pitch);
}

/* Gives the pixels of a piece of x: where they lie, if those are whole vectors of f32. */
static nf_view find_input(const worker *w, const nf_cpu_box *piece)
{
    const nf_pass *pass = w->job->pass;
    if (pass->steps_before == 0 && pass->x.dtype == NF_F32 &&
        pass->x.stride[NF_CPU_CHANNELS] == 1 && piece->size[NF_CPU_CHANNELS] == w->pitch)
        return pass->x;
    fetch(w, &pass->x, *piece, w->own->input);
    if (winners_of(pass))
        fetch(w, winners_of(pass), *piece, w->own->winners);
    return array_view(w->own->input, piece, PLANES, w->pitch);
}

/* Gives a view of a tile's pixels that lies as `to` does, and makes the tile's order that too. */
static nf_view view_like(const worker *w, const nf_view *to, float *array, nf_cpu_box *tile)
{
    const int64_t pixels = values_along(tile->size, POOLED);
    if (nf_cpu_lies_in_pixels(w->job->pass, to)) {
        const nf_view view = array_view(array, tile, PLANES, w->pitch);
        tile->geometry = NF_GEOMETRY_WINDOWS;
        return view;
    }
    const nf_cpu_panel panel = {(const char *)array, NF_F32, (int)pixels, (int)w->pitch,
                                .pitch = w->pitch * (int64_t)sizeof(float)};
    w->job->kernels->windows->transpose(&panel, w->own->planes, nf_cpu_padded(pixels));
    return array_view(w->own->planes, tile, POOLED, nf_cpu_padded(pixels));
}

static void save_winners(const worker *w, nf_cpu_box tile)
{
    const nf_pass *pass = w->job->pass;
    const nf_view *to = &pass->operands[pass->steps[pass->steps_before].operand];
    const nf_view from = view_like(w, to, w->own->output, &tile);
    nf_cpu_chain *chain = &w->workspace->after;
    nf_cpu_chain_open(chain, w->job->kernels, &tile);
    nf_cpu_chain_add(chain, NF_OP_LOAD, &from, 0, 0);
    nf_cpu_chain_add(chain, NF_OP_STORE, to, 0, 0);
    nf_cpu_chain_run(chain, 0, values_along(tile.size, NF_CPU_ALL_AXES));
}

static void deliver(const worker *w, nf_cpu_box tile)
{
    const bool saves = w->job->pass->pool.pooling == NF_POOL_MAX_AND_WINNER;
    if (saves)
        save_winners(w, tile);
    const nf_view from =
        view_like(w, &w->job->pass->y, saves ? w->own->maxima : w->own->output, &tile);
    nf_cpu_open_after_from(w->job, w->workspace, &tile, &from);
    nf_cpu_chain_run(&w->workspace->after, 0, values_along(tile.size, NF_CPU_ALL_AXES));
}

/* Tiles ---------------------------------------------------------------------------------------- */

/* To the inputs of the next row of windows, or in one dimension of a few windows on. */
static int64_t bytes_ahead(const nf_pool *pool, const nf_view *x)
{
    enum { FEW = 16 };
    const int64_t elements = pool->axes[1].length > 1
                                 ? x->stride[NF_R0] * max_i64(1, pool->axes[1].stride)
                                 : x->stride[NF_R1] * FEW;
    return elements * (int64_t)sizeof(float);
}

static void pool_piece(worker *w, const nf_cpu_box *tile, const nf_cpu_box *piece,
                       nf_cpu_pooling *pooling)
{
    const nf_pool *pool = &w->job->pass->pool;
    const nf_view input = find_input(w, piece);
    for (int i = 0, axis = NF_CPU_FIRST_POOLED; i < NF_POOLED_AXES; i++, axis++) {
        const extents e = {tile->start[axis], tile->size[axis], piece->start[axis],
                           piece->size[axis], input.stride[axis]};
        if (memcmp(&e, &w->listed[i], sizeof e) != 0)
            list_terms(pool, pool->axes[i], &e, &w->own->axes[i]);
        w->listed[i] = e;
    }
    const int64_t offset =
        input.offset + elements_to(piece->start, input.stride) * (int64_t)sizeof(float);
    pooling->input = (const float *)((const char *)input.data + offset);
    pooling->ahead = input.data == w->own->input ? 0 : bytes_ahead(pool, &input);
    w->job->kernels->windows->pool(pooling);
}

static void run_tile(worker *w, const nf_cpu_box *tile)
{
    const nf_pool *pool = &w->job->pass->pool;
    const int64_t *extent = w->plan->piece, channels = values_along(tile->size, PLANES);
    nf_cpu_box inputs = *tile;
    for (int i = 0, axis = NF_CPU_FIRST_POOLED; i < NF_POOLED_AXES; i++, axis++) {
        const int first = (int)tile->start[axis], last = first + (int)tile->size[axis] - 1;
        const nf_span reach = reach_of(pool->axes[i], pool->is_transposed, first, last);
        inputs.start[axis] = reach.first;
        inputs.size[axis] = reach.count;
    }
    w->pitch = nf_cpu_padded(channels);
    nf_cpu_pooling pooling = {pool->pooling,
                              pool->is_transposed,
                              .axes = w->own->axes,
                              .channels = (int)channels,
                              .pitch = (int)w->pitch,
                              .winners = w->own->winners,
                              .output = w->own->output,
                              .maxima = w->own->maxima};
    nf_cpu_box next = part_at(&inputs, extent, POOLED, 0);
    for (; !pooling.concludes; pooling.resumes = true) {
        const nf_cpu_box piece = next;
        pooling.concludes = !next_part(&next, &inputs, extent, POOLED);
        pool_piece(w, tile, &piece, &pooling);
    }
    deliver(w, *tile);
}

typedef struct windows_job {
    nf_cpu_job base;
    nf_cpu_window_plan plan;
} windows_job;

static void run_tiles(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_cpu_window_plan *plan = &((const windows_job *)job)->plan;
    worker w = {job, plan, workspace, .own = &workspace->windows};
    nf_cpu_box whole = nf_cpu_whole_box(job);
    if (nf_cpu_lies_in_pixels(job->pass, &job->pass->x))
        whole.geometry = NF_GEOMETRY_WINDOWS;
    nf_cpu_box tile = part_at(&whole, plan->tile, NF_CPU_ALL_AXES, begin);
    for (int64_t index = begin; index < end; index++) {
        nf_cpu_box in_planes = tile;
        in_planes.geometry = NF_GEOMETRY_ROWS;
        run_tile(&w, &in_planes);
        next_part(&tile, &whole, plan->tile, NF_CPU_ALL_AXES);
    }
}

void nf_cpu_run_windows(const nf_cpu_job *job)
{
    windows_job own = {.base = *job};
    nf_cpu_cut_windows(job->pass, &own.plan);
    nf_cpu_share_out(&own.base, own.plan.tiles, run_tiles);
}

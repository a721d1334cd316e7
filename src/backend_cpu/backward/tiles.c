/* Leads the views of a program to its ports, one tile after another. */
#include "backend_cpu/backward/job.h"

static bool is_table(int role)
{
    return role >= NF_CPU_SHIFT && role < NF_CPU_HELD_N;
}

/* Whether tiles have several whole rows, of whole vectors. */
static bool has_short_rows(const nf_cpu_backward_job *job)
{
    const nf_cpu_box *whole = &job->plan.whole;
    return whole->geometry == NF_GEOMETRY_ROWS &&
           whole->size[NF_R1] % job->base.kernels->lanes == 0 &&
           values_along(whole->size, NF_CPU_REDUCED) < job->plan.long_run;
}

static float *next_stage(nf_cpu_visitor *visitor)
{
    return visitor->workspace->backward.stages[visitor->stage_count++];
}

/* The view becomes one of a stage, with an element for each vector of the band. */
static void bind_spread(nf_cpu_visitor *visitor, int role)
{
    const nf_cpu_backward_job *job = visitor->job;
    nf_cpu_binding *binding = &visitor->bindings[role];
    binding->table = binding->view.data;
    binding->view.data = next_stage(visitor);
    for (int axis = 0; axis < NF_R0; axis++)
        binding->view.stride[axis] *=
            nf_pass_group_length(job->base.pass) / job->base.kernels->lanes;
    visitor->ports[role] = (nf_cpu_port){.kind = NF_CPU_SPREAD};
}

void nf_cpu_spread_tables(nf_cpu_visitor *visitor, int first_role, int count, int64_t groups)
{
    const nf_cpu_job *job = &visitor->job->base;
    for (int role = first_role; role < first_role + count; role++) {
        const nf_cpu_binding *binding = &visitor->bindings[role];
        if (!(visitor->bound >> role & 1) || !binding->table)
            continue;
        const int64_t vectors = nf_pass_group_length(job->pass) / job->kernels->lanes;
        nf_cpu_walk table = {(char *)binding->table, .dtype = NF_F32, .rank = 2,
                             .size = {vectors, groups}, .stride = {0, sizeof(float)}};
        job->kernels->gather(&table, binding->view.data, vectors * groups);
    }
}

void nf_cpu_bind(nf_cpu_visitor *visitor, int role, const nf_view *view, unsigned use)
{
    visitor->bound |= UINT64_C(1) << role;
    nf_cpu_binding *binding = &visitor->bindings[role];
    binding->view = *view;
    binding->use = use;
    binding->stage = binding->table = NULL;
    binding->staged_count = binding->walked = 0;
    const bool of_short_rows = is_table(role) && has_short_rows(visitor->job);
    if (of_short_rows && !(use & NF_CPU_ADDS)) {
        bind_spread(visitor, role);
        return;
    }

    const nf_cpu_backward_plan *plan = &visitor->job->plan;
    const nf_cpu_box tile = part_at(&plan->whole, plan->tile, NF_CPU_ALL_AXES, 0);
    const int64_t count = values_along(tile.size, NF_CPU_ALL_AXES);
    const int size = (int)element_bytes(view->dtype);
    nf_cpu_walk walk;
    nf_cpu_walk_open(&walk, view, &tile);

    /* In a larger batch, a short tile would hold several sums. Its order must be that one's. */
    const bool may_be_scalar =
        use & NF_CPU_ADDS ? count >= plan->long_run : !nf_is_generated(view->dtype);
    const bool may_be_direct =
        (view->dtype == NF_F32 || use & NF_CPU_ANY_DTYPE) && !(use & NF_CPU_MAPS);
    nf_cpu_port *port = &visitor->ports[role];
    if (walk.rank == 1 && walk.stride[0] == 0 && may_be_scalar) {
        *port = (nf_cpu_port){(char *)&binding->scalar, .kind = NF_CPU_SCALAR};
    } else if (walk.rank == 1 && walk_is_dense(&walk) && may_be_direct) {
        *port = (nf_cpu_port){
            .kind = (int)view->dtype, .advance = size, .streams = use & NF_CPU_STREAMS};
    } else {
        binding->stage = next_stage(visitor);
        *port =
            (nf_cpu_port){(char *)binding->stage, sizeof(float), NF_F32, .is_fresh = of_short_rows};
        binding->use |= of_short_rows ? NF_CPU_FRESH : 0;
        if (use & NF_CPU_ADDS && !of_short_rows)
            memset(binding->stage, 0, (size_t)count * sizeof(float));
    }
}

static void fold_terms(const nf_cpu_kernels *kernels, nf_cpu_binding *binding)
{
    if (binding->staged_count)
        kernels->backward->fold(&binding->terms, binding->stage, !(binding->use & NF_CPU_FRESH));
    binding->staged_count = 0;
}

/* While tiles fall on the same elements, as they do for a weight, a stage stays as it is: values
 * are gathered once, and terms pile up in it. */
static void restage(const nf_cpu_kernels *kernels, nf_cpu_binding *binding, int64_t start,
                    const nf_cpu_box *tile, int count)
{
    if (start == binding->staged && count <= binding->staged_count)
        return;
    if (binding->use & NF_CPU_ADDS) {
        fold_terms(kernels, binding);
        if (count != binding->walked) /* tiles of as many values have one shape */
            nf_cpu_walk_open(&binding->terms, &binding->view, tile);
        binding->walked = count;
        binding->terms.origin = (char *)binding->view.data + start;
    } else if (binding->use & NF_CPU_READS) {
        nf_cpu_walk walk;
        nf_cpu_walk_open(&walk, &binding->view, tile);
        kernels->gather(&walk, binding->stage, count);
        if (binding->use & NF_CPU_MAPS)
            nf_cpu_map_stage(kernels, binding->map, binding->stage, count);
    }
    binding->staged = start;
    binding->staged_count = count;
}

/* Out of line, which keeps `feed` small enough to go into its loops. */
static __attribute__((noinline)) void read_scalar(const nf_cpu_kernels *kernels,
                                                  nf_cpu_binding *binding, int64_t start)
{
    binding->scalar =
        nf_cpu_read_scalar(kernels, (char *)binding->view.data + start, binding->view.dtype);
}

static bool lies_in_place(const nf_cpu_binding *binding, const nf_cpu_port *port)
{
    return !binding->stage && (port->kind != NF_CPU_SCALAR || binding->view.dtype == NF_F32);
}

static inline void feed(nf_cpu_visitor *visitor, int role, int64_t start, const nf_cpu_box *tile,
                        int count)
{
    nf_cpu_binding *binding = &visitor->bindings[role];
    nf_cpu_port *port = &visitor->ports[role];
    const nf_cpu_kernels *kernels = visitor->job->base.kernels;
    const nf_view *view = &binding->view;
    if (lies_in_place(binding, port))
        port->data = (char *)view->data + start;
    else if (binding->stage)
        restage(kernels, binding, start, tile, count);
    else
        read_scalar(kernels, binding, start);
}

static inline void execute(const nf_cpu_visitor *visitor, const nf_cpu_visit *visit,
                           const nf_cpu_box *tile, int count)
{
    const nf_cpu_kernels *kernels = visitor->job->base.kernels;
    kernels->backward->execute(&visit->program, 0, count);
    for (int i = 0; i < visit->rotation_count; i++) {
        const struct nf_cpu_rotation *r = &visit->rotations[i];
        nf_cpu_rotate(kernels, &visitor->job->pass->forward, r->step, tile, 0,
                      count / tile->size[NF_R1], r->values, r->backwards);
        kernels->backward->execute(&visit->program, r->next, count);
    }
}

static void scatter_stages(const nf_cpu_visitor *visitor, uint64_t roles, const nf_cpu_box *tile,
                           int count)
{
    for (; roles; roles &= roles - 1) {
        const nf_cpu_binding *binding = &visitor->bindings[__builtin_ctzll(roles)];
        nf_cpu_walk walk;
        nf_cpu_walk_open(&walk, &binding->view, tile);
        visitor->job->base.kernels->scatter(&walk, binding->stage, count);
    }
}

/* A role that moves from each tile of a series to the next. */
typedef struct mover {
    int64_t start, step;
    int role;
} mover;

/* One that is used where it lies. */
typedef struct slider {
    nf_cpu_port *port;
    int64_t step;
} slider;

/* A *series* is the tiles from this one to `end` along one axis. Most roles stay where they are. */
static void visit_series(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, nf_cpu_box tile,
                         int axis, int64_t end)
{
    const int64_t extent = tile.size[axis];
    const int across = (int)values_along(tile.size, ~(1U << axis));
    int count = across * (int)extent;
    mover movers[NF_CPU_ROLES], *last = movers;
    slider sliders[NF_CPU_ROLES], *last_slider = sliders;
    uint64_t scattered = 0;
    for (uint64_t rest = visit->roles; rest; rest &= rest - 1) {
        const int role = __builtin_ctzll(rest);
        const nf_cpu_binding *binding = &visitor->bindings[role];
        const nf_view *view = &binding->view;
        const int64_t size = element_bytes(view->dtype);
        const int64_t start = view->offset + elements_to(tile.start, view->stride) * size;
        feed(visitor, role, start, &tile, count);
        const int64_t step = view->stride[axis] * extent * size;
        if (step != 0 && lies_in_place(binding, &visitor->ports[role]))
            *last_slider++ = (slider){&visitor->ports[role], step};
        else if (step != 0)
            *last++ = (mover){start, step, role};
        if (binding->stage && binding->use & NF_CPU_WRITES)
            scattered |= UINT64_C(1) << role;
    }
    for (;;) {
        execute(visitor, visit, &tile, count);
        scatter_stages(visitor, scattered, &tile, count);
        tile.start[axis] += extent;
        if (tile.start[axis] >= end)
            return;
        tile.size[axis] = min_i64(extent, end - tile.start[axis]);
        count = across * (int)tile.size[axis];
        for (const slider *s = sliders; s < last_slider; s++)
            s->port->data += s->step;
        for (mover *m = movers; m < last; m++)
            feed(visitor, m->role, m->start += m->step, &tile, count);
    }
}

void nf_cpu_visit_box(nf_cpu_visitor *visitor, const nf_cpu_visit *visit, const nf_cpu_box *box)
{
    const nf_cpu_backward_job *job = visitor->job;
    const int64_t *extent = job->plan.tile;
    const int axis = axis_of_travel(box->geometry, box->size, extent, NF_CPU_ALL_AXES);
    nf_cpu_box tile = *box;
    for (int i = 0; i < NF_PASS_AXES; i++)
        tile.size[i] = min_i64(tile.size[i], extent[i]);
    do
        visit_series(visitor, visit, tile, axis, box->start[axis] + box->size[axis]);
    while (next_part(&tile, box, extent, NF_CPU_ALL_AXES & ~(1U << axis)));
    for (uint64_t rest = visit->roles; rest; rest &= rest - 1) {
        nf_cpu_binding *binding = &visitor->bindings[__builtin_ctzll(rest)];
        if (binding->use & NF_CPU_ADDS)
            fold_terms(job->base.kernels, binding);
    }
}

/* Long rows and columns: units that are summarized piece by piece, and then read again. The
 * resident and the split method differ only in which thread takes a piece. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/scalar.h"

/* The workspace's tables of summaries, from the smallest scope to the largest. */
enum { OF_PANEL, OF_COLUMNS, OF_PIECE, OF_UNIT };

typedef struct unit {
    nf_cpu_box box;
    int64_t first_group, groups;
    int64_t width; /* values for each step along its length */
} unit;

static unit unit_at(const nf_cpu_job *job, int64_t index)
{
    const nf_pass *pass = job->pass;
    const int64_t slab = index / job->plan.strips, k2 = index % job->plan.strips * job->plan.strip;
    unit u = {nf_cpu_whole_box(job), slab * pass->size[NF_K2] + k2,
              min_i64(job->plan.strip, pass->size[NF_K2] - k2), 1};
    u.box.start[NF_K0] = slab / pass->size[NF_K1];
    u.box.start[NF_K1] = slab % pass->size[NF_K1];
    u.box.start[NF_K2] = k2;
    u.box.size[NF_K0] = u.box.size[NF_K1] = 1;
    u.box.size[NF_K2] = u.groups;
    if (job->plan.geometry == NF_GEOMETRY_COLUMNS)
        u.width = u.groups * pass->size[NF_R1];
    return u;
}

static void copy_summaries(nf_cpu_summaries to, nf_cpu_summaries from, int64_t stride,
                           int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        to.count[i] = from.count[i * stride];
        to.center[i] = from.center[i * stride];
        to.total[i] = from.total[i * stride];
    }
}

/* Summarizing ---------------------------------------------------------------------------------- */

/* Turns ranges of a unit into panels: in x itself where it can, else through the `before` chain. */
typedef struct reader {
    const nf_cpu_job *job;
    nf_cpu_workspace *workspace;
    const unit *unit;
    nf_cpu_walk x;
    bool chain_is_open;
} reader;

static reader open_reader(const nf_cpu_job *job, nf_cpu_workspace *workspace, const unit *u)
{
    reader r = {.job = job, .workspace = workspace, .unit = u};
    nf_cpu_walk_open(&r.x, &job->pass->x, &u->box);
    return r;
}

/* Finds the panel's rows in x: within one dense run, or as one run each. */
static bool find_in_x(nf_cpu_walk *x, int64_t position, nf_cpu_panel *panel)
{
    if (!walk_is_dense(x))
        return false;
    walk_seek(x, position);
    if (walk_left(x, 0) >= (int64_t)panel->rows * panel->width)
        panel->pitch = panel->width * x->stride[0];
    else if (x->index[0] == 0 && x->size[0] == panel->width && walk_left(x, 1) >= panel->rows)
        panel->pitch = x->stride[1];
    else
        return false;
    panel->data = x->origin + x->offset;
    panel->dtype = x->dtype;
    return true;
}

/* The second sweep is the slower, and asks for all of the next panel. */
static bool sweeps_twice(enum nf_statistic statistic)
{
    return statistic == NF_STAT_SOFTMAX || statistic == NF_STAT_LOG_SOFTMAX ||
           statistic == NF_STAT_LOGSUMEXP;
}

/* Whether to add up each row as it leaves the steps. A panel of wide columns would not fit L1. The
 * order of additions is the sweep's. */
static bool adds_rows(const reader *r)
{
    enum { FEW_ROWS = 8 }; /* which don't pay for clearing and sweeping the sums */
    const nf_pass *pass = r->job->pass;
    return nf_cpu_may_add_rows(pass) && pass->steps_before > 0 &&
           r->job->plan.geometry == NF_GEOMETRY_COLUMNS &&
           r->unit->width * r->job->plan.fold >= NF_CPU_WIDE_ROW && r->job->plan.length > FEW_ROWS;
}

static void open_chain(reader *r)
{
    if (r->chain_is_open)
        return;
    (adds_rows(r) ? nf_cpu_open_adding : nf_cpu_open_before)(r->job, r->workspace, &r->unit->box,
                                                             !nf_pass_applies(r->job->pass));
    nf_cpu_prefetch_onward(r->job, &r->workspace->before);
    r->chain_is_open = true;
}

static void add_rows(reader *r, int64_t position, int64_t rows, int64_t width,
                     const nf_cpu_summaries *summaries)
{
    const nf_cpu_rows all = {position, width, rows, width};
    const nf_cpu_panel sums = {(const char *)r->workspace->held, NF_F32, 1, (int)width,
                               .by_column = true};
    open_chain(r);
    nf_cpu_add_rows(r->workspace, all);
    r->job->kernels->summarize(NF_STAT_SUM, &sums, summaries);
    for (int64_t i = 0; i < width; i++)
        summaries->count[i] = (double)rows;
    if (r->job->pass->statistic == NF_STAT_MEAN &&
        !nf_cpu_are_sums_finite(r->job, r->workspace, width))
        nf_cpu_redo_overflowed_rows(r->workspace, all, summaries->total);
}

static void summarize_panel(reader *r, int64_t position, int64_t rows, int64_t width,
                            const nf_cpu_summaries *summaries)
{
    const nf_cpu_job *job = r->job;
    const nf_pass *pass = job->pass;
    nf_cpu_panel panel = {.rows = (int)rows, .width = (int)width};
    panel.by_column = job->plan.geometry == NF_GEOMETRY_COLUMNS;
    if (pass->steps_before == 0 && find_in_x(&r->x, position, &panel)) {
        if (job->plan.prefetches)
            panel.ahead = panel.by_column || sweeps_twice(pass->statistic) ? rows * panel.pitch
                                                                           : NF_CPU_PREFETCH_BYTES;
    } else {
        open_chain(r);
        nf_cpu_chain_run(&r->workspace->before, position, rows * width);
        panel.data = (const char *)r->workspace->held;
        panel.dtype = NF_F32;
        panel.pitch = width * (int64_t)sizeof(float);
    }
    job->kernels->summarize(pass->statistic, &panel, summaries);
}

/* Leaves a summary of each column in `columns`, with `fold` rows side by side. */
static void summarize_columns(reader *r, nf_cpu_range piece, const nf_cpu_summaries *columns)
{
    const nf_cpu_job *job = r->job;
    const nf_cpu_summaries latest = nf_cpu_summary_table(r->workspace, OF_PANEL);
    for (int64_t at = piece.begin; at < piece.end;) {
        const int64_t fold = min_i64(job->plan.fold, piece.end - at), width = fold * r->unit->width;
        const int64_t rows = min_i64(NF_CPU_COLUMN_LENGTH, (piece.end - at) / fold);
        (adds_rows(r) ? add_rows : summarize_panel)(r, at * r->unit->width, rows, width,
                                                    at == piece.begin ? columns : &latest);
        if (at != piece.begin)
            job->kernels->merge(job->pass->statistic, columns, &latest, 1, width);
        at += rows * fold;
    }
}

/* Leaves a summary of each of the unit's groups over one piece. */
static void summarize_piece(reader *r, nf_cpu_range piece, const nf_cpu_summaries *groups)
{
    const nf_cpu_job *job = r->job;
    const int64_t group_width = job->pass->size[NF_R1];
    if (job->plan.geometry == NF_GEOMETRY_ROWS) {
        summarize_panel(r, piece.begin, 1, piece.end - piece.begin, groups);
        return;
    }
    if (job->plan.fold == 1 && group_width == 1) {
        summarize_columns(r, piece, groups);
        return;
    }
    const nf_cpu_summaries columns = nf_cpu_summary_table(r->workspace, OF_COLUMNS);
    summarize_columns(r, piece, &columns);
    for (int64_t half = job->plan.fold / 2; half > 0; half /= 2) {
        const nf_cpu_summaries upper = nf_cpu_summaries_from(columns, half * r->unit->width);
        job->kernels->merge(job->pass->statistic, &columns, &upper, 1, half * r->unit->width);
    }
    copy_summaries(*groups, columns, group_width, r->unit->groups);
    for (int64_t i = 1; i < group_width; i++) {
        const nf_cpu_summaries next = nf_cpu_summaries_from(columns, i);
        job->kernels->merge(job->pass->statistic, groups, &next, group_width, r->unit->groups);
    }
}

static void write_reduction(const nf_cpu_job *job, nf_cpu_workspace *workspace, const unit *u)
{
    nf_cpu_open_after(job, workspace, &u->box, NF_CPU_FROM_X);
    nf_cpu_chain_run(&workspace->after, 0, u->groups);
}

/* Resident ------------------------------------------------------------------------------------- */

static void summarize_unit(const nf_cpu_job *job, nf_cpu_workspace *workspace, const unit *u,
                           const nf_cpu_summaries *whole)
{
    const nf_cpu_summaries latest = nf_cpu_summary_table(workspace, OF_PIECE);
    reader r = open_reader(job, workspace, u);
    summarize_piece(&r, nf_cpu_piece_at(&job->plan, 0), whole);
    for (int64_t piece = 1; piece < job->plan.pieces; piece++) {
        summarize_piece(&r, nf_cpu_piece_at(&job->plan, piece), &latest);
        job->kernels->merge(job->pass->statistic, whole, &latest, 1, u->groups);
    }
}

nf_cpu_summaries nf_cpu_summarize_box(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                                      const nf_cpu_box *box)
{
    const nf_cpu_summaries whole = nf_cpu_summary_table(workspace, OF_UNIT);
    unit u = {.box = *box, .groups = box->size[NF_K2], .width = 1};
    if (job->plan.geometry == NF_GEOMETRY_COLUMNS)
        u.width = u.groups * box->size[NF_R1];
    summarize_unit(job, workspace, &u, &whole);
    return whole;
}

static void run_units(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_cpu_summaries whole = nf_cpu_summary_table(workspace, OF_UNIT);
    const nf_cpu_coefficients coefficients = nf_cpu_coefficient_table(workspace, 0);
    for (int64_t index = begin; index < end; index++) {
        const unit u = unit_at(job, index);
        if (!job->pass->records_given)
            summarize_unit(job, workspace, &u, &whole);
        nf_cpu_conclude(job, &whole, u.first_group, u.groups, &coefficients);
        if (nf_pass_applies(job->pass)) {
            nf_cpu_open_after(job, workspace, &u.box, NF_CPU_FROM_X);
            /* Memory stays busy if the next unit arrives while this one is written. */
            if (index + 1 == job->plan.units)
                nf_cpu_prefetch_onward(job, &workspace->after);
            else if (job->plan.strips > 1)
                nf_cpu_prefetch_along(job, &workspace->after, NF_K2, u.groups);
            else
                nf_cpu_prefetch_along(job, &workspace->after, NF_K1, 1);
            nf_cpu_chain_run(&workspace->after, 0, job->plan.length * u.width);
        } else if (job->pass->y.data) {
            write_reduction(job, workspace, &u);
        }
    }
}

void nf_cpu_run_resident(const nf_cpu_job *job)
{
    nf_cpu_share_out(job, job->plan.units, run_units);
}

/* Split ----------------------------------------------------------------------------------------
 * Scratch holds three arrays [piece][group] of summaries, then three [group] of coefficients. */

static nf_cpu_summaries shared_summaries(const nf_cpu_job *job, const unit *u, int64_t piece)
{
    const int64_t groups = nf_pass_groups(job->pass), size = groups * job->plan.pieces;
    double *first = (double *)job->scratch + piece * groups + u->first_group;
    return (nf_cpu_summaries){first, first + size, first + 2 * size};
}

static nf_cpu_coefficients shared_coefficients(const nf_cpu_job *job, const unit *u)
{
    const int64_t groups = nf_pass_groups(job->pass);
    float *first =
        (float *)((double *)job->scratch + 3 * groups * job->plan.pieces) + u->first_group;
    return (nf_cpu_coefficients){first, first + groups, first + 2 * groups};
}

static void summarize_pieces(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                             int64_t end)
{
    const int64_t pieces = job->plan.pieces;
    for (int64_t task = begin; task < end;) {
        const unit u = unit_at(job, task / pieces);
        reader r = open_reader(job, workspace, &u);
        for (int64_t piece = task % pieces; piece < pieces && task < end; piece++, task++) {
            const nf_cpu_summaries summaries = shared_summaries(job, &u, piece);
            summarize_piece(&r, nf_cpu_piece_at(&job->plan, piece), &summaries);
        }
    }
}

static void conclude_units(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                           int64_t end)
{
    const nf_pass *pass = job->pass;
    for (int64_t index = begin; index < end; index++) {
        const unit u = unit_at(job, index);
        const nf_cpu_summaries whole = shared_summaries(job, &u, 0);
        for (int64_t piece = 1; !pass->records_given && piece < job->plan.pieces; piece++) {
            const nf_cpu_summaries next = shared_summaries(job, &u, piece);
            job->kernels->merge(pass->statistic, &whole, &next, 1, u.groups);
        }
        const nf_cpu_coefficients coefficients = nf_pass_applies(pass)
                                                     ? shared_coefficients(job, &u)
                                                     : nf_cpu_coefficient_table(workspace, 0);
        nf_cpu_conclude(job, &whole, u.first_group, u.groups, &coefficients);
        if (nf_pass_reduces(pass) && pass->y.data)
            write_reduction(job, workspace, &u);
    }
}

static void open_normalizing(const nf_cpu_job *job, nf_cpu_workspace *workspace, const unit *u)
{
    const nf_cpu_coefficients from = shared_coefficients(job, u);
    const nf_cpu_coefficients to = nf_cpu_coefficient_table(workspace, 0);
    memcpy(to.shift, from.shift, u->groups * sizeof(float));
    memcpy(to.offset, from.offset, u->groups * sizeof(float));
    memcpy(to.scale, from.scale, u->groups * sizeof(float));
    nf_cpu_open_after(job, workspace, &u->box, NF_CPU_FROM_X);
}

/* Takes the same piece of every row in turn, so that weights as long as a row are read once. */
static void normalize_across(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                             int64_t end)
{
    for (int64_t task = begin; task < end; task++) {
        const unit u = unit_at(job, task % job->plan.units);
        const nf_cpu_range piece = nf_cpu_piece_at(&job->plan, task / job->plan.units);
        open_normalizing(job, workspace, &u);
        nf_cpu_prefetch_onward(job, &workspace->after);
        nf_cpu_chain_run(&workspace->after, piece.begin, piece.end - piece.begin);
    }
}

/* Goes backwards, since the pieces that this thread summarized last may still be in cache. */
static void normalize_along(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                            int64_t end)
{
    const int64_t pieces = job->plan.pieces;
    for (int64_t task = end - 1; task >= begin;) {
        const unit u = unit_at(job, task / pieces);
        open_normalizing(job, workspace, &u);
        nf_cpu_prefetch_onward(job, &workspace->after);
        for (int64_t i = task % pieces; i >= 0 && task >= begin; i--, task--) {
            const nf_cpu_range piece = nf_cpu_piece_at(&job->plan, i);
            nf_cpu_chain_run(&workspace->after, piece.begin * u.width,
                             (piece.end - piece.begin) * u.width);
        }
    }
}

void nf_cpu_run_piece(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t unit_index,
                      int64_t piece, bool normalizes)
{
    const int64_t task = unit_index * job->plan.pieces + piece;
    (normalizes ? normalize_along : summarize_pieces)(job, workspace, task, task + 1);
}

void nf_cpu_run_split(const nf_cpu_job *job)
{
    const nf_pass *pass = job->pass;
    const nf_cpu_plan *plan = &job->plan;
    const int64_t tasks = plan->units * plan->pieces;
    const bool in_slabs = nf_cpu_has_slabs(&plan->slabs);
    if (!pass->records_given && in_slabs)
        nf_cpu_run_pieces_in_slabs(job, false);
    else if (!pass->records_given)
        nf_cpu_share_out(job, tasks, summarize_pieces);
    nf_cpu_parallel(job, nf_cpu_useful_team(plan->threads, tasks * plan->strip), plan->units,
                    conclude_units);
    if (nf_pass_applies(pass) && in_slabs)
        nf_cpu_run_pieces_in_slabs(job, true);
    else if (nf_pass_applies(pass))
        nf_cpu_share_out(job, tasks, plan->across ? normalize_across : normalize_along);
}

/* Forward passes in slabs. */
#include "backend_cpu/boxes.h"
#include "backend_cpu/forward/job.h"

/* The job for one thread, on the workspace's pass. */
static nf_cpu_job job_in_slab(const nf_cpu_job *job, nf_cpu_workspace *workspace)
{
    nf_cpu_job own = *job;
    own.pass = &workspace->slabs.pass.forward;
    own.workspaces = workspace;
    own.plan.threads = 1;
    own.plan.is_in_slab = true;
    own.plan.slabs.read = own.plan.slabs.written = 0;
    return own;
}

/* Whole groups --------------------------------------------------------------------------------- */

static void move_to(nf_view *view, const nf_cpu_box *box)
{
    view->offset += elements_to(box->start, view->stride) * element_bytes(view->dtype);
}

static void narrow_pass(nf_pass *pass, const nf_cpu_box *box)
{
    nf_view *const views[] = {&pass->x, &pass->y, &pass->records, &pass->running_mean,
                              &pass->running_var};
    for (size_t i = 0; i < sizeof views / sizeof views[0]; i++)
        move_to(views[i], box);
    for (int i = 0; i < pass->operand_count; i++)
        move_to(&pass->operands[i], box);
    memcpy(pass->size, box->size, sizeof pass->size);
}

/* Each slab is a pass of its own. */
static void run_slabs(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                      int64_t end)
{
    const nf_cpu_slabs *slabs = &job->plan.slabs;
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    nf_cpu_job own = job_in_slab(job, workspace);
    for (int64_t index = begin; index < end; index++) {
        const nf_cpu_box slab = part_at(&whole, slabs->extent, NF_CPU_ALL_AXES, index);
        nf_pass *pass = &workspace->slabs.pass.forward;
        *pass = *job->pass;
        nf_cpu_enter_slab(workspace, slabs, slab.geometry, slab.start, NULL);
        nf_cpu_fetch_slab(job->kernels, workspace, job->pass, slabs->read, &slab);
        narrow_pass(pass, &slab);
        if (own.plan.units)
            nf_cpu_count_units(pass, &own.plan);
        nf_cpu_run_job(&own);
        nf_cpu_enter_slab(workspace, slabs, slab.geometry, slab.start, NULL);
        nf_cpu_deliver_slab(job->kernels, workspace, job->pass, slabs->written, &slab);
    }
}

void nf_cpu_run_slabs(const nf_cpu_job *job)
{
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    nf_cpu_share_out(job, parts_along(&whole, job->plan.slabs.extent, NF_CPU_ALL_AXES), run_slabs);
}

/* Pieces of long rows -------------------------------------------------------------------------- */

/* Moves the box along the rows, to as much from value `begin` up to `end` as makes a box. */
static int64_t cover(nf_cpu_box *box, int64_t width, int64_t begin, int64_t end)
{
    box->start[NF_R0] = begin / width;
    box->start[NF_R1] = begin % width;
    box->size[NF_R1] = min_i64(width - begin % width, end - begin);
    box->size[NF_R0] = box->size[NF_R1] == width ? (end - begin) / width : 1;
    return box->size[NF_R0] * box->size[NF_R1];
}

static void run_piece(const nf_cpu_job *job, nf_cpu_workspace *workspace, nf_cpu_box slab,
                      int64_t piece, bool normalizes)
{
    const nf_pass *pass = job->pass;
    const nf_cpu_slabs *slabs = &job->plan.slabs;
    const nf_cpu_job own = job_in_slab(job, workspace);
    const nf_cpu_range range = nf_cpu_piece_at(&job->plan, piece);
    const int64_t width = pass->size[NF_R1], row = slabs->extent[NF_R1];
    const int64_t rows = slabs->extent[NF_K2] * row;
    const int64_t stride[] = {slabs->extent[NF_K1] * rows, rows, row, width, 1};
    nf_cpu_slabs used = {.read = 1U << NF_CPU_VIEW_X, .written = normalizes << NF_CPU_VIEW_Y};
    nf_cpu_list_operands(pass, normalizes ? pass->step_count : pass->steps_before, &used);
    if (!normalizes && nf_pass_applies(pass))
        used.written = 0;

    cover(&slab, width, range.begin, range.end);
    nf_cpu_enter_slab(workspace, slabs, slab.geometry, slab.start, stride);
    for (int64_t at = range.begin; at < range.end;) {
        at += cover(&slab, width, at, range.end);
        nf_cpu_fetch_slab(job->kernels, workspace, pass, slabs->read & used.read, &slab);
    }
    const int64_t one[NF_PASS_AXES] = {1, 1, 1, 1, 1};
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    nf_cpu_box group = part_at(&slab, one, NF_CPU_KEPT, 0);
    do
        nf_cpu_run_piece(&own, workspace, part_index(&whole, one, NF_CPU_KEPT, &group), piece,
                         normalizes);
    while (next_part(&group, &slab, one, NF_CPU_KEPT));
    for (int64_t at = range.begin; at < range.end;) {
        at += cover(&slab, width, at, range.end);
        nf_cpu_deliver_slab(job->kernels, workspace, pass, slabs->written & used.written, &slab);
    }
}

static void run_pieces(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                       int64_t end, bool normalizes)
{
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    const int64_t pieces = job->plan.pieces;
    workspace->slabs.pass.forward = *job->pass;
    for (int64_t task = begin; task < end; task++)
        run_piece(job, workspace,
                  part_at(&whole, job->plan.slabs.extent, NF_CPU_KEPT, task / pieces),
                  task % pieces, normalizes);
}

static void summarize_pieces(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                             int64_t end)
{
    run_pieces(job, workspace, begin, end, false);
}

static void normalize_pieces(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                             int64_t end)
{
    run_pieces(job, workspace, begin, end, true);
}

void nf_cpu_run_pieces_in_slabs(const nf_cpu_job *job, bool normalizes)
{
    const nf_cpu_box whole = nf_cpu_whole_box(job);
    const int64_t blocks = parts_along(&whole, job->plan.slabs.extent, NF_CPU_KEPT);
    nf_cpu_share_out(job, blocks * job->plan.pieces,
                     normalizes ? normalize_pieces : summarize_pieces);
}

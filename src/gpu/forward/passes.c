/* A pass as launches: one, or for a split group the parts' records, their merge, and the apply. */
#include "gpu/forward/plan.h"
#include "gpu/relayout.h"

#include <string.h>

enum { MAX_LAUNCHES = 3, RECORD_FLOATS = sizeof(nf_stats) / sizeof(float) };

enum { MAX_SHARED_BYTES = 48 << 10 }; /* that any CUDA kernel may have */

typedef struct plan {
    int count;
    nf_gpu_launch launches[MAX_LAUNCHES];
    enum nf_mode mode; /* of the first launch, or the one that a pipe stands for */
    nf_pipe_launch pipe;
} plan;

static nf_gpu_launch *add_launch(plan *p)
{
    return memset(&p->launches[p->count++], 0, sizeof(nf_gpu_launch));
}

static nf_status shape(const nf_queue *queue, const nf_pass *pass, bool given,
                       nf_gpu_launch *launch)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    if (pass->geometry == NF_GEOMETRY_WINDOWS)
        return nf_plan_windows(device, pass, launch);
    if (pass->statistic == NF_STAT_MERGE)
        return nf_shape_merge(device, pass, pass->size[NF_R0], launch);
    if (pass->geometry == NF_GEOMETRY_COLUMNS && pass->statistic != NF_STAT_NONE)
        NF_TRY(nf_shape_columns(device, pass, given, launch));
    return launch->blocks ? NF_OK : nf_shape_rows(queue, pass, given, launch);
}

/* Scratch holds each group's parts in turn, and after them all the merged records. A sole part is
 * its own merged record. */
static nf_view records_in_scratch(const nf_pass *pass, nf_address at, int64_t per_group)
{
    const int64_t group = per_group * RECORD_FLOATS, line = pass->size[NF_K2] * group;
    return (nf_view){
        at.data, at.offset, NF_F32, {pass->size[NF_K1] * line, line, group, RECORD_FLOATS, 0}};
}

static int64_t bytes_of_records(const nf_pass *pass, int64_t per_group)
{
    return nf_pass_groups(pass) * per_group * (int64_t)sizeof(nf_stats);
}

/* Follows the launch that writes the parts' records. */
static nf_status plan_split(const nf_queue *queue, const nf_pass *pass, nf_address scratch, plan *p)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    const int64_t parts = p->launches[0].argument.parts.value;
    nf_pass merging = *pass;
    merging.x = records_in_scratch(pass, scratch, parts);
    nf_bind_pass(device, pass, &merging.x, &p->launches[0]);

    scratch.offset += parts > 1 ? bytes_of_records(pass, parts) : 0;
    const nf_view merged =
        pass->records.data ? pass->records : records_in_scratch(pass, scratch, 1);
    if (parts > 1 || pass->records.data || pass->running_mean.data || !nf_pass_applies(pass)) {
        nf_gpu_launch *merge = add_launch(p);
        NF_TRY(nf_shape_merge(device, pass, parts, merge));
        nf_bind_pass(device, &merging, &merged, merge);
        merge->overlaps = true;
    }
    if (!nf_pass_applies(pass))
        return NF_OK;

    nf_gpu_launch *apply = add_launch(p);
    NF_TRY(shape(queue, pass, true, apply));
    nf_bind_pass(device, pass, &merged, apply);
    apply->argument.flags |= NF_FLAG_REVERSE;
    apply->overlaps = true;
    return NF_OK;
}

/* Leaves the plan empty unless the pass is a pointwise one whose rows can be joined. */
static nf_status plan_joined(nf_queue *queue, const nf_pass *pass, plan *p)
{
    const nf_gpu_device *device = nf_gpu_device_of(queue);
    nf_pass *seen = &queue->transposed_room;
    const int64_t rows = nf_join_rows(device, pass, seen);
    if (rows == 0)
        return NF_OK;
    p->mode = NF_MODE_POINTWISE;
    nf_gpu_launch *launch = add_launch(p);
    launch->argument.flags = NF_FLAG_JOINED;
    launch->argument.of.row_length = nf_divisor_of(pass->size[NF_R1]);
    NF_TRY(nf_shape_rows(queue, seen, false, launch));
    nf_bind_pass(device, seen, &seen->records, launch);
    if (rows == pass->size[NF_R0])
        return NF_OK;

    nf_view_later_rows(pass, rows, seen);
    launch = add_launch(p);
    NF_TRY(nf_shape_rows(queue, seen, false, launch));
    nf_bind_pass(device, seen, &seen->records, launch);
    launch->overlaps = true;
    return NF_OK;
}

static nf_status plan_launches(nf_queue *queue, const nf_pass *pass, nf_address scratch, plan *p)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    p->count = 0;
    NF_TRY(plan_joined(queue, pass, p));
    if (p->count > 0)
        return NF_OK;
    if (nf_view_transposed(device, pass, &queue->transposed_room))
        pass = &queue->transposed_room;
    nf_gpu_launch *first = add_launch(p);
    NF_TRY(shape(queue, pass, pass->records_given, first));
    p->mode = (enum nf_mode)first->argument.mode;
    if (p->mode == NF_MODE_PARTIAL)
        return plan_split(queue, pass, scratch, p);
    if (pass->geometry != NF_GEOMETRY_WINDOWS)
        nf_bind_pass(device, pass, &pass->records, first);
    return NF_OK;
}

/* Plans the launches and finds their kernels. */
static nf_status plan_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch,
                           nf_purpose purpose, plan *p)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    nf_gpu_launch *first = p->launches;
    NF_TRY(plan_launches(queue, pass, scratch, p));
    if (p->count == MAX_LAUNCHES && first->argument.parts.value > 1 && device->pipe_cache != 0)
        NF_TRY(nf_use_pipe(queue, pass, purpose, p->launches, &p->count, &p->pipe));
    for (nf_gpu_launch *launch = p->launches; launch < p->launches + p->count; launch++) {
        if (launch->keyed || !nf_runs_chain(launch))
            continue;
        nf_key key;
        nf_forward_key(launch, &key);
        NF_TRY(nf_provide_kernel(queue, &key, purpose, launch));
    }
    /* The rows kernels wait for whatever ran before, and starting is much of a small launch. */
    const nf_body body = nf_kernels[first->kernel].body;
    first->overlaps = p->count == 1 && (body == NF_BODY_long_rows || body == NF_BODY_short_rows) &&
                      nf_is_small_launch(device, first);
    first->argument.flags |= first->overlaps ? NF_FLAG_BRIEF : 0;
    return NF_OK;
}

nf_status nf_gpu_measure_pass(nf_queue *queue, const nf_pass *pass, size_t *scratch_bytes)
{
    nf_relayout relayout;
    NF_TRY(nf_relayout_forward(queue, &pass, nf_gpu_planned_scratch(), &relayout));
    *scratch_bytes = (size_t)relayout.bytes;
    if (pass->geometry == NF_GEOMETRY_ROWS && nf_is_surely_whole(queue, pass))
        return NF_OK;
    nf_gpu_launch first = {0};
    NF_TRY(shape(queue, pass, pass->records_given, &first));
    const int64_t parts = first.argument.parts.value;
    if (first.argument.mode == NF_MODE_PARTIAL)
        *scratch_bytes += (size_t)bytes_of_records(pass, parts + (parts > 1));
    return NF_OK;
}

/* Only a block of the rows kernels goes from one statistic to the next. */
nf_status nf_gpu_holds_pass(nf_queue *queue, const nf_pass *pass, bool *holds)
{
    nf_gpu_launch launch = {0};
    NF_TRY(shape(queue, pass, pass->records_given, &launch));
    *holds = launch.argument.mode == NF_MODE_RESIDENT &&
             nf_kernels[launch.kernel].body != NF_BODY_columns &&
             launch.shared_bytes <= MAX_SHARED_BYTES;
    return NF_OK;
}

/* Not inlined, so that the plan has left the stack when a move makes its own. */
static __attribute__((noinline)) nf_status carry_out(nf_queue *queue, const nf_pass *pass,
                                                     nf_address scratch, nf_purpose purpose)
{
    plan p;
    NF_TRY(plan_pass(queue, pass, scratch, purpose, &p));
    for (int i = 0; purpose == NF_TO_RUN && i < p.count; i++)
        NF_TRY(nf_gpu_device_of(queue)->driver->launch(queue, &p.launches[i]));
    return NF_OK;
}

nf_status nf_gpu_load_pass(nf_queue *queue, const nf_pass *pass)
{
    nf_relayout relayout;
    NF_TRY(nf_relayout_forward(queue, &pass, nf_gpu_planned_scratch(), &relayout));
    NF_TRY(carry_out(queue, pass, relayout.rest, NF_TO_LOAD));
    return nf_load_moves(queue, &relayout);
}

nf_status nf_gpu_run_pass(nf_queue *queue, const nf_pass *pass, nf_address scratch)
{
    nf_relayout relayout;
    NF_TRY(nf_relayout_forward(queue, &pass, scratch, &relayout));
    NF_TRY(nf_run_moves(queue, &relayout, false));
    NF_TRY(carry_out(queue, pass, relayout.rest, NF_TO_RUN));
    return nf_run_moves(queue, &relayout, true);
}

void nf_gpu_describe_pass(nf_queue *queue, const nf_pass *pass, nf_text *text)
{
    static const char *const modes[] = {[NF_MODE_POINTWISE] = "streamed",
                                        [NF_MODE_RESIDENT] = "resident",
                                        [NF_MODE_CLUSTER] = "resident in a cluster",
                                        [NF_MODE_PARTIAL] = "split",
                                        [NF_MODE_GIVEN] = "streamed"};
    plan p;
    nf_relayout relayout;
    if (nf_relayout_forward(queue, &pass, nf_gpu_planned_scratch(), &relayout) != NF_OK ||
        plan_pass(queue, pass, relayout.rest, NF_TO_LOAD, &p) != NF_OK) {
        nf_text_append(text, "no kernel: %s", nf_last_error());
        return;
    }
    nf_text_append(text, "%s", modes[p.mode]);
    for (int i = 0; i < p.count; i++)
        nf_describe_launch(nf_gpu_device_of(queue), &p.launches[i], text);
    nf_describe_moves(&relayout, text);
}

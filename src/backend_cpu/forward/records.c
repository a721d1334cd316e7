/* Statistics records and running statistics: reading, writing and merging them. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/scalar.h"

static char *group_address(const nf_pass *pass, const nf_view *view, int64_t group)
{
    int64_t elements = 0;
    for (int axis = NF_K2; axis > NF_K0 && group > 0; axis--) {
        elements += group % pass->size[axis] * view->stride[axis];
        group /= pass->size[axis];
    }
    elements += group * view->stride[NF_K0];
    return (char *)view->data + (view->offset + elements * element_bytes(view->dtype));
}

void nf_cpu_read_record(const char *from, const nf_cpu_summaries *summaries, int64_t i)
{
    nf_stats record;
    memcpy(&record, from, sizeof record);
    summaries->count[i] = record.count;
    summaries->center[i] = (double)record.mean + record.mean_low;
    summaries->total[i] = record.m2;
}

static void write_record(char *to, const nf_cpu_summaries *summaries, int64_t i)
{
    const float mean = (float)summaries->center[i];
    const nf_stats record = {(float)summaries->count[i], mean, (float)(summaries->center[i] - mean),
                             (float)summaries->total[i]};
    memcpy(to, &record, sizeof record);
}

/* A summary's maximum is always finite, and its total tells what that hides. */
static void write_logits_record(char *to, const nf_cpu_summaries *summaries, int64_t i)
{
    const float total = isfinite(summaries->total[i]) ? (float)summaries->total[i] : NAN;
    const float maximum = total > 0 ? (float)summaries->center[i] : total == 0 ? -INFINITY : NAN;
    const nf_stats record = {(float)summaries->count[i], maximum, 0, total};
    memcpy(to, &record, sizeof record);
}

static void move_towards(const nf_pass *pass, const nf_view *running, int64_t group, double target)
{
    if (!running->data)
        return;
    char *element = group_address(pass, running, group);
    const double old = read_element(element, running->dtype), momentum = pass->momentum;
    write_element(element, running->dtype, (float)((1 - momentum) * old + momentum * target));
}

static void publish(const nf_pass *pass, const nf_cpu_summaries *s, int64_t first, int64_t groups)
{
    for (int64_t i = 0; i < groups; i++) {
        if (pass->statistic == NF_STAT_SOFTMAX || pass->statistic == NF_STAT_LOG_SOFTMAX)
            write_logits_record(group_address(pass, &pass->records, first + i), s, i);
        else if (pass->records.data)
            write_record(group_address(pass, &pass->records, first + i), s, i);
        if (s->count[i] >= 2) {
            move_towards(pass, &pass->running_mean, first + i, s->center[i]);
            move_towards(pass, &pass->running_var, first + i, s->total[i] / (s->count[i] - 1));
        }
    }
}

void nf_cpu_conclude(const nf_cpu_job *job, const nf_cpu_summaries *summaries, int64_t first,
                     int64_t groups, const nf_cpu_coefficients *coefficients)
{
    const nf_pass *pass = job->pass;
    if (pass->records_given) {
        for (int64_t i = 0; i < groups; i++)
            nf_cpu_read_record(group_address(pass, &pass->records, first + i), summaries, i);
    } else if (pass->records.data || pass->running_mean.data || pass->running_var.data) {
        publish(pass, summaries, first, groups);
    }
    if (pass->y.data)
        job->kernels->finish(pass->statistic, pass->eps, summaries, groups, coefficients);
}

static void merge_share(const nf_cpu_job *job, nf_cpu_workspace *workspace, int64_t begin,
                        int64_t end)
{
    const nf_pass *pass = job->pass;
    const nf_cpu_summaries whole = nf_cpu_summary_table(workspace, 0);
    const nf_cpu_summaries part = nf_cpu_summary_table(workspace, 1);
    const int64_t pitch = pass->x.stride[NF_R0] * (int64_t)sizeof(float);
    for (int64_t group = begin; group < end; group++) {
        const char *parts = group_address(pass, &pass->x, group);
        *whole.count = *whole.center = *whole.total = 0;
        for (int64_t i = 0; i < pass->size[NF_R0]; i++) {
            nf_cpu_read_record(parts + i * pitch, &part, 0);
            if (*part.count != 0)
                job->kernels->merge(NF_STAT_MOMENTS, &whole, &part, 1, 1);
        }
        publish(pass, &whole, group, 1);
    }
}

void nf_cpu_run_merge(const nf_cpu_job *job)
{
    nf_cpu_parallel(job, nf_cpu_team_of(&job->plan), nf_pass_groups(job->pass), merge_share);
}

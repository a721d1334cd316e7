/* From the steps of a pass to chains. Applying a statistic is a few more instructions, so it runs
 * in one loop with the weight, the bias and whatever follows them. */
#include "backend_cpu/forward/job.h"
#include "backend_cpu/rotation.h"
#include "backend_cpu/simplify.h"

nf_cpu_box nf_cpu_whole_box(const nf_cpu_job *job)
{
    nf_cpu_box box = {.geometry = job->plan.geometry};
    memcpy(box.size, job->pass->size, sizeof box.size);
    return box;
}

bool nf_cpu_same_start(const nf_view *a, const nf_view *b)
{
    return (uintptr_t)a->data + (uintptr_t)a->offset == (uintptr_t)b->data + (uintptr_t)b->offset;
}

bool nf_cpu_is_read_too(const nf_pass *pass, const nf_view *output)
{
    for (int i = 0; i < pass->operand_count; i++) {
        if (&pass->operands[i] != output && nf_cpu_same_start(&pass->operands[i], output))
            return true;
    }
    return nf_cpu_same_start(&pass->x, output);
}

static void add_store(const nf_cpu_job *job, nf_cpu_chain *chain, const nf_view *output)
{
    const int op = nf_cpu_is_streamed(job, output) ? NF_CPU_OP_STREAM : NF_OP_STORE;
    nf_cpu_chain_add(chain, op, output, 0, 0);
}

static void add_coefficients(enum nf_statistic statistic, nf_cpu_chain *chain,
                             nf_cpu_coefficients c, bool has_exponentials)
{
    switch (statistic) {
    case NF_STAT_MOMENTS:
        nf_cpu_chain_add_array(chain, NF_CPU_OP_NORMALIZE, c.shift, NF_CPU_PER_GROUP);
        nf_cpu_chain_add_array(chain, NF_CPU_OP_NORMALIZE, c.scale, NF_CPU_PER_GROUP);
        nf_cpu_chain_add_array(chain, NF_CPU_OP_NORMALIZE, c.offset, NF_CPU_PER_GROUP);
        break;
    case NF_STAT_RMS:
        nf_cpu_chain_add_array(chain, NF_OP_MUL, c.scale, NF_CPU_PER_GROUP);
        break;
    case NF_STAT_L1:
    case NF_STAT_L2:
        nf_cpu_chain_add_array(chain, NF_OP_DIV, c.scale, NF_CPU_PER_GROUP);
        break;
    case NF_STAT_SOFTMAX:
        if (!has_exponentials) {
            nf_cpu_chain_add_array(chain, NF_OP_SUB, c.shift, NF_CPU_PER_GROUP);
            nf_cpu_chain_add(chain, NF_CPU_OP_LOW_EXP, NULL, 0, 0);
        }
        nf_cpu_chain_add_array(chain, NF_OP_MUL, c.scale, NF_CPU_PER_GROUP);
        break;
    case NF_STAT_LOG_SOFTMAX:
        nf_cpu_chain_add_array(chain, NF_OP_SUB, c.shift, NF_CPU_PER_GROUP);
        nf_cpu_chain_add_array(chain, NF_OP_SUB, c.offset, NF_CPU_PER_GROUP);
        break;
    default:
        if (NF_STAT_REDUCES(statistic))
            nf_cpu_chain_add_array(chain, NF_OP_LOAD, c.scale, NF_CPU_PER_GROUP);
    }
}

static void add_store_step(const nf_cpu_job *job, nf_cpu_chain *chain, const nf_view *target,
                           bool writes)
{
    if (writes)
        add_store(job, chain, target);
    if (target->dtype == NF_F16 || target->dtype == NF_BF16)
        nf_cpu_chain_add(chain, target->dtype == NF_F16 ? NF_OP_ROUND_F16 : NF_OP_ROUND_BF16, NULL,
                         0, 0);
}

static void add_slot_step(const nf_cpu_job *job, nf_cpu_workspace *workspace, nf_cpu_chain *chain,
                          const nf_pass_step *step)
{
    const unsigned bit = 1U << (step->slot - 1);
    if (!((job->plan.held_slots | job->plan.uniform_slots) & bit)) {
        nf_cpu_chain_add_slot(chain, step);
        return;
    }
    nf_cpu_chain_add_array(chain, step->op == NF_OP_KEEP ? NF_OP_STORE : step->op,
                           workspace->slots[step->slot - 1],
                           job->plan.held_slots & bit ? NF_CPU_PER_VALUE : NF_CPU_PER_GROUP)
        ->a = step->a;
}

/* `v * f(t)` and `v + f(t)` come as: keep v, load t, f, and take v back. */
enum { GATE_STEPS = 4 };

/* Adds those steps as one instruction if it can, and says whether it did. */
static bool add_gate(const nf_pass *pass, nf_cpu_chain *chain, const nf_pass_step *keep)
{
    const nf_pass_step *load = keep + 1, *map = keep + 2, *take = keep + 3;
    if (load->op != NF_OP_LOAD || load->operand == NF_NO_OPERAND || map->op >= NF_OP_FIRST_BINARY ||
        take->slot != keep->slot || (take->op != NF_OP_MUL && take->op != NF_OP_ADD))
        return false;
    const nf_view *view = &pass->operands[load->operand];
    return nf_is_floating(view->dtype) && nf_cpu_steps_with_slot(pass, keep->slot) == 2 &&
           nf_cpu_chain_add_mapped(chain, take->op, view, map);
}

/* A root and a quotient for each value would take longer than the rest of a BatchNorm. */
static void add_operand_step(const nf_pass *pass, nf_cpu_chain *chain, const nf_pass_step *step)
{
    nf_view seeded;
    const nf_view *view = nf_cpu_operand(pass, step, &seeded);
    if (step->op != NF_OP_DIV_STD || !nf_cpu_chain_add_mapped(chain, NF_OP_MUL, view, step))
        nf_cpu_chain_add(chain, step->op, view, step->a, 0);
}

static void add_steps(const nf_cpu_job *job, nf_cpu_workspace *workspace, nf_cpu_chain *chain,
                      int begin, int end, bool writes)
{
    const nf_pass *pass = job->pass;
    int inner = 0;
    for (int i = 0; pass->inner_count && i < begin; i++)
        inner += pass->steps[i].op == NF_OP_STATISTIC;
    for (int i = begin; i < end; i++) /* which comes with a mean, a weight and a bias */
        chain->prefers_scalars |= pass->steps[i].op == NF_OP_DIV_STD;
    for (const nf_pass_step *step = pass->steps + begin; step < pass->steps + end; step++) {
        if (step->op == NF_OP_STATISTIC)
            add_coefficients(step->statistic, chain, nf_cpu_coefficient_table(workspace, ++inner),
                             false);
        else if (step->op == NF_OP_LOOKUP || step->op == NF_CPU_OP_ROTATE)
            nf_cpu_chain_add_break(chain, pass, step);
        else if (step->op == NF_OP_KEEP && pass->steps + end - step >= GATE_STEPS &&
                 add_gate(pass, chain, step))
            step += GATE_STEPS - 1;
        else if (step->slot)
            add_slot_step(job, workspace, chain, step);
        else if (step->operand == NF_NO_OPERAND)
            nf_cpu_chain_add(chain, step->op, NULL, step->a, step->b);
        else if (step->op == NF_OP_STORE)
            add_store_step(job, chain, &pass->operands[step->operand], writes);
        else if (step->op != NF_OP_ARGUMENT)
            add_operand_step(pass, chain, step);
    }
}

static void open_chain(const nf_cpu_job *job, nf_cpu_chain *chain, const nf_cpu_box *box)
{
    nf_cpu_chain_open(chain, job->kernels, box);
    if (job->plan.rotates)
        chain->grain = box->size[NF_R1];
}

/* Opens a chain with the steps up to `end`. */
static void open_from_x(const nf_cpu_job *job, nf_cpu_workspace *workspace, nf_cpu_chain *chain,
                        const nf_cpu_box *box, int end, bool writes)
{
    open_chain(job, chain, box);
    nf_cpu_chain_add(chain, NF_OP_LOAD, &job->pass->x, 0, 0);
    add_steps(job, workspace, chain, 0, end, writes);
}

void nf_cpu_open_before(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        bool writes)
{
    open_from_x(job, workspace, &workspace->before, box, job->pass->steps_before, writes);
    nf_cpu_chain_add_array(&workspace->before, NF_OP_STORE, workspace->held, NF_CPU_PER_VALUE);
}

/* The values wait in `held` at each statistic. */
void nf_cpu_run_inner_statistics(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                                 const nf_cpu_box *box, int64_t first, int64_t groups, bool writes)
{
    const nf_pass *pass = job->pass;
    nf_cpu_chain *chain = &workspace->before;
    const int64_t length = nf_pass_group_length(pass);
    const nf_cpu_panel panel = {(const char *)workspace->held, NF_F32, (int)groups, (int)length,
                                .pitch = length * (int64_t)sizeof(float)};
    for (int begin = 0, end = 0, number = 1;; begin = end++, number++) {
        while (end < pass->steps_before && pass->steps[end].op != NF_OP_STATISTIC)
            end++;
        open_chain(job, chain, box);
        if (number == 1)
            nf_cpu_chain_add(chain, NF_OP_LOAD, &pass->x, 0, 0);
        else
            nf_cpu_chain_add_array(chain, NF_OP_LOAD, workspace->held, NF_CPU_PER_VALUE);
        add_steps(job, workspace, chain, begin, end, writes);
        nf_cpu_chain_add_array(chain, NF_OP_STORE, workspace->held, NF_CPU_PER_VALUE);
        nf_cpu_chain_run(chain, first * length, groups * length);
        if (end == pass->steps_before)
            return;
        const nf_pass_step *step = &pass->steps[end];
        const nf_cpu_summaries summaries = nf_cpu_inner_summaries(workspace, number);
        const nf_cpu_coefficients coefficients = nf_cpu_coefficient_table(workspace, number);
        job->kernels->summarize(step->statistic, &panel, &summaries);
        job->kernels->finish(step->statistic, step->a, &summaries, groups, &coefficients);
    }
}

/* Opens a chain with a value for each group of the box: the result of its reduction. */
static void open_from_results(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                              nf_cpu_chain *chain, const nf_cpu_box *box)
{
    nf_cpu_box groups = *box;
    groups.size[NF_R0] = groups.size[NF_R1] = 1;
    nf_cpu_chain_open(chain, job->kernels, &groups);
    nf_cpu_chain_add_array(chain, NF_OP_LOAD, nf_cpu_coefficient_table(workspace, 0).scale,
                           NF_CPU_PER_GROUP);
}

void nf_cpu_open_uniform(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box)
{
    nf_cpu_chain *chain = &workspace->uniform;
    const int begin = job->pass->steps_before;
    open_from_results(job, workspace, chain, box);
    add_steps(job, workspace, chain, begin, begin + job->plan.uniform_steps, true);
    nf_cpu_chain_add_array(chain, NF_OP_STORE, nf_cpu_coefficient_table(workspace, 0).scale,
                           NF_CPU_PER_GROUP);
}

void nf_cpu_open_before_into(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                             const nf_cpu_box *box, const nf_view *holder)
{
    open_from_x(job, workspace, &workspace->before, box, job->pass->steps_before, true);
    if (holder == &job->pass->y)
        nf_cpu_chain_add(&workspace->before, NF_OP_STORE, holder, 0, 0);
}

/* Completes `after`, once it has its values. */
static void add_rest(const nf_cpu_job *job, nf_cpu_workspace *workspace, bool has_exponentials)
{
    const nf_pass *pass = job->pass;
    nf_cpu_chain *chain = &workspace->after;
    const int begin = pass->steps_before + job->plan.uniform_steps;
    const bool loads =
        pass->spreads && begin < pass->step_count && pass->steps[begin].op == NF_OP_LOAD;
    if (!nf_pass_reduces(pass) && !loads)
        add_coefficients(pass->statistic, chain, nf_cpu_coefficient_table(workspace, 0),
                         has_exponentials);
    add_steps(job, workspace, chain, begin, pass->step_count, true);
    add_store(job, chain, &pass->y);
}

void nf_cpu_open_after(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                       enum nf_cpu_source source)
{
    nf_cpu_chain *chain = &workspace->after;
    if (nf_pass_reduces(job->pass)) {
        open_from_results(job, workspace, chain, box);
    } else if (job->pass->spreads && source != NF_CPU_FROM_X) {
        open_chain(job, chain, box); /* the rest begins with a load */
    } else if (source == NF_CPU_FROM_X) {
        open_from_x(job, workspace, chain, box, job->pass->steps_before, true);
    } else {
        float *values =
            source == NF_CPU_FROM_HELD ? workspace->held : nf_cpu_exponentials(workspace);
        open_chain(job, chain, box);
        nf_cpu_chain_add_array(chain, NF_OP_LOAD, values, NF_CPU_PER_VALUE);
    }
    add_rest(job, workspace, source == NF_CPU_FROM_EXPONENTIALS);
}

void nf_cpu_open_adding(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box,
                        bool writes)
{
    open_from_x(job, workspace, &workspace->before, box, job->pass->steps_before, writes);
    nf_cpu_chain_add_array(&workspace->before, NF_OP_ADD, workspace->held, NF_CPU_PER_VALUE);
    nf_cpu_chain_add_array(&workspace->before, NF_OP_STORE, workspace->held, NF_CPU_PER_VALUE);
}

void nf_cpu_open_summing(const nf_cpu_job *job, nf_cpu_workspace *workspace, const nf_cpu_box *box)
{
    nf_cpu_open_adding(job, workspace, box, true);
    nf_cpu_box groups = *box;
    groups.size[NF_R0] = 1;
    nf_cpu_chain_open(&workspace->after, job->kernels, &groups);
    nf_cpu_chain_add_array(&workspace->after, NF_OP_LOAD, workspace->held, NF_CPU_PER_VALUE);
    const nf_view divisor = {nf_cpu_coefficient_table(workspace, 0).scale, .dtype = NF_F32};
    if (job->pass->statistic == NF_STAT_MEAN)
        nf_cpu_chain_add(&workspace->after, NF_OP_DIV, &divisor, 0, 0);
    add_rest(job, workspace, false);
}

void nf_cpu_open_after_from(const nf_cpu_job *job, nf_cpu_workspace *workspace,
                            const nf_cpu_box *box, const nf_view *holder)
{
    open_chain(job, &workspace->after, box);
    nf_cpu_chain_add(&workspace->after, NF_OP_LOAD, holder, 0, 0);
    add_rest(job, workspace, false);
}

#include "backend_cpu/rotation.h"

static void demote_main(nf_pass *pass)
{
    nf_pass_step *place = pass->steps + pass->steps_before;
    memmove(place + 1, place, (size_t)(pass->step_count++ - pass->steps_before) * sizeof *place);
    *place = (nf_pass_step){NF_CPU_OP_ROTATE, NF_NO_OPERAND, pass->eps,
                            .statistic = (uint8_t)pass->statistic};
    pass->statistic = NF_STAT_NONE;
    pass->steps_before = pass->step_count;
}

static void promote(nf_pass *pass, int index)
{
    nf_pass_step *step = pass->steps + index;
    pass->statistic = step->statistic;
    pass->eps = step->a;
    pass->spreads = NF_STAT_REDUCES(pass->statistic);
    pass->steps_before = index;
    pass->inner_count--;
    memmove(step, step + 1, (size_t)(--pass->step_count - index) * sizeof *step);
}

void nf_cpu_demote_rotations(nf_pass *pass)
{
    int last = -1;
    for (int i = 0; i < pass->steps_before; i++) {
        nf_pass_step *step = &pass->steps[i];
        if (step->op == NF_OP_STATISTIC && NF_STAT_ROTATES(step->statistic)) {
            step->op = NF_CPU_OP_ROTATE;
            pass->inner_count--;
        } else if (step->op == NF_OP_STATISTIC) {
            last = i;
        }
    }
    if (!NF_STAT_ROTATES(pass->statistic))
        return;
    demote_main(pass);
    if (last >= 0)
        promote(pass, last);
}

/* Tables --------------------------------------------------------------------------------------- */

enum { COS, SIN, POSITIONS, ARGUMENTS, LONGEST_TABLE = NF_CPU_LONGEST_ROTATION / 2 };

typedef struct tables {
    const nf_cpu_kernels *kernels;
    int count; /* of arguments: 0, 2 or 3 */
    const nf_pass_step *steps[ARGUMENTS];
    const nf_view *views[ARGUMENTS];
    const char *at[ARGUMENTS]; /* the current row's element */
    bool in_place;
} tables;

static void find_tables(const nf_pass *pass, const nf_pass_step *step, tables *t)
{
    static const int nearest_first[] = {SIN, COS, POSITIONS};
    for (t->count = 0; t->count < ARGUMENTS && step > pass->steps; t->count++) {
        if ((--step)->op != NF_OP_ARGUMENT)
            break;
        t->steps[nearest_first[t->count]] = step;
        t->views[nearest_first[t->count]] = &pass->operands[step->operand];
    }
    t->in_place = t->count > SIN && t->views[COS]->dtype == t->views[SIN]->dtype &&
                  nf_is_floating(t->views[COS]->dtype) && t->views[COS]->stride[NF_R1] == 1 &&
                  t->views[SIN]->stride[NF_R1] == 1;
}

static int64_t bytes_along(const nf_view *view, int axis)
{
    return view->stride[axis] * element_bytes(view->dtype);
}

/* Copies one row of a table that the kernel can't use where it lies. A NULL row is all NaN. */
static void stage_table(const tables *t, int which, const char *row, int pairs, float *stage)
{
    nf_cpu_walk walk = {.origin = (char *)row, .dtype = t->views[which]->dtype, .rank = 1};
    walk.size[0] = pairs;
    walk.stride[0] = bytes_along(t->views[which], NF_R1);
    if (row)
        t->kernels->gather(&walk, stage, pairs);
    for (int i = 0; !row && i < pairs; i++)
        stage[i] = NAN;
}

/* Turns rows that have one position, if any, and one row of the tables unless those are in place.
 */
static void turn_rows(const tables *t, nf_cpu_turn *turn)
{
    float stages[2][LONGEST_TABLE + NF_CPU_SLACK];
    const bool is_indexed = t->count > POSITIONS;
    const int64_t position =
        is_indexed ? read_index(t->at[POSITIONS], t->views[POSITIONS]->dtype) : 0;
    const bool exists = !is_indexed || (position >= 0 && (double)position < t->steps[COS]->a);
    turn->dtype = t->in_place && exists ? t->views[COS]->dtype : NF_F32;
    for (int i = COS; i <= SIN; i++) {
        const int64_t pitch = t->steps[i]->pitch * element_bytes(t->views[i]->dtype);
        turn->tables[i] = exists ? t->at[i] + position * pitch : NULL;
        turn->pitches[i] = t->in_place && exists ? bytes_along(t->views[i], NF_K2) : 0;
        if (!t->in_place || !exists) {
            stage_table(t, i, turn->tables[i], turn->pairs, stages[i]);
            turn->tables[i] = (const char *)stages[i];
        }
    }
    t->kernels->turn(turn);
    turn->tables[COS] = turn->tables[SIN] = NULL;
    turn->values += (int64_t)turn->rows * turn->width;
}

/* Turns `rows` neighbours along K2, from the one at `index` on. */
static void turn_series(tables *t, const int64_t *index, int rows, nf_cpu_turn *turn)
{
    bool together = true;
    for (int i = 0; i < t->count; i++) {
        const nf_view *view = t->views[i];
        int64_t offset = view->offset;
        for (int axis = NF_K0; axis <= NF_K2; axis++)
            offset += index[axis] * bytes_along(view, axis);
        t->at[i] = (const char *)view->data + offset;
        together &= view->stride[NF_K2] == 0 || (t->in_place && i != POSITIONS);
    }
    turn->rows = together ? rows : 1;
    turn_rows(t, turn);
    for (int row = turn->rows; row < rows; row++) {
        for (int i = 0; i < t->count; i++)
            t->at[i] += bytes_along(t->views[i], NF_K2);
        turn_rows(t, turn);
    }
}

void nf_cpu_rotate(const nf_cpu_kernels *kernels, const nf_pass *pass, const nf_pass_step *step,
                   const nf_cpu_box *box, int64_t first, int64_t rows, float *values,
                   bool backwards)
{
    nf_cpu_turn turn = {values,
                        (int)rows,
                        (int)box->size[NF_R1],
                        (int)step->a,
                        step->statistic == NF_STAT_ROTATE_PAIRS,
                        backwards,
                        .dtype = NF_F32};
    tables t = {.kernels = kernels};
    find_tables(pass, step, &t);
    if (t.count <= SIN) {
        kernels->turn(&turn);
        return;
    }
    for (int64_t series; rows > 0; rows -= series, first += series) {
        const int64_t slab = first / box->size[NF_K2], k2 = first % box->size[NF_K2];
        const int64_t index[] = {box->start[NF_K0] + slab / box->size[NF_K1],
                                 box->start[NF_K1] + slab % box->size[NF_K1],
                                 box->start[NF_K2] + k2};
        series = min_i64(rows, box->size[NF_K2] - k2);
        turn_series(&t, index, (int)series, &turn);
    }
}

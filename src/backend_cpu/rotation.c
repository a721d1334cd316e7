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
}

static char *row_at(const nf_view *view, const int64_t *index)
{
    int64_t offset = view->offset;
    for (int axis = NF_K0; axis <= NF_K2; axis++)
        offset += index[axis] * bytes_along(view, axis);
    return (char *)view->data + offset;
}

/* Turns `rows` neighbours along K2, from the one at `index` on. */
static void turn_series(tables *t, const int64_t *index, int rows, nf_cpu_turn *turn)
{
    if (t->count <= SIN) {
        turn->rows = rows;
        t->kernels->turn(turn);
        return;
    }
    bool together = true;
    for (int i = 0; i < t->count; i++) {
        const nf_view *view = t->views[i];
        t->at[i] = row_at(view, index);
        together &= view->stride[NF_K2] == 0 || (t->in_place && i != POSITIONS);
    }
    turn->rows = together ? rows : 1;
    turn_rows(t, turn);
    for (int row = turn->rows; row < rows; row++) {
        for (int i = 0; i < t->count; i++)
            t->at[i] += bytes_along(t->views[i], NF_K2);
        turn->from += turn->from_pitch;
        turn->to += turn->to_pitch;
        turn_rows(t, turn);
    }
}

/* Gives how many rows from number `first` on are neighbours along K2, and the first one's index. */
static int series_at(const nf_cpu_box *box, int64_t first, int64_t rows, int64_t *index)
{
    const int64_t slab = first / box->size[NF_K2], k2 = first % box->size[NF_K2];
    index[NF_K0] = box->start[NF_K0] + slab / box->size[NF_K1];
    index[NF_K1] = box->start[NF_K1] + slab % box->size[NF_K1];
    index[NF_K2] = box->start[NF_K2] + k2;
    return (int)min_i64(min_i64(rows, INT32_MAX), box->size[NF_K2] - k2);
}

static nf_cpu_turn turn_of(const nf_pass_step *step, nf_dtype row_dtype, bool backwards)
{
    return (nf_cpu_turn){.row_dtype = row_dtype,
                         .pairs = (int)step->a,
                         .interleaved = step->statistic == NF_STAT_ROTATE_PAIRS,
                         .backwards = backwards,
                         .dtype = NF_F32};
}

void nf_cpu_rotate(const nf_cpu_kernels *kernels, const nf_pass *pass, const nf_pass_step *step,
                   const nf_cpu_box *box, int64_t first, int64_t rows, float *values,
                   bool backwards)
{
    nf_cpu_turn turn = turn_of(step, NF_F32, backwards);
    turn.from_pitch = turn.to_pitch = box->size[NF_R1] * (int64_t)sizeof(float);
    tables t = {.kernels = kernels};
    find_tables(pass, step, &t);
    int64_t index[NF_R0] = {0};
    for (int64_t done = 0, series; done < rows; done += series) {
        series = t.count <= SIN ? rows : series_at(box, first + done, rows - done, index);
        turn.from = turn.to = (char *)values + done * turn.to_pitch;
        turn_series(&t, index, (int)series, &turn);
    }
}

/* Lone rotations ------------------------------------------------------------------------------- */

bool nf_cpu_is_lone_rotation(const nf_pass *pass, const nf_view *from, const nf_view *to)
{
    const int last = pass->step_count - 1;
    const nf_dtype dtype = from->dtype;
    bool is_lone = last >= 0 && pass->steps[last].op == NF_CPU_OP_ROTATE &&
                   pass->statistic == NF_STAT_NONE &&
                   2 * (int64_t)pass->steps[last].a == pass->size[NF_R1] &&
                   (dtype == NF_F32 || dtype == NF_BF16) && to->dtype == dtype &&
                   from->stride[NF_R1] == 1 && to->stride[NF_R1] == 1;
    for (int i = 0; i < last && is_lone; i++) {
        is_lone = pass->steps[i].op == NF_OP_ARGUMENT &&
                  pass->operands[pass->steps[i].operand].dtype != NF_F16;
    }
    return is_lone;
}

void nf_cpu_rotate_alone(const nf_cpu_kernels *kernels, const nf_pass *pass, const nf_cpu_box *box,
                         int64_t first, int64_t rows, bool backwards, bool prefetches)
{
    const nf_pass_step *step = &pass->steps[pass->step_count - 1];
    nf_cpu_turn turn = turn_of(step, pass->x.dtype, backwards);
    turn.from_pitch = bytes_along(&pass->x, NF_K2);
    turn.to_pitch = bytes_along(&pass->y, NF_K2);
    turn.ahead = prefetches ? NF_CPU_PREFETCH_BYTES / 2 : 0;
    tables t = {.kernels = kernels};
    find_tables(pass, step, &t);
    int64_t index[NF_R0];
    for (int64_t done = 0, series; done < rows; done += series) {
        series = series_at(box, first + done, rows - done, index);
        turn.from = row_at(&pass->x, index);
        turn.to = row_at(&pass->y, index);
        turn_series(&t, index, (int)series, &turn);
    }
}

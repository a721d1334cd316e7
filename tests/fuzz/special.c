/* Decodes the special steps. */
#include "choices.h"

#include <math.h>

static int64_t choose_long(input *in, int64_t usual)
{
    static const int64_t others[] = {
        0, -1, INT64_C(1) << 32, INT64_C(1) << 60, -(INT64_C(1) << 60), INT64_MAX, INT64_MIN};
    return one_in(in, 16) ? PICK(in, others) : usual;
}

static numbers indices_below(input *in, int64_t limit, int64_t stray)
{
    const bool is_short = stray == (int32_t)stray && one_in(in, 2);
    return (numbers){is_short ? NF_I32 : NF_I64, limit, stray};
}

static void add_operand(call *c, ref_step *step, enum ref_slot slot, content use, numbers kind)
{
    if (takes_kept(c))
        step->kept[slot] = choose_kept(c);
    else
        add_tensor_of(c, slot, choose_operand_shape(c->arena.in, &c->result), use, kind);
}

/* Adds a tensor whose shape the step fixes. */
static void add_own(call *c, const ref_step *step, enum ref_slot slot, content use, numbers kind)
{
    ref_shape shape;
    ref_special_shape(step, slot, &c->result, &shape);
    add_tensor_of(c, slot, shape, use, kind);
}

static void decode_selection(call *c, ref_step *step)
{
    input *in = c->arena.in;
    step->a = choose_scalar(c, step->op != REF_DROPOUT && one_in(in, 4) ? -INFINITY : 0.25f);
    step->offset = choose_long(in, below(in, 12) - 3);
    step->window = choose_long(in, below(in, 6));
    if (step->op == REF_DROPOUT)
        add_own(c, step, REF_OPERAND, INDICES, (numbers){NF_I64, INT64_C(1) << 36, -5});
    if (REF_IS_MASK(step->op))
        add_operand(c, step, REF_OPERAND, INDICES, (numbers){NF_BOOL, .limit = 2});
    if (step->op == REF_WHERE && !one_in(in, 3))
        add_operand(c, step, REF_BIAS, ANY_VALUES, any_numbers(in));
}

static void decode_rotation(call *c, ref_step *step)
{
    input *in = c->arena.in;
    ref_shape rows = c->result;
    step->interleaved = one_in(in, 2);
    if (step->op == REF_ROTATE_HALF || rows.rank == 0)
        return;
    const int64_t half = rows.size[--rows.rank] / 2;
    const int64_t pairs = one_in(in, 3) ? half * below(in, 256) / 255 : half;
    ref_shape table = choose_operand_shape(in, &rows);
    if (one_in(in, 2)) {
        const int count = below(in, 10);
        add_tensor_of(c, REF_INDICES, table, INDICES, indices_below(in, count, 0));
        table = (ref_shape){1, {count}};
    }
    table.size[table.rank++] = pairs;
    add_tensor_of(c, REF_OPERAND, table, ANY_VALUES, (numbers){0});
    add_tensor_of(c, REF_BIAS, table, ANY_VALUES, (numbers){0});
}

static void decode_pool(call *c, ref_step *step)
{
    input *in = c->arena.in;
    nf_pool_options *pool = &step->pool;
    const int least = c->result.rank > 3 ? c->result.rank - 2 : 1;
    step->dimensions = choose_integer(in, least + below(in, 2));
    for (int i = 0; i < 3; i++) {
        const int kernel = 1 + below(in, 4);
        pool->kernel[i] = choose_integer(in, kernel);
        if (step->op >= REF_ADAPTIVE_MAX_POOL)
            continue;
        pool->stride[i] = choose_integer(in, below(in, 4));
        pool->padding[i] = choose_integer(in, below(in, kernel / 2 + 1));
        pool->dilation[i] = choose_integer(in, step->op == REF_MAX_POOL ? below(in, 4) : 0);
    }
    pool->ceil_mode = one_in(in, 3);
    pool->exclude_padding = step->op == REF_AVG_POOL && one_in(in, 3);
    pool->divisor = step->op == REF_AVG_POOL ? choose_integer(in, 0) : 0;
}

/* Says whether the value has the axis. */
static bool choose_axis(call *c, ref_step *step)
{
    input *in = c->arena.in;
    const int rank = c->result.rank;
    const int axis = rank == 0 || one_in(in, 32) ? below(in, 2 * NF_MAX_RANK) - NF_MAX_RANK
                                                 : below(in, 2 * rank) - rank;
    step->axes = REF_AXIS(axis);
    return axis >= -rank && axis < rank;
}

static void decode_extreme(call *c, ref_step *step)
{
    input *in = c->arena.in;
    step->keep_axes = one_in(in, 2);
    if (choose_axis(c, step) && step->op <= REF_MIN && !one_in(in, 3))
        add_own(c, step, REF_INDICES, OUTPUT, indices_below(in, 0, 0));
}

static void decode_loss(call *c, ref_step *step)
{
    input *in = c->arena.in;
    step->reduction = choose_integer(in, NF_NO_REDUCTION + below(in, 3));
    step->ignore_index = choose_long(in, one_in(in, 4) ? 1 : -100);
    step->a = choose_scalar(c, one_in(in, 2) ? 0.25f : 0);
    if (!choose_axis(c, step))
        return;
    const int64_t classes = c->result.size[ref_axis_of(step, c->result.rank)];
    add_own(c, step, REF_INDICES, INDICES, indices_below(in, classes, step->ignore_index));
    if (one_in(in, 2))
        add_own(c, step, REF_OPERAND, POSITIVE_VALUES, (numbers){0});
    if (one_in(in, 2)) {
        step->stats = REF_SAVE_STATS;
        add_own(c, step, REF_RECORDS, OUTPUT_RECORDS, (numbers){0});
    }
}

static void decode_quantizer(call *c, ref_step *step)
{
    input *in = c->arena.in;
    const int rank = c->result.rank;
    step->dtype = choose_integer(in, NF_I8 + below(in, 3));
    step->eps = choose_scalar(c, 1e-6f);
    if (step->op == REF_QUANTIZE) {
        add_operand(c, step, REF_OPERAND, POSITIVE_VALUES, (numbers){0});
    } else if (rank > 0) {
        const int divisor = one_in(in, 2) ? choose_divisor(in, c->result.size[rank - 1]) : 0;
        step->group = choose_integer(in, divisor);
        if (step->group >= 0)
            add_own(c, step, REF_OPERAND, OUTPUT, (numbers){0});
    }
}

void decode_special(call *c, ref_step *step)
{
    if (step->op <= REF_DROPOUT)
        decode_selection(c, step);
    else if (step->op <= REF_ROTATE_HALF)
        decode_rotation(c, step);
    else if (REF_IS_POOL(step->op))
        decode_pool(c, step);
    else if (REF_IS_EXTREME(step->op))
        decode_extreme(c, step);
    else if (step->op == REF_CROSS_ENTROPY)
        decode_loss(c, step);
    else
        decode_quantizer(c, step);
}

/* Draws the special steps, and the dtypes that are not floating. */
#include "forward/generator.h"
#include "harness/suite.h"

enum { WIDEST_ROTATION = 1024, WIDEST_ON_LLVMPIPE = 256, LONGEST_KERNEL = 5 };

void vary_dtype(generator *g, tensor_spec *spec)
{
    if (g->kind.with_special_steps && one_in(g, 5))
        spec->dtype = other_dtypes[below(g, COUNT(other_dtypes))];
}

static tensor_spec random_of(generator *g, nf_dtype dtype, unsigned along, bool is_written)
{
    tensor_spec spec = random_tensor(g, along, is_written);
    spec.dtype = dtype;
    return spec;
}

static tensor_spec random_indices(generator *g, unsigned along, bool is_written)
{
    return random_of(g, one_in(g, 2) ? NF_I32 : NF_I64, along, is_written);
}

static unsigned operand_axes(generator *g)
{
    return one_in(g, 3) ? EVERY_AXIS : random_axes(g) | NO_AXIS;
}

static unsigned one_axis(generator *g)
{
    return one_in(g, 2) ? LAST : AXIS(below(g, 2 * g->value.rank) - g->value.rank);
}

bool draw_selection(generator *g, case_step *made)
{
    *made = (case_step){.step.op = op_between(g, REF_MASKED_FILL, REF_DROPOUT)};
    ref_step *step = &made->step;
    step->a = (float)(1 + below(g, 60)) / 100;
    if (step->op == REF_DROPOUT) {
        made->operand.along = NO_AXIS;
    } else if (step->op == REF_CAUSAL_MASK) {
        if (g->value.rank < 2)
            return false;
        const int64_t keys = g->value.size[g->value.rank - 1];
        step->offset = below(g, keys + 2) - 2;
        step->window = one_in(g, 2) ? 1 + below(g, keys) : 0;
    } else {
        made->operand = random_of(g, NF_BOOL, operand_axes(g), false);
    }
    if (step->op == REF_WHERE && !one_in(g, 3)) {
        made->bias = random_tensor(g, operand_axes(g), false);
        vary_dtype(g, &made->bias);
    }
    return true;
}

static bool draw_rotation(generator *g, case_step *made)
{
    const int64_t width = g->value.size[g->value.rank - 1];
    made->step.interleaved = one_in(g, 2);
    if (width < 2 || width > (target_is_llvmpipe() ? WIDEST_ON_LLVMPIPE : WIDEST_ROTATION))
        return false;
    made->step.op = width % 2 == 0 && one_in(g, 4) ? REF_ROTATE_HALF : REF_ROPE;
    if (made->step.op == REF_ROTATE_HALF)
        return true;
    const unsigned along = operand_axes(g);
    made->pairs = one_in(g, 3) ? 1 + below(g, width / 2) : 0;
    made->operand = random_tensor(g, along, false);
    made->bias = one_in(g, 4) ? random_tensor(g, along, false) : made->operand;
    if (one_in(g, 2))
        made->indices = random_indices(g, along, false);
    return true;
}

static void draw_windows(generator *g, ref_step *step, int i, int64_t length)
{
    nf_pool_options *pool = &step->pool;
    if (step->op >= REF_ADAPTIVE_MAX_POOL) {
        pool->kernel[i] = 1 + below(g, length < 12 ? length + 1 : 12);
        return;
    }
    const int dilation = step->op == REF_MAX_POOL && one_in(g, 4) ? 2 + below(g, 2) : 1;
    const int64_t most = (length - 1) / dilation + 1;
    pool->kernel[i] = 1 + below(g, most < LONGEST_KERNEL ? most : LONGEST_KERNEL);
    pool->stride[i] = below(g, 4);
    pool->padding[i] = below(g, pool->kernel[i] / 2 + 1);
    pool->dilation[i] = dilation;
}

static bool draw_pool(generator *g, ref_step *step)
{
    const int rank = g->value.rank;
    step->op = op_between(g, REF_MAX_POOL, one_in(g, 2) ? REF_AVG_POOL : REF_ADAPTIVE_AVG_POOL);
    step->dimensions = 1 + below(g, 3);
    if (rank < step->dimensions || rank > step->dimensions + 2)
        return false;
    for (int i = 0; i < step->dimensions; i++)
        draw_windows(g, step, i, g->value.size[rank - step->dimensions + i]);
    step->pool.ceil_mode = one_in(g, 3);
    step->pool.exclude_padding = step->op == REF_AVG_POOL && one_in(g, 3);
    step->pool.divisor = step->op == REF_AVG_POOL && one_in(g, 6) ? 3 : 0;
    return true;
}

static void draw_extreme(generator *g, case_step *made)
{
    made->step.op = op_between(g, REF_MAX, g->kind.backward ? REF_MIN : REF_ARGMIN);
    made->step.axes = one_axis(g);
    made->step.keep_axes = one_in(g, 2);
    if (made->step.op <= REF_MIN && !one_in(g, 3))
        made->indices = random_indices(g, EVERY_AXIS, true);
}

bool draw_special(generator *g, case_step *made)
{
    const int family = g->value.rank > 0 ? below(g, 8) : 0;
    *made = (case_step){0};
    if (family < 3)
        return draw_selection(g, made);
    if (family < 5)
        return draw_rotation(g, made);
    if (family < 7)
        return draw_pool(g, &made->step);
    draw_extreme(g, made);
    return true;
}

static void draw_loss(generator *g, case_step *made)
{
    *made = (case_step){.step = {REF_CROSS_ENTROPY, .axes = one_axis(g)}};
    made->step.reduction = NF_NO_REDUCTION + below(g, 3);
    made->step.ignore_index = one_in(g, 3) ? below(g, 3) : -100;
    made->step.a = one_in(g, 2) ? 0.2f : 0;
    made->indices = random_indices(g, EVERY_AXIS, false);
    if (one_in(g, 2))
        made->operand = random_tensor(g, EVERY_AXIS, false);
    if (one_in(g, 2)) {
        made->step.stats = REF_SAVE_STATS;
        made->records = (tensor_spec){FULL, .layout.shift = below(g, 2)};
    }
}

static void draw_quantizer(generator *g, case_step *made)
{
    *made = (case_step){.step = {one_in(g, 3) ? REF_QUANTIZE : REF_QUANTIZE_DYNAMIC, .eps = 1e-3f}};
    made->step.dtype = NF_I8 + below(g, 3);
    made->operand = random_tensor(g, operand_axes(g), made->step.op == REF_QUANTIZE_DYNAMIC);
    if (g->value.rank == NF_MAX_RANK || one_in(g, 2))
        return;
    made->step.group = 1 + below(g, 128);
    while (g->value.size[g->value.rank - 1] % made->step.group)
        made->step.group--;
}

bool draw_ending(generator *g, case_step *made)
{
    if (g->value.rank == 0)
        return false;
    (g->kind.backward || one_in(g, 2) ? draw_loss : draw_quantizer)(g, made);
    return true;
}

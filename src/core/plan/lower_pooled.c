/* A transposed convolution whose result is only summed over H and W.
 *
 * Without padding, every input meets every tap somewhere in the output. So the sum over an output
 * plane is, over the input channels, the sum of the input plane times the sum of the taps, and the
 * convolution need not run. Any padding cuts at least the first input's first tap.
 *
 * A plane's sum can overflow where the convolution, with small weights, does not. So each input
 * plane is reduced to its *share*: its sum over the size of an output plane, which is at most its
 * mean. Shares times taps then add up to the output plane's mean.
 *
 * The shares are multiplied by each tap rather than by the taps' sum. That saves a launch, and an
 * infinity in x still meets taps of both signs, as it would in the convolution. */
#include "core/plan/lowering.h"

/* Up to this many terms one pass multiplies and sums them all in about the time of a launch. More
 * are worth a matrix product and a pass after it. */
enum { MAX_DIRECT_TERMS = 1 << 22 };

/* That product leaves a sum for each tap in scratch: at most 128 MiB of them. */
enum { MAX_TAP_SUMS = 1 << 25 };

/* The axes of the draft that sums the terms. Channels are counted within a group. */
enum { SAMPLE, GROUP, OUT, TAP_ROW, TAP_COLUMN, IN };

static unsigned plane_axes(const nf_shape *shape)
{
    return 3U << (shape->rank - 2);
}

static int64_t plane_size(const nf_shape *shape)
{
    return shape->size[shape->rank - 2] * shape->size[shape->rank - 1];
}

static int64_t batch_of(const nf_shape *shape)
{
    return shape->rank == 4 ? shape->size[0] : 1;
}

bool nf_is_pooled_convolution(const nf_chain *chain, int index)
{
    const nf_step *step = &chain->steps[index];
    if (step->kind != NF_STEP_CONV_TRANSPOSE2D || index + 1 == chain->count ||
        (step[1].kind != NF_STEP_SUM && step[1].kind != NF_STEP_MEAN))
        return false;

    const nf_shape *input = &chain->shapes[index];
    const nf_conv_options options = nf_conv_options_of(step);
    return options.padding[0] == 0 && options.padding[1] == 0 &&
           !(plane_axes(input) & ~chain->axes[index + 1]) && !nf_is_empty(input) &&
           !nf_is_empty(&chain->shapes[index + 1]) &&
           nf_elements(step->tensors[NF_WEIGHT]) <= NF_MAX_EXTENT / batch_of(input);
}

static void clear_unused_strides(const nf_draft *draft, nf_draft_view *view)
{
    for (int axis = 0; axis < NF_DRAFT_AXES; axis++)
        view->stride[axis] = draft->size[axis] > 1 ? view->stride[axis] : 0;
}

/* A draft that reads each weight for each sample, and sums over the taps. */
static void begin_terms(const nf_step *step, int64_t batch, nf_draft *terms)
{
    const nf_tensor *weight = step->tensors[NF_WEIGHT];
    const int64_t groups = nf_conv_options_of(step).groups;
    nf_draft_clear(terms);
    terms->size[SAMPLE] = batch;
    terms->size[GROUP] = groups;
    terms->size[IN] = weight->shape[0] / groups;

    nf_draft_view *x = nf_draft_add_view(terms, NF_VIEW_X);
    *x = (nf_draft_view){weight->data, (int64_t)weight->offset, weight->dtype, {0}};
    x->stride[IN] = weight->strides[0];
    x->stride[GROUP] = groups > 1 ? weight->strides[0] * terms->size[IN] : 0;
    for (int axis = 1; axis < 4; axis++) {
        terms->size[OUT + axis - 1] = weight->shape[axis];
        x->stride[OUT + axis - 1] = weight->strides[axis];
    }
    clear_unused_strides(terms, x);

    terms->statistic = NF_STAT_SUM;
    terms->reduced = 1U << TAP_ROW | 1U << TAP_COLUMN;
    terms->batch_axis = SAMPLE;
}

/* The draft multiplies by the planes' shares itself, and sums over the input channels too. */
static void multiply_in_pass(const nf_draft_view *planes, nf_draft *terms)
{
    nf_draft_view operand = {planes->data, planes->offset, NF_F32, {0}};
    operand.stride[SAMPLE] = terms->size[GROUP] * terms->size[IN];
    operand.stride[GROUP] = terms->size[IN];
    operand.stride[IN] = 1;
    clear_unused_strides(terms, &operand);
    nf_draft_add_step(terms, (nf_pass_step){.op = NF_OP_MUL}, &operand);
    terms->steps_before = 1;
    terms->reduced |= 1U << IN;
}

/* Gives the draft a row-major y in `buffer`, over the listed axes. */
static nf_status end_in_buffer(nf_plan *plan, int buffer, nf_axis_order order, nf_draft *draft)
{
    nf_draft_view *y = nf_draft_add_view(draft, NF_VIEW_Y);
    NF_TRY(nf_dense_view(plan, buffer, NF_F32, draft, &order, 0, y));
    clear_unused_strides(draft, y);
    return NF_OK;
}

/* The weight as a Linear's, with an output for each channel and tap; copied unless row-major. */
static nf_status flatten_weight(nf_plan *plan, const nf_tensor *weight, const nf_draft *terms,
                                nf_factor *factor)
{
    nf_draft_view view = terms->views[NF_VIEW_X];
    if (!nf_is_row_major(weight)) {
        nf_draft copy = *terms;
        copy.size[SAMPLE] = 1;
        copy.statistic = NF_STAT_NONE;
        copy.reduced = 0;
        const nf_axis_order order = {4, {IN, OUT, TAP_ROW, TAP_COLUMN}, NULL};
        NF_TRY(end_in_buffer(plan, NF_BUFFER_GATHERED, order, &copy));
        NF_TRY(nf_emit(plan, &copy));
        view = copy.views[NF_VIEW_Y];
    }
    *factor = (nf_factor){view.data, view.offset, view.dtype, {1, view.stride[IN]}};
    return NF_OK;
}

/* A Linear sums over the input channels, and the draft is left to read what it writes. */
static nf_status multiply_by_linear(nf_lowering *state, const nf_step *step, nf_draft *terms)
{
    nf_plan *plan = state->plan;
    const nf_tensor *weight = step->tensors[NF_WEIGHT];
    const nf_draft_view *planes = &state->draft.views[NF_VIEW_X];
    nf_product product = {
        .kind = NF_PRODUCT_LINEAR,
        .linear = {terms->size[SAMPLE], nf_elements(weight) / terms->size[IN], terms->size[IN]},
        .x = {planes->data, planes->offset, NF_F32, {terms->size[IN], 1}},
    };
    NF_TRY(flatten_weight(plan, weight, terms, &product.weight));

    terms->size[IN] = 1;
    state->source = nf_other_buffer(state->source);
    const nf_axis_order order = {4, {SAMPLE, OUT, TAP_ROW, TAP_COLUMN}, NULL};
    NF_TRY(end_in_buffer(plan, state->source, order, terms));
    terms->views[NF_VIEW_X] = terms->views[NF_VIEW_Y];

    nf_draft matrix;
    nf_draft_clear(&matrix);
    matrix.size[NF_PLACE_H] = product.linear.m;
    matrix.size[NF_PLACE_W] = product.linear.n;
    NF_TRY(end_in_buffer(plan, state->source, (nf_axis_order){2, {NF_PLACE_H, NF_PLACE_W}, NULL},
                         &matrix));
    nf_collapse_product(&matrix, &product, &plan->launch);
    return plan->visit(plan);
}

/* From the input planes' shares in scratch to the output planes' means there, both row-major. */
static nf_status sum_terms(nf_lowering *state, const nf_step *step, nf_draft_view *sums)
{
    nf_draft terms;
    begin_terms(step, batch_of(state->shape), &terms);
    const int64_t count = nf_multiply_sizes(NF_DRAFT_AXES, terms.size);
    if (terms.size[GROUP] == 1 && count > MAX_DIRECT_TERMS &&
        count / terms.size[IN] <= MAX_TAP_SUMS)
        NF_TRY(multiply_by_linear(state, step, &terms));
    else
        multiply_in_pass(&state->draft.views[NF_VIEW_X], &terms);

    state->source = nf_other_buffer(state->source);
    const nf_axis_order order = {3, {SAMPLE, GROUP, OUT}, NULL};
    NF_TRY(end_in_buffer(state->plan, state->source, order, &terms));
    *sums = terms.views[NF_VIEW_Y];
    return nf_emit(state->plan, &terms);
}

/* Leaves the shares in scratch, and the state at the shape `pooled`. */
static nf_status reduce_planes(nf_lowering *state, int64_t outputs)
{
    const nf_shape *input = state->shape;
    const double ratio = (double)plane_size(input) / (double)outputs;
    NF_TRY(nf_add_statistic(state, NF_STAT_MEAN, 0, plane_axes(input)));
    state->pooled = *input;
    state->pooled.size[input->rank - 2] = state->pooled.size[input->rank - 1] = 1;
    state->shape = &state->pooled;
    NF_TRY(nf_add_step(state, (nf_pass_step){.op = NF_OP_MUL, .b = (float)ratio}));
    return nf_spill_as(state, NF_F32, NF_ROW_MAJOR);
}

static void begin_from_sums(nf_lowering *state, const nf_shape *shape, const nf_draft_view *sums)
{
    const int source = state->source;
    nf_begin_draft(state, shape);
    state->source = source;

    nf_tensor x = {.data = sums->data, .offset = (uint64_t)sums->offset, .dtype = NF_F32};
    for (; x.rank < shape->rank; x.rank++)
        x.shape[x.rank] = shape->size[x.rank];
    nf_set_row_major_strides(&x);
    nf_attach(state, NF_VIEW_X, &x, NF_ALL_AXES);
}

nf_status nf_lower_pooled_convolution(nf_lowering *state, int index)
{
    const nf_chain *chain = &state->plan->chain;
    const nf_step *step = &chain->steps[index];
    const nf_shape *result = &chain->shapes[index + 1];
    const bool is_mean = step[1].kind == NF_STEP_MEAN;
    if (state->plan->text)
        nf_text_append(state->plan->text,
                       "step %d (conv_transpose2d) is not computed: by algebra, its %s over H and "
                       "W comes from each input plane's sum times the taps\n",
                       index, is_mean ? "mean" : "sum");

    const int64_t outputs = plane_size(result);
    nf_draft_view sums;
    NF_TRY(reduce_planes(state, outputs));
    NF_TRY(sum_terms(state, step, &sums));

    const int channels = result->rank - 3;
    const bool only_planes = chain->axes[index + 1] == plane_axes(result);
    state->pooled.size[channels] = result->size[channels];
    begin_from_sums(state, only_planes ? &chain->shapes[index + 2] : &state->pooled, &sums);

    /* The bias is in every output, so it is added to their mean. */
    NF_TRY(nf_add_operand(state, NF_OP_ADD, 0, step->tensors[NF_BIAS], chain->weight_axes[index]));
    if (!is_mean)
        NF_TRY(nf_add_step(state, (nf_pass_step){.op = NF_OP_MUL, .b = (float)outputs}));
    return NF_OK;
}

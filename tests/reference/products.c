/* Linear and ConvTranspose2d, term by term. */
#include "reference/internal.h"

/* Of sum(abs(terms)). TF32's covers two factors that are each cut to 11 bits. */
#define F32_ALLOWANCE 1e-6
#define HALF_ALLOWANCE 1e-4
#define TF32_ALLOWANCE 2e-3

static int64_t or_one(int value)
{
    return value ? value : 1;
}

static int output_axis(const ref_step *step, const ref_shape *value)
{
    return value->rank - (step->op == REF_LINEAR ? 1 : 3);
}

ref_shape ref_product_operand_shape(const ref_step *step, enum ref_slot slot,
                                    const ref_shape *value)
{
    int64_t inputs = value->size[output_axis(step, value)];
    if (slot == REF_BIAS)
        return (ref_shape){1, {step->outputs}};
    if (step->op == REF_LINEAR)
        return (ref_shape){2, {step->outputs, inputs}};
    return (ref_shape){
        4, {inputs, step->outputs / or_one(step->groups), step->taps[0], step->taps[1]}};
}

ref_shape ref_product_result_shape(const ref_step *step, const ref_shape *value)
{
    ref_shape shape = *value;
    shape.size[output_axis(step, value)] = step->outputs;
    for (int axis = 0; step->op == REF_CONV_TRANSPOSE2D && axis < 2; axis++) {
        int64_t *size = &shape.size[shape.rank - 2 + axis];
        *size = (*size - 1) * or_one(step->stride[axis]) +
                (step->taps[axis] - 1) * or_one(step->dilation[axis]) + step->output_padding[axis] -
                2 * (int64_t)step->padding[axis] + 1;
    }
    return shape;
}

nf_step ref_make_product(const ref_step *step, const nf_tensor *const tensors[REF_SLOTS])
{
    nf_conv_options options = {.size = sizeof options, .groups = step->groups};
    for (int axis = 0; axis < 2; axis++) {
        options.stride[axis] = step->stride[axis];
        options.padding[axis] = step->padding[axis];
        options.output_padding[axis] = step->output_padding[axis];
        options.dilation[axis] = step->dilation[axis];
    }
    nf_step made = step->op == REF_LINEAR
                       ? nf_linear(tensors[REF_OPERAND], tensors[REF_BIAS])
                       : nf_conv_transpose2d(tensors[REF_OPERAND], tensors[REF_BIAS], &options);
    return step->tf32 ? nf_allow_tf32(made) : made;
}

static bool fits(const ref_array *array, nf_dtype dtype)
{
    for (int64_t i = 0, count = ref_count(&array->shape); i < count; i++)
        if (isfinite(array->value[i]) && ref_round(array->value[i], dtype) != array->value[i])
            return false;
    return true;
}

/* Arrays have no dtype, so a 16-bit product is known by its factors' values. */
static double allowance_of(const ref_step *step, const ref_array *v, const ref_array *weight)
{
    if ((fits(v, NF_BF16) && fits(weight, NF_BF16)) || (fits(v, NF_F16) && fits(weight, NF_F16)))
        return HALF_ALLOWANCE;
    return step->tf32 ? TF32_ALLOWANCE : F32_ALLOWANCE;
}

/* In both products an input's bound is what each unit of abs(weight) adds to an output's. */
static void add_dot_products(const ref_array *v, const ref_array *weight, ref_array *out)
{
    int64_t n = weight->shape.size[0], k = weight->shape.size[1];
    for (int64_t i = 0, count = ref_count(&out->shape); i < count; i++) {
        const double *x = v->value + i / n * k, *bounds = v->bound + i / n * k;
        const double *w = weight->value + i % n * k;
        double sum = 0, bound = 0;
        for (int64_t j = 0; j < k; j++) {
            sum += x[j] * w[j];
            bound += bounds[j] * fabs(w[j]);
        }
        out->value[i] = sum;
        out->bound[i] = bound;
    }
}

/* Adds input plane `from` times one tap to output plane `to`. */
static void add_tap(const ref_step *step, const ref_array *v, int64_t from, int tap, double weight,
                    ref_array *out, int64_t to)
{
    const int64_t *in_size = &v->shape.size[v->shape.rank - 2];
    const int64_t *out_size = &out->shape.size[out->shape.rank - 2];
    int64_t top = tap / step->taps[1] * or_one(step->dilation[0]) - step->padding[0];
    int64_t left = tap % step->taps[1] * or_one(step->dilation[1]) - step->padding[1];
    int64_t down = or_one(step->stride[0]), across = or_one(step->stride[1]);
    for (int64_t h = 0, row = top; h < in_size[0] && row < out_size[0]; h++, row += down) {
        int64_t i = (from * in_size[0] + h) * in_size[1],
                o = (to * out_size[0] + row) * out_size[1];
        for (int64_t w = 0, column = left; row >= 0 && w < in_size[1]; w++, column += across) {
            if (column < 0 || column >= out_size[1])
                continue;
            out->value[o + column] += v->value[i + w] * weight;
            out->bound[o + column] += v->bound[i + w] * fabs(weight);
        }
    }
}

static void add_all_taps(const ref_step *step, const ref_array *v, const ref_array *weight,
                         ref_array *out)
{
    int64_t inputs = weight->shape.size[0], per_group = weight->shape.size[1];
    int64_t batch = v->shape.rank == 4 ? v->shape.size[0] : 1;
    int taps = step->taps[0] * step->taps[1];
    for (int64_t from = 0; from < batch * inputs; from++) {
        int64_t group = from / (inputs / or_one(step->groups)); /* counted across the batch */
        const double *w = weight->value + from % inputs * per_group * taps;
        for (int64_t channel = 0; channel < per_group; channel++)
            for (int tap = 0; tap < taps; tap++)
                add_tap(step, v, from, tap, *w++, out, group * per_group + channel);
    }
}

void ref_apply_product(const ref_step *step, ref_array *const arrays[REF_SLOTS], ref_array *v)
{
    const ref_array *weight = arrays[REF_OPERAND];
    double allowance = allowance_of(step, v, weight);
    for (int64_t i = 0, count = ref_count(&v->shape); i < count; i++)
        v->bound[i] += allowance * fabs(v->value[i]);

    ref_array out = ref_zeros(ref_product_result_shape(step, &v->shape));
    int64_t plane = 1;
    if (step->op == REF_LINEAR) {
        add_dot_products(v, weight, &out);
    } else {
        add_all_taps(step, v, weight, &out);
        plane = out.shape.size[out.shape.rank - 2] * out.shape.size[out.shape.rank - 1];
    }

    double relative = allowance == HALF_ALLOWANCE ? 0 : 1e-5;
    for (int64_t i = 0, count = ref_count(&out.shape); i < count; i++) {
        double bias = ref_at_or(arrays[REF_BIAS], i / plane % step->outputs, 0).value;
        double r = out.value[i] + bias;
        ref_set(&out, i, r, out.bound[i] + allowance * fabs(bias) + relative * fabs(r));
    }
    ref_free(v);
    *v = out;
}

void ref_pull_linear(const ref_step *step, ref_array *const arrays[REF_SLOTS],
                     ref_array *const gradients[REF_SLOTS], const ref_array *v, const ref_array *g,
                     ref_array *dv)
{
    const ref_array *weight = arrays[REF_OPERAND];
    int64_t n = weight->shape.size[0], k = weight->shape.size[1];
    for (int64_t i = 0, count = ref_count(&g->shape); i < count; i++) {
        ref_number factor = ref_at(g, i);
        ref_add_to(gradients[REF_BIAS], i % n, factor);
        if (step->tf32)
            factor.bound += TF32_ALLOWANCE * fabs(factor.value);
        for (int64_t j = 0, row = i / n * k, output = i % n * k; j < k; j++) {
            ref_add_to(dv, row + j, ref_scaled(factor, weight->value[output + j]));
            ref_add_to(gradients[REF_OPERAND], output + j, ref_times(factor, ref_at(v, row + j)));
        }
    }
}

#include "harness/defaults.h"

enum { TABLE_ROWS = 37 }; /* that positions choose from */

void set_default_data(tensor_spec *spec, double mean, double spread)
{
    if (spec->mean == 0 && spec->spread == 0) {
        spec->mean = mean;
        spec->spread = spread;
    }
}

/* Like an operand that a user would write, it has no leading axes of size 1. */
static ref_shape shape_along(unsigned axes, const ref_shape *value)
{
    ref_shape shape = {0};
    for (int axis = 0; axis < value->rank; axis++) {
        bool varies = axes & (AXIS(axis) | AXIS(axis - value->rank));
        if (varies || shape.rank > 0)
            shape.size[shape.rank++] = varies ? value->size[axis] : 1;
    }
    return shape;
}

static ref_shape shape_for_rope(const case_step *from, enum ref_slot slot, const ref_shape *value)
{
    const int64_t pairs = from->pairs ? from->pairs : value->size[value->rank - 1] / 2;
    if (slot != REF_INDICES && spec_is_present(&from->indices))
        return (ref_shape){2, {TABLE_ROWS, pairs}};
    ref_shape shape = shape_along(from->tensors[slot].along | LAST, value);
    shape.size[shape.rank - 1] = slot == REF_INDICES ? 0 : pairs;
    shape.rank -= slot == REF_INDICES;
    return shape;
}

static ref_shape default_shape(const case_step *from, enum ref_slot slot, const ref_shape *value)
{
    const ref_step *step = &from->step;
    ref_shape shape;
    if (REF_IS_PRODUCT(step->op))
        return ref_product_operand_shape(step, slot, value);
    if (REF_IS_NORM(step->op) || (slot == REF_RECORDS && !REF_IS_SPECIAL(step->op)))
        return ref_norm_shape(step, slot, value);
    if (step->op == REF_ROPE)
        return shape_for_rope(from, slot, value);
    if (ref_special_shape(step, slot, value, &shape))
        return shape;
    return shape_along(from->tensors[slot].along, value);
}

static void settle_data(const ref_step *step, enum ref_slot slot, const ref_shape *value,
                        tensor_spec *spec)
{
    if (slot == REF_OPERAND && REF_IS_PRODUCT(step->op)) {
        /* Such a weight keeps the result about as large as the value. */
        double terms = 1 + (double)ref_count(&spec->shape) / (double)(step->outputs + 1);
        set_default_data(spec, 1 / terms, 1 / sqrt(terms));
    } else if (slot == REF_INDICES && step->op == REF_CROSS_ENTROPY) {
        spec->limit = value->size[ref_axis_of(step, value->rank)];
        spec->stray = spec->stray ? spec->stray : step->ignore_index;
    } else if (slot == REF_INDICES) {
        spec->limit = TABLE_ROWS;
    } else if (slot == REF_RUNNING_VAR || step->op == REF_DIV || step->op == REF_CROSS_ENTROPY) {
        set_default_data(spec, 1.5, 0.3);
    } else if (step->op == REF_DROPOUT) {
        set_default_data(spec, 0, 0x1p45); /* of either sign, and in both words of the key */
    } else if (step->op == REF_QUANTIZE) {
        set_default_data(spec, 0.02, 0.004);
    } else if (spec->dtype == NF_BOOL) {
        spec->limit = 2;
    }
}

tensor_spec settle_spec(const case_step *from, enum ref_slot slot, const ref_shape *value)
{
    tensor_spec spec = from->tensors[slot];
    if (spec.shape.rank == 0)
        spec.shape = default_shape(from, slot, value);
    if (!spec.dtype)
        spec.dtype = ref_role_of(&from->step, slot).dtype;
    settle_data(&from->step, slot, value, &spec);
    return spec;
}

/* Most steps need no row here: their name finds their reference, and their category their
 * parameters. */
#include "signatures.h"

#include "core/check/step_table.h"
#include "core/runtime/message.h"

#include <math.h>
#include <string.h>

/* clang-format off */
#define NUMBER(name, usual) {ARGUMENT_A, name, usual}
#define AXIS(usual) {ARGUMENT_AXIS, "axis", usual}
#define AXES {ARGUMENT_AXES, "axes", "-1"}
#define TENSOR(name) {ARGUMENT_OPERAND, name, NULL}
#define LIMITS(min, max) {NUMBER("min", min), {ARGUMENT_B, "max", max}}
#define WITH_SCALAR(ID) [NF_STEP_##ID##_SCALAR] = {{NUMBER("operand", "2")}, {.op = REF_##ID}}
#define GATE(ID, activation, half) [NF_STEP_##ID] = {{AXIS("-1")}, {.op = REF_##activation, .gate = NF_##half##_HALF}}
#define POOL(ID, usual) [NF_STEP_##ID] = {.parameters = {{ARGUMENT_SIZE, "size", usual}}}
#define TAKES(ID, ...) [NF_STEP_##ID] = {.parameters = {__VA_ARGS__}}

static const struct signature {
    parameter parameters[MAX_PARAMETERS + 1];
    ref_step recipe; /* what differs from the reference's step of the same name */
} signatures[NF_STEP_KIND_COUNT] = {
    TAKES(GROUP_NORM, {ARGUMENT_GROUPS, "groups", "32"}),
    [NF_STEP_SAFE_SOFTMAX] = {{AXES}, {.op = REF_SOFTMAX, .is_safe = true}},
    [NF_STEP_VAR] = {{AXES}, {.a = 1}},
    [NF_STEP_STD] = {{AXES}, {.a = 1}},
    TAKES(VECTOR_NORM, NUMBER("order", "2"), AXES),
    WITH_SCALAR(ADD), WITH_SCALAR(SUB), WITH_SCALAR(MUL), WITH_SCALAR(DIV),
    WITH_SCALAR(MINIMUM), WITH_SCALAR(MAXIMUM),
    TAKES(MUL_OFFSET, NUMBER("offset", "1"), TENSOR("weight")),
    TAKES(MODULATE, TENSOR("scale")),
    TAKES(POW, NUMBER("exponent", "2")),
    TAKES(ROUND, {ARGUMENT_FLOATING_DTYPE, "dtype", NULL}),
    TAKES(STORE, {ARGUMENT_FLOATING_DTYPE, "dtype", NULL}),
    TAKES(KEEP, {ARGUMENT_KEPT, "number", "0"}),
    TAKES(LOAD, TENSOR("source")),
    TAKES(LEAKY_RELU, NUMBER("slope", "0.01")),
    TAKES(ELU, NUMBER("alpha", "1")),
    [NF_STEP_CLAMP] = {.parameters = LIMITS("-1", "1")},
    [NF_STEP_HARDTANH] = {.parameters = LIMITS("-1", "1")},
    TAKES(SOFTPLUS, NUMBER("beta", "1"), {ARGUMENT_B, "threshold", "20"}),
    [NF_STEP_GATE] = {{{ARGUMENT_ACTIVATION, "activation", "silu"}, AXIS("-1")}, {.op = REF_SILU, .gate = NF_FIRST_HALF}},
    GATE(GLU, SIGMOID, SECOND), GATE(SWIGLU, SILU, FIRST), GATE(GEGLU, GELU, FIRST), GATE(REGLU, RELU, FIRST),
    TAKES(LINEAR, {ARGUMENT_OUTPUTS, "outputs", NULL}),
    TAKES(CONV_TRANSPOSE2D, {ARGUMENT_OUTPUTS, "outputs", NULL}, {ARGUMENT_SIZE, "size", "3"}),
    TAKES(MASKED_FILL, TENSOR("mask"), NUMBER("value", "-inf")),
    TAKES(WHERE, TENSOR("condition")),
    [NF_STEP_WHERE_SCALAR] = {{TENSOR("condition"), NUMBER("other", "0")}, {.op = REF_WHERE}},
    [NF_STEP_CAUSAL_MASK] = {{{ARGUMENT_SIZE, "window", "0"}}, {.a = -INFINITY}},
    TAKES(DROPOUT, NUMBER("p", "0.1")),
    TAKES(ROPE, AXIS("-2")),
    POOL(MAX_POOL, "2"), POOL(AVG_POOL, "2"), POOL(ADAPTIVE_MAX_POOL, "1"), POOL(ADAPTIVE_AVG_POOL, "1"),
    [NF_STEP_CROSS_ENTROPY] = {{AXIS("-1")}, {.reduction = NF_MEAN, .ignore_index = -100}},
    TAKES(QUANTIZE, {ARGUMENT_QUANTIZED_DTYPE, "dtype", "f8_e4m3"}),
    TAKES(QUANTIZE_DYNAMIC, {ARGUMENT_QUANTIZED_DTYPE, "dtype", "f8_e4m3"}, {ARGUMENT_SIZE, "group", "0"}),
};
/* clang-format on */

const parameter *parameters_of(int kind)
{
    static const parameter axes[2] = {AXES}, axis[2] = {AXIS("-1")},
                           operand[2] = {TENSOR("operand")};
    const parameter *own = signatures[kind].parameters;
    if (own->name)
        return own;
    switch (nf_step_kinds[kind].category) {
    case NF_CATEGORY_AXIS_NORM:
    case NF_CATEGORY_REDUCTION:
        return axes;
    case NF_CATEGORY_EXTREME:
        return axis;
    case NF_CATEGORY_OPERAND:
        return operand;
    default:
        return own;
    }
}

ref_step recipe_of(int kind)
{
    ref_step recipe = signatures[kind].recipe;
    /* Random values are no records to merge. */
    for (ref_op op = REF_LAYER_NORM; op <= REF_LAST_SPECIAL && !recipe.op; op++)
        if (op != REF_MERGE_STATS && strcmp(ref_op_name(op), nf_step_kinds[kind].name) == 0)
            recipe.op = op;
    recipe.eps = 1e-5f;
    recipe.momentum = 0.1f;
    recipe.keep_axes = true;
    recipe.scales_dtype = NF_F32;
    return recipe;
}

void describe_signature(int kind, char *words, size_t capacity)
{
    nf_text text = {.data = words, .capacity = capacity};
    const parameter *first = parameters_of(kind);
    nf_text_append(&text, "%s", nf_step_kinds[kind].name);
    for (const parameter *p = first; p->name; p++)
        nf_text_append(&text, "%s%s%s%s%s", p == first ? "(" : ", ", p->name, p->usual ? "=" : "",
                       p->usual ? p->usual : "", p[1].name ? "" : ")");
}

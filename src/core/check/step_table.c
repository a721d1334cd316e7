#include "core/check/step_table.h"

#include "core/tensor/dtypes.h"

typedef const nf_role roles[NF_STEP_TENSORS];

/* clang-format off */
#define FLOATING(text) {.name = (text), .dtypes = NF_FLOATING_DTYPES}
#define ANY(text) {.name = (text), .dtypes = NF_ALL_DTYPES}
#define BOOLEAN(text) {.name = (text), .dtypes = 1 << NF_BOOL}
#define CONSTANT(text, mask) {.name = (text), .dtypes = (mask), .is_constant = true}
#define WRITTEN(text, mask) {.name = (text), .dtypes = (mask), .is_constant = true, .is_written = true}
#define RECORDS [NF_RECORDS] = {.name = "records", .dtypes = NF_ALL_DTYPES}

static roles none = {{.name = NULL}};
static roles operand = {ANY("operand")};
static roles weight = {FLOATING("weight")};
static roles target = {ANY("target")};
static roles source = {ANY("source")};
static roles modulation = {FLOATING("scale"), FLOATING("shift")};
static roles factors = {FLOATING("weight"), FLOATING("bias")};
static roles recorded = {RECORDS};
static roles winners = {[NF_RECORDS] = {.name = "records", .dtypes = 1 << NF_BF16 | 1 << NF_F32}};
static roles weighted = {FLOATING("weight"), RECORDS};
static roles affine = {FLOATING("weight"), FLOATING("bias"), RECORDS};
static roles frozen = {FLOATING("weight"), FLOATING("bias"), FLOATING("running_mean"), FLOATING("running_var")};
static roles running = {FLOATING("weight"), FLOATING("bias"), FLOATING("running_mean"), FLOATING("running_var"), RECORDS};
static roles mask = {BOOLEAN("mask")};
static roles condition = {BOOLEAN("condition")};
static roles choice = {BOOLEAN("condition"), ANY("other")};
static roles seed = {CONSTANT("seed", 1 << NF_I64)};
static roles drawn = {ANY("seed"), ANY("random bits")};
static roles tables = {CONSTANT("cos", NF_FLOATING_DTYPES), CONSTANT("sin", NF_FLOATING_DTYPES),
                       CONSTANT("positions", NF_INDEX_DTYPES)};
static roles indices = {WRITTEN("indices", NF_INDEX_DTYPES)};
static roles labelled = {CONSTANT("weight", NF_FLOATING_DTYPES),
                         [NF_INDICES] = CONSTANT("labels", NF_INDEX_DTYPES), RECORDS};
static roles scale = {FLOATING("scale")};
static roles scales = {WRITTEN("scales", NF_FLOATING_DTYPES)};
/* clang-format on */

#define ROW(ID, name, parameters, category, tensors, lowers_to)                                    \
    [NF_STEP_##ID] = {#name, (tensors), NF_CATEGORY_##category, (lowers_to)},

const nf_step_kind nf_step_kinds[NF_ALL_KINDS] = {NF_STEP_KINDS(ROW) NF_OWN_STEP_KINDS(ROW)};

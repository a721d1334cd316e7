#include "core/check/step_table.h"

typedef const char *const tensor_names[NF_STEP_TENSORS];

static tensor_names none = {NULL};
static tensor_names operand = {"operand"};
static tensor_names weight = {"weight"};
static tensor_names target = {"target"};
static tensor_names source = {"source"};
static tensor_names modulation = {"scale", "shift"};
static tensor_names factors = {"weight", "bias"};
static tensor_names weighted = {"weight", [NF_RECORDS] = "records"};
static tensor_names affine = {"weight", "bias", [NF_RECORDS] = "records"};
static tensor_names frozen = {"weight", "bias", "running_mean", "running_var"};
static tensor_names running = {"weight", "bias", "running_mean", "running_var", "records"};

#define ROW(ID, name, parameters, category, tensors, lowers_to)                                    \
    [NF_STEP_##ID] = {#name, (tensors), NF_CATEGORY_##category, (lowers_to)},

const nf_step_kind nf_step_kinds[NF_STEP_KIND_COUNT] = {NF_STEP_KINDS(ROW)};

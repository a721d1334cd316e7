#include "workloads.h"

#include "core/runtime/message.h"

#include <inttypes.h>
#include <string.h>

/* clang-format off */
#define STEP(name, over) {.op = REF_##name, .axes = (over)}
#define NORM(name, over) {.op = REF_##name, .axes = (over), .eps = 1e-5f, .momentum = 0.1f}
#define GROUP_NORM(count, over) {.op = REF_GROUP_NORM, .axes = (over), .groups = (count), .eps = 1e-5f}
#define RELU {.op = REF_RELU}
#define SILU {.op = REF_SILU}
#define GELU {.op = REF_GELU}
#define KEPT(name, over) {.op = REF_##name, .axes = (over), .keep_axes = true}
#define SCALAR(name, value) {.op = REF_##name, .a = (value)}
#define LINEAR(count) {.op = REF_LINEAR, .outputs = (count)}
#define W3_CONVOLUTION {.op = REF_CONV_TRANSPOSE2D, .outputs = 128, .taps = {3, 3}}
#define W5_TAIL SCALAR(SUB, 2), SCALAR(MUL, 1.5f), RELU

const workload workloads[] = {
    {"w1", "LayerNorm over C, H and W", TABLE_GPU | TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {16, 64, 256, 256}, .steps = {NORM(LAYER_NORM, CHW)}},
    {"w2", "training BatchNorm", TABLE_GPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {64, 64, 512, 512}, .steps = {NORM(BATCH_NORM_TRAINING, NHW)}},
    {"w3", "ConvTranspose2d to 128, mean, add, logsumexp, sum, multiply (by algebra)", TABLE_GPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {16, 64, 512, 512},
     .steps = {W3_CONVOLUTION, KEPT(MEAN, HW), STEP(ADD, REF_AXIS(1)), KEPT(LOGSUMEXP, REF_AXIS(1)),
      STEP(SUM, HW), SCALAR(MUL, 10)}},
    {"w4", "Linear to 8192, GroupNorm(256), SiLU, multiply, SiLU", TABLE_GPU | TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {1024, 8192},
     .steps = {LINEAR(8192), GROUP_NORM(256, 0), SILU, STEP(MUL, ROW), SILU}},
    {"w5", "Linear to 8192, subtract, multiply, ReLU", TABLE_GPU | TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {1024, 8192}, .steps = {LINEAR(8192), W5_TAIL}},
    {"w4-tail", "GroupNorm(256), SiLU, multiply, SiLU", TABLE_GPU | TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {1024, 8192},
     .steps = {GROUP_NORM(256, 0), SILU, STEP(MUL, ROW), SILU}},
    {"ln-768", "LayerNorm", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {32768, 768}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"ln-4k", "LayerNorm", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4096}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"ln-64k", "LayerNorm", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {2048, 65536}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"add-rms", "add, store, RMSNorm", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4096},
     .steps = {STEP(ADD, MATRIX), STEP(STORE, MATRIX), NORM(RMS_NORM, ROW)}},
    {"swiglu", "SiLU(a) * b", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4096}, .steps = {SILU, STEP(MUL, MATRIX)}},
    {"softmax", "softmax", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {2048, 131072}, .steps = {STEP(SOFTMAX, ROW)}},
    {"gn-unet", "GroupNorm(32), SiLU", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 4, {8, 320, 128, 128}, .steps = {GROUP_NORM(32, HW), SILU}},
    {"gn-vae", "GroupNorm(32), SiLU", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 4, {1, 128, 1024, 1024}, .steps = {GROUP_NORM(32, HW), SILU}},
    {"gn-unet-nhwc", "GroupNorm(32), SiLU, channels-last", TABLE_GPU,
     NF_BF16, LAYOUT_CHANNELS_LAST, 4, {8, 320, 128, 128}, .steps = {GROUP_NORM(32, HW), SILU}},
    {"gn-vae-nhwc", "GroupNorm(32), SiLU, channels-last", TABLE_GPU,
     NF_BF16, LAYOUT_CHANNELS_LAST, 4, {1, 128, 1024, 1024}, .steps = {GROUP_NORM(32, HW), SILU}},
    {"bn-nhwc", "training BatchNorm, ReLU, channels-last", TABLE_GPU,
     NF_BF16, LAYOUT_CHANNELS_LAST, 4, {256, 256, 56, 56},
     .steps = {NORM(BATCH_NORM_TRAINING, NHW), RELU}},
    {"ln-4k-back", "LayerNorm, backward", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4096}, .steps = {NORM(LAYER_NORM, ROW)},
     .backward = true},
    {"add-rms-back", "add, store, RMSNorm, backward", TABLE_GPU,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4096},
     .steps = {STEP(ADD, MATRIX), STEP(STORE, MATRIX), NORM(RMS_NORM, ROW)}, .backward = true},
    {"gn-unet-nhwc-back", "GroupNorm(32), SiLU, channels-last, backward", TABLE_GPU,
     NF_BF16, LAYOUT_CHANNELS_LAST, 4, {8, 320, 128, 128}, .steps = {GROUP_NORM(32, HW), SILU},
     .backward = true},

    {"cpu-bn", "training BatchNorm", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {16, 64, 256, 256}, .steps = {NORM(BATCH_NORM_TRAINING, NHW)}},
    {"cpu-ln", "LayerNorm", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {8192, 4096}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"cpu-ln-cached", "LayerNorm that fits the cache", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {512, 768}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"cpu-rms", "RMSNorm", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {8192, 4096}, .steps = {NORM(RMS_NORM, ROW)}},
    {"cpu-token", "add, RMSNorm of one token", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {1, 4096}, .steps = {STEP(ADD, MATRIX), NORM(RMS_NORM, ROW)}},
    {"cpu-gn", "GroupNorm(32), SiLU", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {2, 320, 64, 64}, .steps = {GROUP_NORM(32, HW), SILU}},
    {"cpu-softmax", "softmax", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {8192, 4096}, .steps = {STEP(SOFTMAX, ROW)}},
    {"cpu-gelu", "GELU by erf", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {8192, 4096}, .steps = {GELU}},
    {"cpu-ln-back", "LayerNorm, backward", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {8192, 4096}, .steps = {NORM(LAYER_NORM, ROW)}, .backward = true},
    {"cpu-gn-back", "GroupNorm(32), SiLU, backward", TABLE_CPU,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {2, 320, 64, 64}, .steps = {GROUP_NORM(32, HW), SILU},
     .backward = true},

    {"w3-conv", "ConvTranspose2d to 128", 0,
     NF_F32, LAYOUT_ROW_MAJOR, 4, {16, 64, 512, 512}, .steps = {W3_CONVOLUTION}},
    {"w5-tf32", "Linear to 8192 in TF32, subtract, multiply, ReLU", 0,
     NF_F32, LAYOUT_ROW_MAJOR, 2, {1024, 8192},
     .steps = {{.op = REF_LINEAR, .outputs = 8192, .tf32 = true}, W5_TAIL}},
    {"linear-bf16", "Linear to 8192, subtract, multiply, ReLU", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {1024, 8192}, .steps = {LINEAR(8192), W5_TAIL}},
    {"linear-token", "Linear to 4096 of one token", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {1, 4096}, .steps = {LINEAR(4096)}},
    {"qk-norm", "RMSNorm of each head of Q in a QKV buffer", 0,
     NF_BF16, LAYOUT_QKV_SLICE, 3, {8192, 32, 128}, .steps = {NORM(RMS_NORM, REF_AXIS(2))}},
    {"ln-channels", "LayerNorm over C of NCHW", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 4, {64, 192, 56, 56}, .steps = {NORM(LAYER_NORM, REF_AXIS(1))}},
    {"avg-pool", "global average pool", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 4, {256, 1024, 14, 14},
     .steps = {KEPT(MEAN, HW)}},
    {"ln-odd", "LayerNorm, odd row length", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 2, {16384, 4099}, .steps = {NORM(LAYER_NORM, ROW)}},
    {"adaln", "LayerNorm, scale and shift per sample", 0,
     NF_BF16, LAYOUT_ROW_MAJOR, 3, {32, 1024, 1152},
     .steps = {NORM(LAYER_NORM, REF_AXIS(2)), STEP(MODULATE, REF_AXIS(0) | REF_AXIS(2))}},
    {"bn-eval-nhwc", "inference BatchNorm, ReLU, channels-last", 0,
     NF_BF16, LAYOUT_CHANNELS_LAST, 4, {64, 256, 56, 56}, .steps = {NORM(BATCH_NORM, 0), RELU}},
};
/* clang-format on */

const int workload_count = sizeof workloads / sizeof *workloads;

const workload *workload_find(const char *name)
{
    for (int i = 0; i < workload_count; i++)
        if (strcmp(workloads[i].name, name) == 0)
            return &workloads[i];
    return NULL;
}

nf_status workload_parse(const char *text, const workload **row)
{
    const char *names[COUNT(workloads)];
    for (int i = 0; i < workload_count; i++)
        names[i] = workloads[i].name;
    int index;
    const nf_status status = find_name(text, "workload", names, workload_count, &index);
    *row = &workloads[index];
    if (status == NF_OK)
        return NF_OK;
    return nf_fail(status, "%s (%s). 'normfuse bench --list' has them all", nf_last_error(),
                   (*row)->title);
}

void describe_shape(const workload *row, char *words, size_t capacity)
{
    nf_text text = {.data = words, .capacity = capacity};
    for (int axis = 0; axis < row->rank; axis++)
        nf_text_append(&text, "%s%" PRId64, axis ? " x " : "", row->shape[axis]);
}

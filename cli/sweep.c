#include "sweep.h"

#include "core/runtime/message.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { X_BYTES = 64 << 20 }; /* of most points: with y, more than any cache holds */

static const ref_step layer_norm = {.op = REF_LAYER_NORM, .axes = ROW, .eps = 1e-5f};
static const ref_step silu = {.op = REF_SILU};

static int64_t x_values(nf_dtype dtype)
{
    return X_BYTES / (int64_t)nf_dtype_size(dtype);
}

/* Names the point after `family` and the number that the series varies. */
static void add_point(sweep *s, const char *family, int64_t number, const workload *row)
{
    sweep_point *point = &s->points[s->count++];
    *point = (sweep_point){.row = *row};
    snprintf(point->name, sizeof point->name, "%s-%" PRId64, family, number);
    char shape[48];
    describe_shape(row, shape, sizeof shape);
    snprintf(point->title, sizeof point->title, "%s, %s", row->title, shape);
    point->row.name = point->name;
    point->row.title = point->title;
}

static void add_lengths(sweep *s, nf_dtype dtype)
{
    static const int64_t lengths[] = {8,     13,    32,     49,      100,     128,    197,
                                      256,   513,   1000,   2047,    4096,    4099,   16384,
                                      32769, 65536, 262147, 1048576, 4194301, 4194304};
    const workload rows[] = {
        {.name = "ln", .title = "LayerNorm", .steps = {layer_norm}},
        {.name = "sm", .title = "softmax", .steps = {{.op = REF_SOFTMAX, .axes = ROW}}},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        for (int i = 0; i < COUNT(lengths); i++) {
            workload row = rows[r];
            row.dtype = dtype;
            row.rank = 2;
            row.shape[0] = x_values(dtype) / lengths[i];
            row.shape[1] = lengths[i];
            add_point(s, row.name, lengths[i], &row);
        }
    }
}

static void add_tenfolds(sweep *s, workload row, int64_t largest)
{
    for (row.shape[0] = 1; row.shape[0] <= largest; row.shape[0] *= 10)
        add_point(s, row.name, row.shape[0], &row);
}

static void add_batches(sweep *s, nf_dtype dtype)
{
    const int64_t size = (int64_t)nf_dtype_size(dtype);
    const ref_step group_norm = {.op = REF_GROUP_NORM, .axes = HW, .groups = 32, .eps = 1e-5f};
    const workload rows = {.name = "rows",
                           .title = "LayerNorm",
                           .dtype = dtype,
                           .rank = 2,
                           .shape = {1, 14336 / size},
                           .steps = {layer_norm}};
    const workload images = {.name = "images",
                             .title = "GroupNorm(32), SiLU, channels-last",
                             .dtype = dtype,
                             .layout = LAYOUT_CHANNELS_LAST,
                             .rank = 4,
                             .shape = {1, 128, 2048 / size, 512},
                             .steps = {group_norm, silu}};
    add_tenfolds(s, rows, 100000);
    add_tenfolds(s, images, 10);
}

static void add_channels(sweep *s, nf_dtype dtype)
{
    enum { BATCH = 8 };
    static const int counts[][2] = {{3, 1},    {24, 8},   {96, 32}, {100, 10},
                                    {320, 32}, {1000, 8}, {1283, 1}}; /* channels and groups */
    const ref_step batch_norm = {
        .op = REF_BATCH_NORM_TRAINING, .axes = NHW, .eps = 1e-5f, .momentum = 0.1f};
    const ref_step group_norm = {.op = REF_GROUP_NORM, .axes = HW, .eps = 1e-5f};
    const ref_step relu = {.op = REF_RELU};
    const workload rows[] = {
        {.name = "gn", .title = "GroupNorm, SiLU", .steps = {group_norm, silu}},
        {.name = "gn-nhwc",
         .title = "GroupNorm, SiLU, channels-last",
         .layout = LAYOUT_CHANNELS_LAST,
         .steps = {group_norm, silu}},
        {.name = "bn", .title = "training BatchNorm, ReLU", .steps = {batch_norm, relu}},
        {.name = "bn-nhwc",
         .title = "training BatchNorm, ReLU, channels-last",
         .layout = LAYOUT_CHANNELS_LAST,
         .steps = {batch_norm, relu}},
        {.name = "ln-c", .title = "LayerNorm over C of NCHW", .steps = {layer_norm}},
    };
    for (int r = 0; r < COUNT(rows); r++) {
        for (int i = 0; i < COUNT(counts); i++) {
            workload row = rows[r];
            row.dtype = dtype;
            row.rank = 4;
            row.shape[0] = BATCH;
            row.shape[1] = counts[i][0];
            row.shape[2] = row.shape[3] =
                (int64_t)sqrt((double)x_values(dtype) / BATCH / counts[i][0]);
            row.steps[0].groups = row.steps[0].op == REF_GROUP_NORM ? counts[i][1] : 0;
            add_point(s, row.name, counts[i][0], &row);
        }
    }
}

static void add_chains(sweep *s, nf_dtype dtype)
{
    enum { LENGTH = 4096 };
    const ref_step weight = {.op = REF_MUL, .axes = ROW}, bias = {.op = REF_ADD, .axes = ROW};
    const ref_step steps[MAX_CHAIN - 1] = {
        weight, silu, bias, {.op = REF_RELU}, {.op = REF_SUB, .a = 2}, silu, weight, bias};
    for (int after_norm = 0; after_norm < 2; after_norm++) {
        for (int count = 0; count <= COUNT(steps); count++) {
            workload row = {.title =
                                after_norm ? "LayerNorm and pointwise steps" : "pointwise steps",
                            .dtype = dtype,
                            .rank = 2,
                            .shape = {x_values(dtype) / LENGTH, LENGTH}};
            if (after_norm)
                row.steps[0] = layer_norm;
            memcpy(row.steps + after_norm, steps, (size_t)count * sizeof *steps);
            add_point(s, after_norm ? "ln-steps" : "steps", count, &row);
        }
    }
}

/* In the order of their bits. */
static const struct {
    const char *name;
    void (*add)(sweep *s, nf_dtype dtype);
} all_series[] = {{"lengths", add_lengths},
                  {"batches", add_batches},
                  {"channels", add_channels},
                  {"chains", add_chains}};

nf_status sweep_find(const char *name, unsigned *series)
{
    const char *names[COUNT(all_series) + 1] = {[COUNT(all_series)] = "all"};
    for (int i = 0; i < COUNT(all_series); i++)
        names[i] = all_series[i].name;
    int index;
    NF_TRY(find_name(name, "series", names, COUNT(names), &index));
    *series |= index < COUNT(all_series) ? 1u << index : SWEEP_ALL;
    return NF_OK;
}

void sweep_make(sweep *s, unsigned series, nf_dtype dtype)
{
    s->count = 0;
    for (int i = 0; i < COUNT(all_series); i++)
        if (series >> i & 1)
            all_series[i].add(s, dtype);
}

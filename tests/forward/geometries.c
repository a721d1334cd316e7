/* Every geometry across lengths, statistics and dtypes, forward and backward. */
#include "harness/geometry.h"

static const nf_dtype both_widths[] = {NF_F32, NF_BF16};

static void check_length(const test_case *geometry, int64_t length, nf_dtype dtype)
{
    draft d;
    draft_geometry(&d, geometry, length, dtype);
    check_case(&d.c);
}

/* Back ends have special kernels for bare statistics, and a general one for the rest. */
static void surround_with_steps(draft *d)
{
    draft_prepend(d, (case_step)WITH(STORE, FULL));
    draft_prepend(d, (case_step)WITH(ADD, FULL));
    draft_add(d, (case_step)WITH(MUL, ALONG(AXIS(1))));
    draft_add(d, (case_step)OP(SOFTSIGN));
}

static void each_kernel_fuses_steps(const void *geometry)
{
    for (size_t width = 0; width < COUNT(both_widths); width++) {
        lengths each = kernel_lengths(geometry, both_widths[width]);
        for (int i = 0; i < each.count; i++) {
            draft d;
            draft_geometry(&d, geometry, each.at[i] + (int64_t)width, both_widths[width]);
            surround_with_steps(&d);
            check_case(&d.c);
        }
    }
}

static void each_kernel_is_right(const void *geometry)
{
    for (size_t type = 0; type < COUNT(all_dtypes); type++) {
        lengths each = kernel_lengths(geometry, all_dtypes[type]);
        for (int i = 0; i < each.count; i++)
            check_length(geometry, each.at[i], all_dtypes[type]);
    }
}

static void lengths_around_each_switch_are_right(const void *geometry)
{
    for (size_t width = 0; width < COUNT(both_widths); width++) {
        lengths switches = kernel_switches(geometry, both_widths[width]);
        for (int i = 0; i < switches.count; i++) {
            int64_t first = switches.at[i], last_whole = (first - 1) / 8 * 8;
            check_length(geometry, last_whole - 1, both_widths[width]);
            check_length(geometry, last_whole, both_widths[width]);
            check_length(geometry, last_whole + 1, both_widths[width]);
            if (first > last_whole + 1) {
                check_length(geometry, first - 1, both_widths[width]);
                check_length(geometry, first, both_widths[width]);
            }
        }
    }
}

static void lengths_around_powers_of_two_are_right(const void *geometry)
{
    static const int offsets[] = {-8, -1, 0, 1, 8};
    size_t turn = 0;
    for (int64_t length = 2; length < 8; length++)
        check_length(geometry, length, all_dtypes[turn++ % 3]);
    int64_t elements = ((const test_case *)geometry)->backward ? 1 << 15 : 1 << 17;
    for (int64_t power = 16; power <= length_for(geometry, elements); power *= 2)
        for (size_t i = 0; i < COUNT(offsets); i++)
            check_length(geometry, power + offsets[i], all_dtypes[turn++ % 3]);
}

static void check_statistics(const test_case *geometry, const ref_op *ops, size_t count)
{
    for (size_t op = 0; op < count; op++) {
        nf_dtype dtype = both_widths[op % 2];
        lengths each = kernel_lengths(geometry, dtype);
        for (int i = 0; i < each.count; i++) {
            draft d;
            draft_geometry(&d, geometry, each.at[i] + (int[]){0, 0, 4, 1, 1}[op % 5], dtype);
            draft_statistic(&d, ops[op]);
            d.c.y.dtype = REF_IS_REDUCTION(ops[op]) ? NF_F32 : dtype;
            if ((op / 2 + (size_t)i) % 2)
                surround_with_steps(&d);
            check_case(&d.c);
        }
    }
}

static void softmax_and_sum_are_right_in_each_kernel(const void *geometry)
{
    static const ref_op ops[] = {REF_SUM, REF_SOFTMAX};
    check_statistics(geometry, ops, COUNT(ops));
}

static void other_statistics_are_right_in_each_kernel(const void *geometry)
{
    static const ref_op ops[] = {REF_SOFTMAX,      REF_RMS_NORM,    REF_L1_NORMALIZE,
                                 REF_L2_NORMALIZE, REF_LOG_SOFTMAX, REF_MEAN,
                                 REF_LOGSUMEXP,    REF_AMAX,        REF_AMIN};
    check_statistics(geometry, ops, COUNT(ops));
}

static void every_mix_of_dtypes_is_right(const void *geometry)
{
    for (int mix = 0; mix < 27; mix++) {
        draft d;
        draft_geometry(&d, geometry, mix % 2 ? 40 : 43, all_dtypes[mix % 3]);
        d.c.y.dtype = all_dtypes[mix / 3 % 3];
        d.steps[0].operand.dtype = all_dtypes[mix / 9];
        d.steps[0].bias.dtype = d.steps[0].running_var.dtype = all_dtypes[(mix + mix / 9) % 3];
        d.c.x.gradient.dtype = all_dtypes[(mix + mix / 9) % 3];
        d.steps[0].operand.gradient.dtype = all_dtypes[mix / 3 % 3];
        if (mix % 4 == 0)
            draft_prepend(&d, (case_step)WITH(ADD, FULL, .dtype = all_dtypes[mix / 4 % 3]));
        check_case(&d.c);
    }
}

static void check_pointwise_lengths(bool backward)
{
    static const int offsets[] = {-8, -1, 0, 1, 8};
    int mix = 0;
    for (int64_t power = 16; power <= 1 << 16; power *= 2) {
        for (size_t i = 0; i < COUNT(offsets); i++, mix++) {
            unsigned along = (unsigned[]){EVERY_AXIS, LAST, AXIS(0), NO_AXIS}[mix % 4];
            check_case(&(test_case){
                .x = {SHAPE(3, power + offsets[i]), .dtype = all_dtypes[mix % 3]},
                .y = {.dtype = all_dtypes[mix / 3 % 3]},
                CHAIN(WITH(MUL, ALONG(along), .dtype = all_dtypes[mix / 9 % 3]), OP(RELU)),
                .backward = backward});
        }
    }
}

static void pointwise_chains_are_right_at_any_length(void)
{
    check_pointwise_lengths(false);
}

static void pointwise_backward_is_right_at_any_length(void)
{
    check_pointwise_lengths(true);
}

/* A GPU's block may write many such rows as one run of y, if y allows. The last block is not full.
 */
static void many_short_odd_rows_are_right(void)
{
    static const int64_t sizes[] = {3, 13, 18, 49, 99, 197, 509};
    static const layout layouts[] = {{.shift = 0}, {.shift = 1}, {.gap = {0, 1}}, {.order = "102"}};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (size_t y = 0; y < COUNT(layouts); y++) {
            check_case(&(test_case){.x = {SHAPE(3, 47, sizes[i])},
                                    .y = {.layout = layouts[y]},
                                    .dtype = all_dtypes[i % 3],
                                    CHAIN(LAYER_NORM(LAST))});
        }
        check_case(&(test_case){.x = {SHAPE(141, sizes[i]), .dtype = all_dtypes[i / 2 % 3]},
                                .y = {.dtype = all_dtypes[(i + 1) % 3]},
                                CHAIN(OP(SOFTMAX, OVER(LAST)), WITH(STORE, FULL))});
        check_case(&(test_case){.x = {SHAPE(141, sizes[i]), .name = 'x'},
                                .y = {.name = 'x'},
                                .dtype = NF_BF16,
                                CHAIN(OP(SOFTMAX, OVER(LAST)))});
    }
}

/* On a GPU, where a long odd row starts in y decides which thread takes which of its values. */
static void long_odd_rows_are_right_from_any_start(void)
{
    static const int64_t sizes[] = {2047, 2571, 65537};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (size_t width = 0; width < COUNT(both_widths); width++) {
            const int64_t rows = sizes[i] < 1 << 16 ? 16 : 2;
            check_case(&(test_case){.x = {SHAPE(2, rows, sizes[i])},
                                    .y = {.layout.shift = 5},
                                    .dtype = both_widths[width],
                                    CHAIN(BATCH_NORM(), OP(RELU))});
            check_case(&(test_case){.x = {SHAPE(rows, 2, sizes[i])},
                                    .dtype = both_widths[width],
                                    CHAIN(TRAINING_NORM())});
        }
    }
    /* These are too long for a cluster, too. */
    check_case(&(test_case){.x = {SHAPE(80, 2, 2047)}, .dtype = NF_BF16, CHAIN(TRAINING_NORM())});
    check_case(
        &(test_case){.x = {SHAPE(2, 131073)}, .dtype = NF_BF16, CHAIN(LAYER_NORM(LAST), OP(SILU))});
    check_case(
        &(test_case){.x = {SHAPE(2, 131073)}, .dtype = NF_F16, CHAIN(LAYER_NORM(LAST), OP(RELU))});
}

/* With a few channels, a GPU's thread has whole columns to itself. */
static void layer_norm_over_few_or_many_channels_is_right(void)
{
    static const int64_t planes[] = {1031, 1028, 2056};
    for (size_t i = 0; i < COUNT(planes); i++) {
        for (int64_t channels = 3; channels < 16; channels += 6) {
            check_case(&(test_case){.x = {SHAPE(2, channels, planes[i])},
                                    .dtype = channels == 9 ? NF_F16 : NF_BF16,
                                    CHAIN(LAYER_NORM(AXIS(1)))});
        }
        check_case(&(test_case){.x = {SHAPE(2, 3, planes[i])},
                                .dtype = NF_BF16,
                                CHAIN(LAYER_NORM(AXIS(1), SAVE_STATS))});
    }
    check_case(&(test_case){.x = {SHAPE(2, 96, 49)}, .dtype = NF_BF16, CHAIN(LAYER_NORM(AXIS(1)))});
}

/* Large enough for threads, several waves of blocks and stores that bypass the cache. */
static void outputs_larger_than_a_cache_are_right(void)
{
    check_case(&(test_case){.x = {SHAPE(1025, 4100)}, CHAIN(LAYER_NORM(LAST))});
    check_case(&(test_case){.x = {SHAPE(3, 64, 96, 96), CHANNELS_LAST},
                            .dtype = NF_BF16,
                            CHAIN(GROUP_NORM(32), OP(RELU))});
}

/* A weight's gradient comes from partial sums, whose number follows that of the groups. */
static void many_groups_sum_into_the_weights(const void *row)
{
    static const int64_t batches[] = {7, 64, 129, 1031};
    for (size_t i = 0; i < (target.quick ? 2 : COUNT(batches)); i++) {
        draft d;
        draft_geometry(&d, row, i % 2 ? 16 : 13, both_widths[i / 2]);
        d.c.x.shape.size[d.c.x.shape.size[0] > 3] *= batches[i];
        check_case(&d.c);
    }
}

static void backward_larger_than_a_cache_is_right(void)
{
    check_case(&(test_case){.x = {SHAPE(513, 4100)}, CHAIN(LAYER_NORM(LAST)), .backward = true});
    check_case(&(test_case){.x = {SHAPE(3, 64, 64, 64), CHANNELS_LAST},
                            .dtype = NF_BF16,
                            CHAIN(GROUP_NORM(32, SAVE_STATS), OP(SILU)),
                            .backward = true});
}

static void add_backward_tests(void)
{
    ADD_BACKWARD_TEST(each_kernel_is_right, NULL, QUICK);
    ADD_BACKWARD_TEST(each_kernel_is_right, is_layer, QUICK);
    ADD_BACKWARD_TEST(each_kernel_fuses_steps, NULL, QUICK);
    ADD_BACKWARD_TEST(softmax_and_sum_are_right_in_each_kernel, takes_any_statistic, QUICK);
    ADD_BACKWARD_TEST(other_statistics_are_right_in_each_kernel, takes_any_statistic, FULL_RUN);
    ADD_BACKWARD_TEST(lengths_around_each_switch_are_right, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(lengths_around_powers_of_two_are_right, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(every_mix_of_dtypes_is_right, NULL, FULL_RUN);
    ADD_BACKWARD_TEST(many_groups_sum_into_the_weights, NULL, QUICK);
    ADD_BACKWARD_TEST(many_groups_sum_into_the_weights, is_layer, QUICK);
    ADD_TEST(pointwise_backward_is_right_at_any_length, FULL_RUN);
    ADD_TEST(backward_larger_than_a_cache_is_right, FULL_RUN);
}

void add_geometries_tests(void)
{
    ADD_GEOMETRY_TEST(each_kernel_is_right, NULL, QUICK);
    ADD_GEOMETRY_TEST(each_kernel_is_right, is_layer, QUICK);
    ADD_GEOMETRY_TEST(each_kernel_fuses_steps, NULL, QUICK);
    ADD_GEOMETRY_TEST(softmax_and_sum_are_right_in_each_kernel, takes_any_statistic, QUICK);
    ADD_GEOMETRY_TEST(other_statistics_are_right_in_each_kernel, takes_any_statistic, FULL_RUN);
    ADD_GEOMETRY_TEST(lengths_around_each_switch_are_right, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(lengths_around_powers_of_two_are_right, NULL, FULL_RUN);
    ADD_GEOMETRY_TEST(every_mix_of_dtypes_is_right, NULL, FULL_RUN);
    ADD_TEST(pointwise_chains_are_right_at_any_length, FULL_RUN);
    ADD_TEST(many_short_odd_rows_are_right, QUICK);
    ADD_TEST(long_odd_rows_are_right_from_any_start, QUICK);
    ADD_TEST(layer_norm_over_few_or_many_channels_is_right, QUICK);
    ADD_TEST(outputs_larger_than_a_cache_are_right, FULL_RUN);
    add_backward_tests();
}

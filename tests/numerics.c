/* NaN and infinities in statistics and arithmetic. */
#include "harness/geometry.h"

/* In every geometry the first and the last element lie in different groups. */
static void spoil_both_ends(ref_array *x, double first, double last)
{
    x->value[0] = first;
    x->value[ref_count(&x->shape) - 1] = last;
}

static void put_nan_and_infinity(ref_array *x)
{
    spoil_both_ends(x, NAN, INFINITY);
}

static void put_both_infinities(ref_array *x)
{
    spoil_both_ends(x, INFINITY, -INFINITY);
}

static void put_nan_last(ref_array *x)
{
    spoil_both_ends(x, 0, NAN);
}

static void mask_all_but_the_last(ref_array *x)
{
    for (int64_t i = 0; i < ref_count(&x->shape); i++)
        x->value[i] = -INFINITY;
    spoil_both_ends(x, -INFINITY, 0);
}

static void check_spoiled(const test_case *geometry, int64_t length, ref_op op,
                          void (*edit)(ref_array *))
{
    draft d;
    draft_geometry(&d, geometry, length, NF_F32);
    if (takes_any_statistic(geometry))
        draft_statistic(&d, op);
    d.c.x.edit = edit;
    check_case(&d.c);
}

static void nan_and_infinity_stay_in_their_groups(const void *geometry)
{
    static const ref_op ops[] = {REF_LAYER_NORM,   REF_RMS_NORM, REF_L1_NORMALIZE,
                                 REF_L2_NORMALIZE, REF_SOFTMAX,  REF_LOG_SOFTMAX,
                                 REF_SUM,          REF_MEAN,     REF_AMAX,
                                 REF_AMIN,         REF_LOGSUMEXP};
    lengths both = short_and_long(geometry, NF_F32);
    for (size_t i = 0; i < COUNT(ops); i++) {
        check_spoiled(geometry, both.at[0], ops[i], put_nan_last);
        check_spoiled(geometry, both.at[0], ops[i], put_both_infinities);
        check_spoiled(geometry, both.at[0], ops[i], put_nan_and_infinity);
        /* Merging partial statistics has three rules: for sums, for extremes and for softmax. */
        if (ops[i] == REF_RMS_NORM || ops[i] == REF_AMAX || ops[i] == REF_LOGSUMEXP)
            check_spoiled(geometry, both.at[1], ops[i], put_nan_and_infinity);
    }
}

static void nan_spoils_only_its_group(const void *geometry)
{
    check_spoiled(geometry, 37, REF_LAYER_NORM, put_nan_last);
}

static void masked_chunks_do_not_spoil_softmax(const void *geometry)
{
    lengths both = short_and_long(geometry, NF_F32);
    for (int i = 0; i < both.count; i++) {
        check_spoiled(geometry, both.at[i], i ? REF_SOFTMAX : REF_LOG_SOFTMAX,
                      mask_all_but_the_last);
        check_spoiled(geometry, both.at[i], REF_LOGSUMEXP, mask_all_but_the_last);
    }
}

static void softmax_of_one_unmasked_value_is_one_hot(void)
{
    check_case(&(test_case){.x = {SHAPE(32768), .edit = mask_all_but_the_last},
                            .dtype = NF_BF16,
                            CHAIN(OP(SOFTMAX, OVER(LAST))),
                            .exact = true});
}

static void spoil_alternate_rows(ref_array *x)
{
    int64_t length = x->shape.size[1];
    for (int64_t i = 0; i < length; i++)
        x->value[length + i] = -INFINITY;
    x->value[3 * length + length / 2] = INFINITY;
    x->value[5 * length + length / 3] = NAN;
}

static void softmax_of_a_bad_row_is_nan_beside_good_rows(void)
{
    for (int64_t length = 3; length < 50000; length *= 11)
        for (ref_op op = REF_SOFTMAX; op <= REF_LOG_SOFTMAX; op++)
            check_case(&(test_case){.x = {SHAPE(7, length), .edit = spoil_alternate_rows},
                                    CHAIN({.step.op = op, OVER(LAST)})});
}

static void arithmetic_follows_ieee_for_every_special_pair(void)
{
    const numbers special = NUMBERS(NAN, INFINITY, -INFINITY, 0, 1.5, -2, 3e38);
    for (ref_op op = REF_ADD; op <= REF_PRELU; op++) {
        /* Rows of 35 put each pair in vector lanes and in a tail. */
        check_case(&(test_case){
            .x = {SHAPE(7, 35), .data = special},
            CHAIN({.step.op = op, .step.a = 1, .operand = {ALONG(AXIS(0)), .data = special}})});
        for (int64_t i = 0; op <= REF_MAXIMUM && i < special.count - 1; i++)
            check_case(&(test_case){.x = {SHAPE(35), .data = special},
                                    CHAIN({.step.op = op, .step.a = (float)special.values[i]})});
    }
}

void add_numerics_tests(void)
{
    ADD_GEOMETRY_TEST(nan_spoils_only_its_group, NULL, QUICK);
    ADD_GEOMETRY_TEST(nan_and_infinity_stay_in_their_groups, takes_any_statistic, FULL_RUN);
    ADD_GEOMETRY_TEST(masked_chunks_do_not_spoil_softmax, takes_any_statistic, FULL_RUN);
    ADD_TEST(softmax_of_one_unmasked_value_is_one_hot, QUICK);
    ADD_TEST(softmax_of_a_bad_row_is_nan_beside_good_rows, FULL_RUN);
    ADD_TEST(arithmetic_follows_ieee_for_every_special_pair, QUICK);
}

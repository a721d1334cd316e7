/* Judges results against values with bounds. Each test is written so that NaN fails it. */
#include "reference/internal.h"

static void judge(ref_verdict *verdict, const ref_array *want, int64_t i, double got, double low,
                  double high)
{
    bool right = isnan(low) && isnan(want->value[i]) ? isnan(got) : low <= got && got <= high;
    if (right && isfinite(want->bound[i]))
        return;
    if (verdict->wrong == 0)
        *verdict = (ref_verdict){0, i, got, want->value[i], want->bound[i]};
    verdict->wrong++;
}

ref_verdict ref_compare(const ref_array *want, const void *got, nf_dtype dtype)
{
    ref_verdict verdict = {0};
    for (int64_t i = 0, count = ref_count(&want->shape); i < count; i++) {
        double bound = ref_max(want->bound[i], REF_FLOOR);
        double low = ref_round(want->value[i] - bound, dtype);
        double high = ref_round(want->value[i] + bound, dtype);
        if (dtype == NF_BOOL) {
            low = !(fabs(want->value[i]) <= bound);
            high = want->value[i] != 0 || want->bound[i] > 0;
        }
        judge(&verdict, want, i, ref_read(got, dtype, i), low, high);
    }
    return verdict;
}

ref_verdict ref_compare_records(const ref_array *want, const void *got)
{
    ref_verdict verdict = {0};
    for (int64_t i = 0, count = ref_count(&want->shape); i < count; i += 4) {
        const float *record = (const float *)got + i;
        double fields[4] = {record[0], (double)record[1] + record[2], 0, record[3]};
        for (int64_t j = i; j < i + 4; j++)
            judge(&verdict, want, j, fields[j - i], want->value[j] - want->bound[j],
                  want->value[j] + want->bound[j]);
    }
    return verdict;
}

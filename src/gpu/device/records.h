/* Statistics as records that merge, and what becomes of a group's final record. */

/* For moments this is the public nf_stats. Sums use `sum`, maxima `center` (a minimum is the
 * maximum of the negated values), and softmax both: its sum is that of exp(v - center). A mean has
 * its sum again in `low`, times NF_SHRINK, for when `sum` overflows. With NF_FLAG_COUNTS_TIES, a
 * maximum has the number of values that equal it in `sum`. */
typedef struct nf_record {
    float count, center, low, sum;
} nf_record;

/* A norm gives (v - shift) * scale + offset, and softmax exp(v - shift) * 2^NF_LIFT * scale. A
 * reduction that spreads gives `offset`, and has its record's `center` and `low` in the others. */
typedef struct nf_affine {
    float shift, scale, offset;
} nf_affine;

/* No sum of finite values overflows once they are multiplied by this. */
#define NF_SHRINK 0x1p-64f
#define NF_LARGEST_FLOAT 0x1.fffffep127f

enum { NF_FAMILY_MOMENTS, NF_FAMILY_SUM, NF_FAMILY_MAX, NF_FAMILY_EXP };

NF_FN int family_of(int statistic)
{
    if (statistic == NF_STAT_MOMENTS || statistic == NF_STAT_VARIANCE || statistic == NF_STAT_MERGE)
        return NF_FAMILY_MOMENTS;
    if (statistic == NF_STAT_MAX || statistic == NF_STAT_MIN)
        return NF_FAMILY_MAX;
    if (statistic == NF_STAT_SOFTMAX || statistic == NF_STAT_LOG_SOFTMAX ||
        statistic == NF_STAT_LOGSUMEXP)
        return NF_FAMILY_EXP;
    return NF_FAMILY_SUM;
}

NF_FN nf_record empty_record(int family)
{
    const nf_record record = {0.0f, family >= NF_FAMILY_MAX ? -INFINITY : 0.0f, 0.0f, 0.0f};
    return record;
}

/* Field by field, because a choice between whole structs sends both through memory. */
NF_FN nf_record pick_record(bool first, nf_record a, nf_record b)
{
    const nf_record record = {first ? a.count : b.count, first ? a.center : b.center,
                              first ? a.low : b.low, first ? a.sum : b.sum};
    return record;
}

/* What to subtract before exp. Values that are all -inf must sum to 0, not NaN: the rest of their
 * group may be finite. */
NF_FN float exp_shift(float maximum)
{
    return maximum == -INFINITY ? 0.0f : maximum;
}

/* Sets the mean to center + correction, with the rounding error as its low part. */
NF_FN void set_mean(nf_record *record, float center, float correction)
{
    record->center = center + correction;
    const float moved = record->center - center;
    record->low = (center - (record->center - moved)) + (correction - moved);
}

/* The record of `count` values, from the sums of their deviations from a nearby `center`. */
NF_FN nf_record moments_record(float count, float center, float sum, float squares)
{
    /* Refined, so that equal deviations give exactly their value. */
    const float share = fast_reciprocal(count), rough = sum * share;
    const float correction = fma(fma(-rough, count, sum), share, rough);
    nf_record record;
    record.count = count;
    record.sum = max_or_nan(fma(-sum, correction, squares), 0.0f);
    set_mean(&record, center, correction);
    return record;
}

/* Moves the larger part's mean towards the smaller's: the other way round, a lone outlier would
 * cost the mean its accuracy. */
NF_FN nf_record merge_moments(nf_record a, nf_record b)
{
    const bool swap = b.count > a.count;
    const nf_record large = pick_record(swap, b, a), small = pick_record(swap, a, b);
    if (small.count == 0.0f)
        return large;
    nf_record merged;
    merged.count = large.count + small.count;
    const float share = small.count * fast_reciprocal(merged.count);
    const float gap = (small.center - large.center) + (small.low - large.low);
    merged.sum = fma(gap * share, gap * large.count, large.sum + small.sum);
    set_mean(&merged, large.center, fma(gap, share, large.low));
    return merged;
}

NF_FN nf_record merge_records(int family, nf_record a, nf_record b)
{
    if (family == NF_FAMILY_MOMENTS)
        return merge_moments(a, b);
    nf_record merged = {a.count + b.count, max_or_nan(a.center, b.center), 0.0f, a.sum + b.sum};
    if (family == NF_FAMILY_SUM)
        merged.low = a.low + b.low;
    if (family == NF_FAMILY_MAX)
        merged.sum =
            (a.center == merged.center ? a.sum : 0.0f) + (b.center == merged.center ? b.sum : 0.0f);
    if (family == NF_FAMILY_EXP) {
        const float shift = exp_shift(merged.center);
        merged.sum = fma(a.sum, fast_exp(a.center - shift), b.sum * fast_exp(b.center - shift));
    }
    return merged;
}

NF_FN float mean_of(nf_record record, float length)
{
    const bool fits = isfinite(record.sum);
    const float mean = divide(fits ? record.sum : record.low, length);
    if (fits || !isfinite(mean))
        return mean;
    return op_clamp(mean * (1.0f / NF_SHRINK), -NF_LARGEST_FLOAT, NF_LARGEST_FLOAT);
}

NF_FN float reduction_of(int statistic, nf_record record, float length, float correction)
{
    if (statistic == NF_STAT_VARIANCE)
        return length > correction ? divide(record.sum, length - correction)
                                   : record.sum * INFINITY;
    if (statistic == NF_STAT_SUM || statistic == NF_STAT_MEAN)
        return statistic == NF_STAT_SUM ? record.sum : mean_of(record, length);
    if (statistic == NF_STAT_LOGSUMEXP && !isinf(record.center))
        return record.center + log(record.sum);
    return statistic == NF_STAT_MIN ? -record.center : record.center;
}

NF_FN nf_affine affine_of(int statistic, nf_record record, float eps)
{
    nf_affine affine = {0.0f, 1.0f, -0.0f};
    const float variance = record.sum * fast_reciprocal(record.count);
    if (NF_STAT_REDUCES(statistic)) {
        affine.shift = record.center;
        affine.scale = record.low;
        affine.offset = reduction_of(statistic, record, record.count, eps);
    } else if (statistic == NF_STAT_MOMENTS) {
        affine.shift = record.center;
        affine.scale = rsqrt(variance + eps);
        affine.offset = -record.low * affine.scale;
    } else if (statistic == NF_STAT_RMS) {
        affine.scale = rsqrt(fma(record.center, record.center, variance) + eps);
    } else if (statistic == NF_STAT_LOG_SOFTMAX) {
        affine.shift = record.center;
        affine.offset = -log(record.sum);
    } else if (statistic == NF_STAT_SOFTMAX) {
        const bool gives_zeros = eps != 0.0f && record.center == -INFINITY;
        affine.shift = gives_zeros ? 0.0f : record.center;
        affine.scale = gives_zeros ? 0.0f : fast_reciprocal(record.sum) * NF_UNLIFT;
    } else {
        affine.scale =
            1.0f / max_or_nan(statistic == NF_STAT_L2 ? sqrt(record.sum) : record.sum, eps);
    }
    return affine;
}

/* Records are aligned to only 4 bytes. In a pipe, which has its own forms of these three, a record
 * may be read before it is written. */
#ifndef NF_IN_PIPE
NF_FN nf_record load_record(nf_pointer from)
{
    if (NF_TRAITS & NF_TRAIT_ALIGNED_RECORDS) {
        const float4 four = *(NF_GLOBAL const float4 *)from;
        const nf_record whole = {four.x, four.y, four.z, four.w};
        return whole;
    }
    NF_GLOBAL const float *fields = (NF_GLOBAL const float *)from;
    const nf_record record = {fields[0], fields[1], fields[2], fields[3]};
    return record;
}

NF_FN void store_record(nf_pointer to, nf_record record)
{
    NF_GLOBAL float *fields = (NF_GLOBAL float *)to;
    fields[0] = record.count;
    fields[1] = record.center;
    fields[2] = record.low;
    fields[3] = record.sum;
}

NF_FN bool has_arrived(nf_record record)
{
    return true;
}
#endif

/* Two launches that wrongly share scratch can erase each other's records. After this many polls,
 * a second or two, a missing record is taken as it is: all NaN, which its group's results become.
 */
enum { NF_MAX_POLLS = 1 << 22 };

/* Writes a record that never arrived, so that no other block waits for it again. */
NF_FN void give_up_on_record(nf_pointer at, nf_record record)
{
    if (!has_arrived(record))
        store_record(at, record);
}

NF_FN nf_record await_record(nf_pointer from)
{
    nf_record record = load_record(from);
    NF_NO_UNROLL
    for (nf_u32 polls = 0; !has_arrived(record) && polls < NF_MAX_POLLS; polls++)
        record = load_record(from);
    give_up_on_record(from, record);
    return record;
}

/* The record of one part of the group at `place`. A whole group is part 0. */
NF_FN nf_pointer record_address(const nf_launch *launch, const nf_buffers *buffers,
                                const nf_place *place, nf_u32 part)
{
    nf_i64 offset = launch->of.groups.records_offset + (nf_i64)part * (nf_i64)sizeof(nf_record);
    NF_UNROLL
    for (int axis = 0; axis <= NF_AT_K2; axis++)
        offset += place->at[axis] * launch->of.groups.records_stride[axis];
    return buffer_at(buffers, NF_BUFFER_RECORDS, offset);
}

NF_FN void move_running(const nf_launch *launch, const nf_buffers *buffers, int which,
                        nf_u32 channel, float target)
{
    const int type = launch->running_types >> 2 * which & 3;
    const nf_pointer at = buffer_at(buffers, NF_BUFFER_RUNNING + which,
                                    launch->of.groups.running_offset[which] +
                                        channel * launch->of.groups.running_stride[which]);
    const float kept = (1.0f - launch->momentum) * load_value(type, at);
    store_value(type, at, fma(launch->momentum, target, kept));
}

/* The steps after a reduction, the store of y included, on the group's one value. */
NF_FN void finish_reduction(const nf_launch *launch, const nf_buffers *buffers,
                            const nf_place *place, float v)
{
    NF_NO_UNROLL
    for (nf_u32 index = launch->steps_before; index < launch->step_count; index++) {
        const nf_launch_step step = launch->steps[index];
        const int op = NF_CODE_OP(step.code), type = NF_CODE_TYPE(step.code);
        const nf_pointer at = address_of(launch, buffers, step.tensor, place);
        float t = step.b;
        if (op == NF_OP_ARGUMENT)
            continue;
        if (NF_IS_RARE_STEP(step.code))
            t = access_rare(op, type, at, seed_before(launch, buffers, step.tensor), step.a, step.b,
                            v);
        else if (writes(op))
            store_value(type, at, v);
        else if (NF_CODE_ACCESS(step.code) != NF_ACCESS_NONE)
            t = load_value(type, at);
        if (op != NF_OP_WRITE)
            compute(arithmetic_of(arithmetic_of_rare(op), type), 1, &v, step.a, &t);
    }
}

NF_FN bool reduces(const nf_launch *launch, int statistic)
{
    return NF_STAT_REDUCES(statistic) && !(launch->flags & NF_FLAG_APPLIES);
}

NF_FN bool has_group_outputs(const nf_launch *launch, int statistic)
{
    return reduces(launch, statistic) || (launch->flags & (NF_FLAG_SAVES | NF_FLAG_RUNNING));
}

/* Writes all that a pass gives once for each group. One thread calls it for the group. */
NF_BETWEEN_BARRIERS void write_group_outputs(const nf_launch *launch, const nf_buffers *buffers,
                                             int statistic, const nf_place *place, nf_record record)
{
    if (launch->flags & NF_FLAG_SAVES)
        store_record(record_address(launch, buffers, place, 0), record);
    if ((launch->flags & NF_FLAG_RUNNING) && record.count >= 2.0f) {
        move_running(launch, buffers, 0, place->at[NF_AT_K2], record.center);
        move_running(launch, buffers, 1, place->at[NF_AT_K2],
                     divide(record.sum, record.count - 1.0f));
    }
    if (reduces(launch, statistic))
        finish_reduction(launch, buffers, place,
                         reduction_of(statistic, record, launch->length, launch->eps));
}

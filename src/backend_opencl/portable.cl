/* The primitives of gpu/device/ptx.h, in plain OpenCL C for every other device. */
#if !NF_PTX

/* OpenCL promises nothing of the native functions' accuracy. */
NF_FN float fast_exp2(float v)
{
    return exp2(v);
}

NF_FN float fast_reciprocal(float v)
{
    return 1.0f / v;
}

NF_FN float gradual_log2(float v)
{
    return log2(v);
}

NF_FN float gradual_exp2(float v)
{
    return exp2(v);
}

NF_FN float gradual_sqrt(float v)
{
    return sqrt(v);
}

NF_FN float gradual_divide(float a, float b)
{
    return a / b;
}

NF_FN float max_or_nan(float a, float b)
{
    return a < b || isnan(b) ? b : a;
}

NF_FN float unpack_f16(nf_u32 word, int high)
{
    const ushort bits = (ushort)(high ? word >> 16 : word);
    return vload_half(0, (const half *)&bits);
}

NF_FN nf_u32 pack_f16(float low, float high)
{
    ushort l, h;
    vstore_half_rte(low, 0, (half *)&l);
    vstore_half_rte(high, 0, (half *)&h);
    return l | (nf_u32)h << 16;
}

NF_FN void prefetch_line(__global const char *at)
{
    if (!NF_COMPACT)
        prefetch(at, 1);
}

/* A team is a power of two of the block's threads. */
typedef struct nf_team {
    nf_u32 width, lane;
    __local float *shared;
    nf_u32 start; /* of its values in each bin */
    bool is_interleaved;
} nf_team;

NF_FN nf_team team_of(nf_u32 width, nf_u32 lane, __local float *shared)
{
    const nf_team team = {width, lane, shared, thread_index() - lane, false};
    return team;
}

NF_FN void interleave_team(nf_u32 spacing, nf_team *team)
{
    team->is_interleaved = true;
    team->start = (thread_index() & (spacing - 1)) * team->width;
}

NF_FN float combine(int how, float a, float b)
{
    return how == NF_REDUCE_SUM ? a + b : max_or_nan(a, b);
}

NF_FN void team_barrier(nf_u32 width)
{
    block_barrier();
}

/* Combines `count` adjacent values: 1, 2, or a multiple of 4. */
NF_FN float combine_run(int how, __local const float *run, nf_u32 count)
{
    if (count < 4)
        return count == 1 ? run[0] : combine(how, run[0], run[1]);
    float total = how == NF_REDUCE_SUM ? 0.0f : -INFINITY;
    for (nf_u32 i = 0; i < count / 4; i++) {
        const float4 four = ((__local const float4 *)run)[i];
        total = combine(how, total,
                        combine(how, combine(how, four.x, four.y), combine(how, four.z, four.w)));
    }
    return total;
}

#ifdef NF_SUBGROUPS
/* A subgroup's own maximum may drop a NaN. */
NF_FN float subgroup_combine(int how, float v)
{
    if (how == NF_REDUCE_SUM)
        return sub_group_reduce_add(v);
    const float maximum = sub_group_reduce_max(v);
    return sub_group_any(isnan(v)) ? NAN : maximum;
}

/* In a team of whole subgroups, one value of each goes through shared memory. A narrower team's all
 * do. Either way there is one barrier. */
NF_FN void reduce_by_subgroups(const nf_team *team, int how, __local float *own, int count,
                               float *values)
{
    const nf_u32 size = block_size(), subgroup = get_max_sub_group_size();
    const bool whole =
        how != NF_REDUCE_FIRST && !team->is_interleaved && team->width % subgroup == 0;
    const nf_u32 shift = whole ? popcount(subgroup - 1) : 0;
    NF_UNROLL
    for (int i = 0; i < count; i++) {
        const float combined = whole || NF_COMPACT ? subgroup_combine(how, values[i]) : 0.0f;
        if (!whole || get_sub_group_local_id() == 0)
            own[i * size + (team->lane >> shift)] = whole ? combined : values[i];
    }
    block_barrier();
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] =
            combine_run(how, own + i * size, how == NF_REDUCE_FIRST ? 1 : team->width >> shift);
}
#endif

/* A wider team first folds onto this many values, and then every thread reads those. */
enum { NF_FOLDED = 16 };

/* Combines each of `count` values over the team, and gives every thread the same result. A kernel
 * uses each of the bins [bin, bin + count) once, which saves a barrier. */
NF_FN void team_reduce(const nf_team *team, int how, int bin, int count, float *values)
{
    const nf_u32 size = block_size(), lane = team->lane;
    __local float *own = team->shared + bin * size + team->start;
#ifdef NF_SUBGROUPS
    if (count <= 2) {
        reduce_by_subgroups(team, how, own, count, values);
        return;
    }
#endif
    NF_UNROLL
    for (int i = 0; i < count; i++)
        own[i * size + lane] = values[i];
    block_barrier();
    /* Only the long kernel has wide teams, and it reduces at most two values. */
    const nf_u32 width = how == NF_REDUCE_FIRST ? 1 : team->width;
    if (count <= 2 && (width > NF_FOLDED || NF_COMPACT)) {
        if (lane < NF_FOLDED && width > NF_FOLDED) {
            for (nf_u32 other = lane + NF_FOLDED; other < team->width; other += NF_FOLDED) {
                NF_UNROLL
                for (int i = 0; i < count; i++)
                    values[i] = combine(how, values[i], own[i * size + other]);
            }
            NF_UNROLL
            for (int i = 0; i < count; i++)
                own[i * size + lane] = values[i];
        }
        block_barrier();
    }
    NF_UNROLL
    for (int i = 0; i < count; i++)
        values[i] = combine_run(how, own + i * size, min(width, (nf_u32)NF_FOLDED));
}

#endif

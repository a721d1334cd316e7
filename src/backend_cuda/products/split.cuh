/* Splits each row of a factor, scaled by a power of two, into high and low f16 parts.
 *
 * A block takes one row, or a few of a transposed factor. It reads the row for its largest
 * magnitude, keeping what fits in registers, and then writes the row's note, and the parts
 * unless the kernel that multiplies makes them.
 */

enum {
    OCTET = 8, /* values that a thread takes together: 16 bytes of each part */
    HELD_OCTETS = NF_SPLIT_HELD / OCTET,

    TOP_EXPONENT = 14, /* of a row's largest scaled value; 15 might round to infinity */
    /* Between these units, multiplying a sum by the first of its two is exact. */
    LEAST_UNIT = -100,
    GREATEST_UNIT = 80,
};

/* A scaled value below TINY has a subnormal low part, so it may be off by 2^-25, and a sum by 2^-10
 * for it. That is 2^-18 of a sum of NEED, or 2^-23 of terms whose magnitudes add up to NEED /
 * COVER. Two rows have solid values at the same k at least as often as their surpluses add up to.
 */
static constexpr float TINY = 0x1p-2f, NEED = 0x1p8f, COVER = 0x1p-5f;

/* Integers, which give the same result in any order. */
struct row_survey {
    nf_u32 top;                /* the bits of the largest magnitude; NaN is above all */
    nf_u32 nonzero, exponents; /* the count, and the sum of the exponent fields */
};

struct row_counts {
    nf_u32 tiny, solid;
};

/* Values past the end are zeros. */
NF_FN void load_octet(const nf_matrix &from, char *row, int k, int octet, float *v)
{
    const int first = octet * OCTET;
    if (from.type == NF_TYPE_F32 && from.vectors && first + OCTET <= k) {
        NF_UNROLL
        for (int i = 0; i < OCTET; i += NF_VEC)
            load_vector(NF_TYPE_F32, row + (first + i) * sizeof(float), true, v + i);
        return;
    }
    NF_UNROLL
    for (int i = 0; i < OCTET; i++)
        v[i] = first + i < k ? load_value(from.type, row + (first + i) * from.stride) : 0.0f;
}

NF_FN void survey_octet(const float *v, row_survey *survey)
{
    NF_UNROLL
    for (int i = 0; i < OCTET; i++) {
        const nf_u32 bits = bits_of_float(v[i]) & INT32_MAX;
        survey->top = max(survey->top, bits);
        survey->nonzero += bits != 0;
        survey->exponents += bits >> 23;
    }
}

NF_FN void split_pair(float first, float second, float scale, nf_u32 *high, nf_u32 *low)
{
    first *= scale, second *= scale;
    *high = pack_f16(first, second);
    *low = pack_f16(first - unpack_f16(*high, 0), second - unpack_f16(*high, 1));
}

NF_FN void split_octet(const float *v, float scale, float solid, char *parts, int octet,
                       row_counts *counts)
{
    NF_UNROLL
    for (int i = 0; i < OCTET; i++) {
        counts->tiny += v[i] != 0.0f && fabsf(v[i] * scale) < TINY;
        counts->solid += fabsf(v[i] * scale) >= solid;
    }
    if (parts == nullptr)
        return;
    nf_u32 high[OCTET / 2], low[OCTET / 2];
    NF_UNROLL
    for (int i = 0; i < OCTET / 2; i++)
        split_pair(v[2 * i], v[2 * i + 1], scale, &high[i], &low[i]);
    const int per_line = NF_LINE_SPLIT / OCTET;
    char *to = parts + octet / per_line * NF_TILE_LINE_BYTES + octet % per_line * sizeof high;
    store_words(to, OCTET / 2, high);
    store_words(to + NF_TILE_LINE_BYTES / 2, OCTET / 2, low);
}

/* Combines a number from each thread of a row. A block of one row first does so within warps. */
template <bool MAXIMUM> NF_FN void share(nf_u32 own, bool one_row, nf_u32 *shared)
{
    if (one_row)
        own = MAXIMUM ? __reduce_max_sync(whole_warp, own) : __reduce_add_sync(whole_warp, own);
    if (!one_row || threadIdx.x % NF_WARP == 0)
        MAXIMUM ? atomicMax(shared, own) : atomicAdd(shared, own);
}

NF_FN float power_of_two(int exponent)
{
    return float_of_bits((nf_u32)(exponent + 127) << 23);
}

NF_FN int unit_exponent(nf_u32 top)
{
    return max((int)(top >> 23) - 127 - TOP_EXPONENT, (int)LEAST_UNIT);
}

/* About a third of the geometric mean, which outliers hardly move. Of normally distributed values,
 * 85% reach it. */
NF_FN float solid_of(row_survey survey)
{
    const float exponent = __fdividef(survey.exponents, max(survey.nonzero, 1u));
    return 0.5f * float_of_bits((nf_u32)(exponent * 0x1p23f));
}

NF_FN nf_row_note note_of(nf_u32 top, row_counts counts, float solid, int k)
{
    const int exponent = unit_exponent(top);
    return {top == 0 ? 0.0f : power_of_two(exponent),
            exponent > GREATEST_UNIT ? NAN : NEED * counts.tiny, solid,
            0.5f * (2 * (int)counts.solid - k)};
}

NF_FN void split_rows(const nf_split_arguments &a)
{
    __shared__ row_survey surveys[NF_SPLIT_ACROSS];
    __shared__ row_counts all_counts[NF_SPLIT_ACROSS];
    if (threadIdx.x < NF_SPLIT_ACROSS)
        surveys[threadIdx.x] = {}, all_counts[threadIdx.x] = {};
    __syncthreads();

    const bool one_row = a.across == 1;
    const int across = one_row ? 0 : threadIdx.x % NF_SPLIT_ACROSS;
    const int first = one_row ? threadIdx.x : threadIdx.x / NF_SPLIT_ACROSS;
    const int step = one_row ? blockDim.x : blockDim.x / NF_SPLIT_ACROSS;
    const nf_i64 row = (nf_i64)blockIdx.x * a.across + across;
    const int octets = row < a.rows ? a.lines * (NF_LINE_SPLIT / OCTET) : 0;
    char *from = global<char>(a.from.address) + row * a.from.row_stride;
    char *parts = a.parts ? global<char>(a.parts) + row * a.lines * NF_TILE_LINE_BYTES : nullptr;

    row_survey survey = {};
    float held[HELD_OCTETS][OCTET] = {}, v[OCTET];
    NF_UNROLL
    for (int j = 0; j < HELD_OCTETS; j++) {
        if (first + j * step < octets)
            load_octet(a.from, from, a.k, first + j * step, held[j]);
    }
    NF_UNROLL
    for (int j = 0; j < HELD_OCTETS; j++)
        survey_octet(held[j], &survey);
    for (int octet = first + HELD_OCTETS * step; octet < octets; octet += step) {
        load_octet(a.from, from, a.k, octet, v);
        survey_octet(v, &survey);
    }
    share<true>(survey.top, one_row, &surveys[across].top);
    share<false>(survey.nonzero, one_row, &surveys[across].nonzero);
    share<false>(survey.exponents, one_row, &surveys[across].exponents);
    __syncthreads();

    const float scale = power_of_two(-unit_exponent(surveys[across].top));
    const float solid = solid_of(surveys[across]) * scale;
    row_counts counts = {};
    NF_UNROLL
    for (int j = 0; j < HELD_OCTETS; j++) {
        if (first + j * step < octets)
            split_octet(held[j], scale, solid, parts, first + j * step, &counts);
    }
    for (int octet = first + HELD_OCTETS * step; octet < octets; octet += step) {
        load_octet(a.from, from, a.k, octet, v);
        split_octet(v, scale, solid, parts, octet, &counts);
    }
    share<false>(counts.tiny, one_row, &all_counts[across].tiny);
    share<false>(counts.solid, one_row, &all_counts[across].solid);
    __syncthreads();
    if (first == 0 && octets > 0)
        global<nf_row_note>(a.notes)[row] =
            note_of(surveys[across].top, all_counts[across], solid, a.k);
}

/* Positions, addresses, and loads and stores of each dtype. */

typedef NF_GLOBAL char *nf_pointer;

/* A struct whose address a function takes for an array of one. Mesa 22's compiler crashes on that
 * unless it is an array. */
#ifdef NF_RUSTICL
#define NF_INDEXABLE(name) name[1]
#define NF_VALUE_OF(name) name[0]
#else
#define NF_INDEXABLE(name) name
#define NF_VALUE_OF(name) name
#endif

/* Mesa 22's compiler crashes on a pragma before a `do`. */
#ifdef NF_RUSTICL
#define NF_NO_UNROLL_DO
#else
#define NF_NO_UNROLL_DO NF_NO_UNROLL
#endif

/* Where a thread's tile starts, and how many of its vectors lie inside the tensor. */
typedef struct nf_place {
    nf_u32 at[NF_AT_COUNT];
    int valid;
} nf_place;

NF_FN nf_u32 quotient(nf_u32 n, nf_divisor d)
{
    return (mul_hi(n, d.magic) + n) >> d.shift;
}

/* Returns the remainder and leaves the quotient in *n. */
NF_FN nf_u32 take(nf_u32 *n, nf_divisor d)
{
    const nf_u32 whole = *n;
    *n = quotient(whole, d);
    return whole - *n * d.value;
}

NF_FN bool is_unit(int axis)
{
    return (NF_TRAITS & NF_TRAIT_UNIT(axis)) != 0;
}

/* The same for the position along `axis`. If the axes that *n also counts are all `units`, there is
 * nothing to divide. */
NF_FN nf_u32 take_along(int axis, bool units, nf_u32 *n, nf_divisor d)
{
    return is_unit(axis) ? 0 : units ? *n : take(n, d);
}

/* Splits the number of a group into its position. */
NF_FN void locate_group(nf_u32 group, nf_divisor k1, nf_divisor k2, nf_u32 *at)
{
    at[NF_AT_K2] = take_along(NF_AT_K2, is_unit(NF_AT_K0) && is_unit(NF_AT_K1), &group, k2);
    at[NF_AT_K1] = take_along(NF_AT_K1, is_unit(NF_AT_K0), &group, k1);
    at[NF_AT_K0] = is_unit(NF_AT_K0) ? 0 : group;
}

/* Likewise, the number of a tile in its group. */
NF_FN void locate_item(nf_u32 item, nf_divisor inner, nf_u32 *at)
{
    at[NF_AT_R1] = take_along(NF_AT_R1, is_unit(NF_AT_R0), &item, inner);
    at[NF_AT_R0] = is_unit(NF_AT_R0) ? 0 : item;
}

/* Where groups are columns of single values, a block's teams are *interleaved*: adjacent threads
 * belong to adjacent teams, so that a warp reads a run of each row. The teams' number, a power of
 * two, is then the *spacing* of each one's threads. */
NF_FN bool interleaves(bool launch_does)
{
    return NF_VEC == 1 && (NF_TRAITS ? (NF_TRAITS & NF_TRAIT_INTERLEAVED) != 0 : launch_does);
}

/* The number that a thread would have if the teams lay end to end. */
NF_FN nf_u32 deinterleaved(nf_u32 thread, nf_u32 spacing)
{
    const nf_u32 shift = popcount(spacing - 1);
    return (thread & (spacing - 1)) * (block_size() >> shift) + (thread >> shift);
}

/* The start of the group with this index. */
NF_FN nf_place place_of_group(const nf_launch *launch, nf_u32 group)
{
    nf_place place;
    locate_group(group, launch->k1, launch->k2, place.at);
    place.at[NF_AT_R0] = 0;
    place.at[NF_AT_R1] = 0;
    place.valid = 1;
    return place;
}

NF_FN nf_i64 offset_of(const nf_launch *launch, int tensor, const nf_place *place)
{
    nf_i64 offset = launch->tensors[tensor].offset;
    NF_UNROLL
    for (int axis = 0; axis < NF_AT_COUNT; axis++)
        offset += place->at[axis] * launch->tensors[tensor].stride[axis];
    return offset;
}

NF_FN nf_pointer address_of(const nf_launch *launch, const nf_buffers *buffers, int tensor,
                            const nf_place *place)
{
    return buffer_at(buffers, tensor, offset_of(launch, tensor, place));
}

/* Two values as one word of a 16-bit type, the first in the low half. */
NF_FN nf_u32 pack(int type, float low, float high)
{
    if (type == NF_TYPE_F16)
        return pack_f16(low, high);
#ifdef NF_HAS_PACK_BF16
    return pack_bf16(low, high);
#else
    const nf_u32 l = bits_of_float(low), h = bits_of_float(high), quiet = 0x7fff0000u;
    return (isnan(low) ? quiet : l + 0x7fffu + (l >> 16 & 1)) >> 16 |
           ((isnan(high) ? quiet : h + 0x7fffu + (h >> 16 & 1)) & 0xffff0000u);
#endif
}

NF_FN float unpack(int type, nf_u32 word, int high)
{
    if (type == NF_TYPE_F16)
        return unpack_f16(word, high);
    return float_of_bits(high ? word & 0xffff0000u : word << 16);
}

NF_FN float load_value(int type, nf_pointer from)
{
    if (type == NF_TYPE_F32)
        return *(NF_GLOBAL const float *)from;
    return unpack(type, *(NF_GLOBAL const unsigned short *)from, 0);
}

NF_FN void store_value(int type, nf_pointer to, float v)
{
    if (type == NF_TYPE_F32)
        *(NF_GLOBAL float *)to = v;
    else
        *(NF_GLOBAL unsigned short *)to = (unsigned short)pack(type, v, v);
}

/* The bits of a single value. A pipe has its own forms of these two. */
#ifndef NF_IN_PIPE
NF_FN nf_u32 load_single(int type, nf_pointer from)
{
    return type == NF_TYPE_F32 ? *(NF_GLOBAL const nf_u32 *)from
                               : *(NF_GLOBAL const unsigned short *)from;
}

NF_FN void store_single(int type, nf_pointer to, float v)
{
    store_value(type, to, v);
}
#endif

/* Reads a vector if it is `inside` the tensor, and gives zeros if not. Only the load itself is
 * conditional, so that the loads of a tile's vectors are all in flight together. */
NF_FN void load_packed(int type, nf_pointer from, bool inside, nf_u32 *words)
{
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        words[i] = 0;
    NF_IF_KEY (NF_VEC == 1) {
        if (inside && type == NF_TYPE_F32)
            words[0] = load_single(NF_TYPE_F32, from);
        if (inside && type != NF_TYPE_F32)
            words[0] = load_single(NF_TYPE_BF16, from);
    } else {
        if (inside && type == NF_TYPE_F32)
            load_words(from, NF_VEC, words);
        if (inside && type != NF_TYPE_F32)
            load_words(from, NF_VEC / 2, words);
    }
}

NF_FN void unpack_vector(int type, const nf_u32 *words, float *t)
{
    if (type == NF_TYPE_F32) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = float_of_bits(words[i]);
    } else if (type == NF_TYPE_F16) {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = unpack(NF_TYPE_F16, words[i / 2], i % 2);
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = unpack(NF_TYPE_BF16, words[i / 2], i % 2);
    }
}

NF_FN void load_vector(int type, nf_pointer from, bool inside, float *t)
{
    nf_u32 words[NF_VEC];
    load_packed(type, from, inside, words);
    unpack_vector(type, words, t);
}

NF_FN void store_vector(int type, nf_pointer to, bool inside, const float *v)
{
    NF_IF_KEY (NF_VEC == 1) {
        if (inside)
            store_single(type, to, v[0]);
    } else {
        nf_u32 words[NF_VEC] = {0};
        if (type == NF_TYPE_F32) {
            NF_UNROLL
            for (int i = 0; i < NF_VEC; i++)
                words[i] = bits_of_float(v[i]);
        } else {
            NF_UNROLL
            for (int i = 0; i < NF_VEC / 2; i++)
                words[i] = pack(type, v[2 * i], v[2 * i + 1]);
        }
        if (inside)
            store_words(to, type == NF_TYPE_F32 ? NF_VEC : NF_VEC / 2, words);
    }
}

/* The rare types: integers, booleans, 8-bit floats, and generated tensors (core/tensor/dtypes.h).
 *
 * An interpreter takes them one value at a time, in a loop, which keeps it small. The functions on
 * vectors are for compiled kernels, where the type is a constant. */

NF_FN nf_i64 position_at(nf_pointer at)
{
    return (nf_i64)(intptr_t)at;
}

/* CUDA 13's optimizer may never end if it can trace this pointer back to the kernel's argument. */
NF_FN nf_pointer seed_in(const nf_buffers *buffers, int tensor, nf_i64 offset)
{
#if NF_PTX
    __asm__ volatile("" : "+l"(offset));
#endif
    return buffer_at(buffers, tensor, offset);
}

NF_FN void start_philox(nf_i64 position, nf_u32 *words)
{
    const nf_u64 counter = (nf_u64)position / NF_POSITIONS_PER_COUNTER;
    words[0] = (nf_u32)counter, words[1] = (nf_u32)(counter >> 32), words[2] = words[3] = 0;
}

NF_FN void philox_round(nf_u64 seed, nf_u32 round, nf_u32 *words)
{
    const nf_u64 first = (nf_u64)words[0] * NF_PHILOX_FACTOR_0,
                 second = (nf_u64)words[2] * NF_PHILOX_FACTOR_1;
    words[0] = (nf_u32)(second >> 32) ^ words[1] ^ ((nf_u32)seed + round * NF_PHILOX_KEY_STEP_0);
    words[2] =
        (nf_u32)(first >> 32) ^ words[3] ^ ((nf_u32)(seed >> 32) + round * NF_PHILOX_KEY_STEP_1);
    words[1] = (nf_u32)second;
    words[3] = (nf_u32)first;
}

NF_FN float random_half(nf_u32 word, bool high)
{
    return float_of_bits(NF_RANDOM_BASE_BITS | (high ? word >> 16 : word & 0xffffu));
}

NF_FN float random_value(nf_pointer seed, nf_i64 position)
{
    nf_u32 words[4];
    const nf_u64 key = *(NF_GLOBAL const nf_u64 *)seed;
    start_philox(position, words);
    NF_NO_UNROLL
    for (nf_u32 round = 0; round < NF_PHILOX_ROUNDS; round++)
        philox_round(key, round, words);
    const nf_u32 low = position & 2 ? words[1] : words[0],
                 high = position & 2 ? words[3] : words[2];
    return random_half(position & 4 ? high : low, position & 1);
}

/* Bytes ---------------------------------------------------------------------------------------- */

NF_FN bool is_byte(int type)
{
    return type >= NF_TYPE_BOOL && type <= NF_TYPE_F8_E5M2;
}

/* Both 8-bit floats are the top of an f16; e4m3 is one with a shorter exponent. */
NF_FN float decode_byte(int type, nf_u32 byte)
{
    if (type == NF_TYPE_BOOL)
        return byte != 0 ? 1.0f : 0.0f;
    if (type == NF_TYPE_I8)
        return (float)((int)(byte << 24) >> 24);
    if (type == NF_TYPE_F8_E5M2)
        return unpack_f16(byte << 8, 0);
    const nf_u32 magnitude = byte & 0x7fu;
    return magnitude == 0x7fu ? NAN : 256.0f * unpack_f16((byte & 0x80u) << 8 | magnitude << 7, 0);
}

/* Added to this, a small number is rounded to an integer, which the low bits then hold. */
#define NF_ROUNDER 0x1.8p23f

NF_FN nf_u32 encode_f8(bool is_e4m3, float v)
{
    const nf_u32 dropped = is_e4m3 ? 20 : 21, bias = is_e4m3 ? 7 : 15;
    const float magnitude = fmin(fabs(v), is_e4m3 ? 448.0f : 57344.0f);
    const nf_u32 bits = bits_of_float(magnitude) - ((127 - bias) << 23);
    const nf_u32 normal = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    const nf_u32 subnormal =
        bits_of_float(fma(magnitude, is_e4m3 ? 0x1p9f : 0x1p16f, NF_ROUNDER)) & 0xffu;
    const nf_u32 code = magnitude < (is_e4m3 ? 0x1p-6f : 0x1p-14f) ? subnormal : normal;
    return isnan(v) ? 0x7fu : code | (bits_of_float(v) >> 24 & 0x80u);
}

NF_FN nf_u32 encode_byte(int type, float v)
{
    if (type == NF_TYPE_BOOL)
        return v != 0.0f;
    if (type == NF_TYPE_I8)
        return bits_of_float(fmin(fmax(v, -128.0f), 127.0f) + NF_ROUNDER) & 0xffu;
    return encode_f8(type == NF_TYPE_F8_E4M3, v);
}

/* The first in the low byte. */
NF_FN nf_u32 encode_two_bytes(int type, float low, float high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    unsigned short both;
    if (type == NF_TYPE_F8_E4M3) {
        __asm__("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(low), "f"(high));
        return both;
    }
    if (type == NF_TYPE_F8_E5M2) {
        __asm__("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(both) : "f"(low), "f"(high));
        return both;
    }
#endif
    return encode_byte(type, low) | encode_byte(type, high) << 8;
}

/* Values --------------------------------------------------------------------------------------- */

NF_FN float load_rare(int type, nf_pointer from, nf_pointer seed)
{
    if (type == NF_TYPE_RANDOM)
        return random_value(seed, position_at(from));
    if (is_byte(type))
        return decode_byte(type, *(NF_GLOBAL const unsigned char *)from);
    if (type == NF_TYPE_I32)
        return (float)*(NF_GLOBAL const int *)from;
    return (float)(type == NF_TYPE_I64 ? *(NF_GLOBAL const nf_i64 *)from : position_at(from));
}

NF_FN void store_rare(int type, nf_pointer to, float v)
{
    if (is_byte(type)) {
        *(NF_GLOBAL unsigned char *)to = (unsigned char)encode_byte(type, v);
        return;
    }
    const float limit = type == NF_TYPE_I32 ? 0x1p31f : 0x1p63f;
    const nf_i64 integer = v >= limit
                               ? (type == NF_TYPE_I32 ? 0x7fffffff : (nf_i64)(~(nf_u64)0 >> 1))
                               : (nf_i64)rint(fmax(v, -limit));
    if (type == NF_TYPE_I32)
        *(NF_GLOBAL int *)to = (int)integer;
    else
        *(NF_GLOBAL nf_i64 *)to = integer;
}

NF_FN int bytes_of(int type)
{
    return type == NF_TYPE_I64                          ? 8
           : type == NF_TYPE_F32 || type == NF_TYPE_I32 ? 4
           : type <= NF_TYPE_BF16                       ? 2
                                                        : 1;
}

/* Element `index` of a table, from its first. A step has the pitch in its b. */
NF_FN nf_pointer element_at(int type, nf_pointer first, int index, float pitch)
{
    return first + (nf_i64)index * (int)bits_of_float(pitch) * bytes_of(type);
}

/* For a step that is rare or a lookup, on one value v: writes v, or gives the step's operand. */
NF_FN float access_rare(int op, int type, nf_pointer at, nf_pointer seed, float a, float b, float v)
{
    if (op == NF_OP_STORE || op == NF_OP_WRITE) {
        store_rare(type, at, v);
        return v;
    }
    /* Without a branch on the value, a tile's lookups are in flight together. */
    const bool misses = op == NF_OP_LOOKUP && !(v >= 0.0f && v < a);
    if (op == NF_OP_LOOKUP && a == 0.0f)
        return NAN;
    at = op == NF_OP_LOOKUP ? element_at(type, at, misses ? 0 : (int)v, b) : at;
    const float element = type > NF_TYPE_BF16 ? load_rare(type, at, seed) : load_value(type, at);
    return misses ? NAN : element;
}

/* Vectors -------------------------------------------------------------------------------------- */

NF_FN void random_vector(nf_pointer seed, nf_i64 position, float *t)
{
    nf_u32 words[4];
    const nf_u64 key = *(NF_GLOBAL const nf_u64 *)seed;
    start_philox(position, words);
    NF_UNROLL
    for (nf_u32 round = 0; round < NF_PHILOX_ROUNDS; round++)
        philox_round(key, round, words);
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] =
            random_half(NF_VEC == 4 && (position & 4) ? words[i / 2 % 2 + 2] : words[i / 2], i % 2);
}

/* Whether a vector of bytes moves as words. On a CPU a buffer may have any alignment. */
NF_FN bool moves_as_words(int access, int type)
{
    return !NF_COMPACT && NF_VEC > 1 && access == NF_ACCESS_VECTOR && is_byte(type);
}

NF_FN void load_rare_vector(int access, int type, nf_pointer from, nf_i64 stride, bool inside,
                            nf_pointer seed, float *t)
{
    const bool is_one = NF_VEC == 1 || access == NF_ACCESS_SCALAR;
    if (type == NF_TYPE_RANDOM && !is_one && access == NF_ACCESS_VECTOR) {
        random_vector(seed, position_at(from), t);
    } else if (type == NF_TYPE_POSITION && !is_one) {
        /* Exact up to 2^24, and past that only a position's sign is used. */
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = fma((float)i, (float)stride, (float)position_at(from));
    } else if (moves_as_words(access, type)) {
        nf_u32 words[2] = {0, 0};
        if (inside && NF_VEC == 8)
            load_words(from, 2, words);
        if (inside && NF_VEC == 4)
            words[0] = *(NF_GLOBAL const nf_u32 *)from;
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = decode_byte(type, words[i / 4] >> i % 4 * 8 & 0xffu);
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_VEC; i++)
            t[i] = is_one && i > 0 ? t[0]
                   : inside        ? load_rare(type, from + i * stride, seed)
                                   : 0.0f;
    }
}

NF_FN void store_rare_vector(int access, int type, nf_pointer to, nf_i64 stride, const float *v)
{
    if (!moves_as_words(access, type)) {
        NF_UNROLL
        for (int i = 0; i < (access == NF_ACCESS_SCALAR ? 1 : NF_VEC); i++)
            store_rare(type, to + i * stride, v[i]);
        return;
    }
    nf_u32 words[2] = {0, 0};
    NF_UNROLL
    for (int i = 0; i < NF_VEC / 2; i++)
        words[i / 2] |= encode_two_bytes(type, v[2 * i], v[2 * i + 1]) << i % 2 * 16;
    if (NF_VEC == 8)
        store_words(to, 2, words);
    else
        *(NF_GLOBAL nf_u32 *)to = words[0];
}

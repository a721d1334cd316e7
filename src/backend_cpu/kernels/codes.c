/* Converting between f32 and the dtypes that are not floating: integers, bool and 8-bit floats. */
#include "backend_cpu/kernels/entries.h"
#include "backend_cpu/kernels/formulas.h"

enum { PACKED = 256 }; /* bytes of short or strided runs that are converted together */

/* Vectors of bytes ----------------------------------------------------------------------------- */

typedef struct small_float {
    int mantissa_bits, bias;
    float largest;
} small_float;

NF_INLINE small_float format_of(nf_dtype dtype)
{
    return dtype == NF_F8_E4M3 ? (small_float){3, 7, 448} : (small_float){2, 15, 57344};
}

/* The float that is as far from the next as the format's denormals are from one another. */
NF_INLINE float denormal_shifter(small_float f)
{
    return bits_float((uint32_t)(127 + 24 - f.bias - f.mantissa_bits) << 23);
}

NF_INLINE vec least_normal(small_float f)
{
    return vec_splat(bits_float((uint32_t)(127 + 1 - f.bias) << 23));
}

NF_INLINE vec decode_small_float(vec_bits code, nf_dtype dtype)
{
    const small_float f = format_of(dtype);
    const vec_bits magnitude = code & 0x7f;
    const vec normal = (vec)((magnitude << (23 - f.mantissa_bits)) + ((127U - f.bias) << 23));
    const vec denormal = (vec)(magnitude + float_bits(denormal_shifter(f))) - denormal_shifter(f);
    const vec finite = vec_if_less(normal, least_normal(f), denormal, normal);
    /* Past the largest number come NaNs, and in E5M2 an infinity before those. */
    const vec beyond = dtype == NF_F8_E4M3 ? vec_splat(NAN) : (vec)((vec_bits)normal | 0x7f800000);
    return vec_with_sign(vec_if_less(vec_splat(f.largest), normal, beyond, finite), (vec)code);
}

NF_INLINE vec encode_small_float(vec v, nf_dtype dtype)
{
    const small_float f = format_of(dtype);
    const int dropped = 23 - f.mantissa_bits;
    const vec size = vec_min(vec_splat(f.largest), vec_abs(v));
    const vec_bits bits = (vec_bits)size;
    const uint32_t rounding = (1U << (dropped - 1)) - 1 - ((127U - f.bias) << 23);
    const vec_bits normal = (bits + rounding + (bits >> dropped & 1)) >> dropped;
    const vec code = vec_if_less(size, least_normal(f), size + denormal_shifter(f), (vec)normal);
    return (vec)((vec_bits)vec_if_nan(v, vec_splat(bits_float(0x7f)), code) |
                 ((vec_bits)v >> 24 & 0x80));
}

NF_INLINE vec decode_vector(vec code, nf_dtype dtype)
{
    if (dtype == NF_BOOL)
        return WHERE((vec_ints)code != 0, vec_splat(1));
    if (dtype == NF_I8)
        return __builtin_convertvector((vec_ints)code, vec);
    return decode_small_float((vec_bits)code, dtype);
}

/* Leaves anything above each lane's low byte. */
NF_INLINE vec encode_vector(vec v, nf_dtype dtype)
{
    if (dtype == NF_BOOL)
        return (vec)((v != 0.0F) & 1);
    if (dtype == NF_I8)
        return vec_if_nan(v, vec_splat(INT8_MIN), vec_clamp(v, INT8_MIN, INT8_MAX)) + SHIFTER;
    return encode_small_float(v, dtype);
}

NF_INLINE void convert_as(nf_dtype dtype, bool encodes, char *bytes, float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        if (encodes)
            vec_write_bytes(bytes + i, encode_vector(vec_read(values + i), dtype));
        else
            vec_write(values + i, decode_vector(vec_read_bytes(bytes + i), dtype));
    }
}

/* Converts whole vectors, one way or the other. */
NF_INLINE void convert(nf_dtype dtype, bool encodes, char *bytes, float *values, int64_t count)
{
    if (dtype == NF_BOOL)
        convert_as(NF_BOOL, encodes, bytes, values, count);
    else if (dtype == NF_I8)
        convert_as(NF_I8, encodes, bytes, values, count);
    else if (dtype == NF_F8_E4M3)
        convert_as(NF_F8_E4M3, encodes, bytes, values, count);
    else
        convert_as(NF_F8_E5M2, encodes, bytes, values, count);
}

/* Walks ---------------------------------------------------------------------------------------- */

/* Copies the walk's next `count` bytes to `packed`, or from it. */
static void exchange_bytes(nf_cpu_walk *walk, bool writes, char *packed, int64_t count)
{
    const int64_t stride = walk->stride[0];
    for (int64_t length; count > 0; count -= length, packed += length) {
        char *run = walk->origin + walk->offset;
        length = min_i64(count, walk_left(walk, 0));
        if (stride == 1) {
            memcpy(writes ? run : packed, writes ? packed : run, (size_t)length);
        } else if (stride == 0 && writes) { /* a group's one value */
            *run = *packed;
        } else if (stride == 0) {
            memset(packed, *run, (size_t)length);
        } else {
            for (int64_t i = 0; i < length; i++)
                *(writes ? run + i * stride : packed + i) = writes ? packed[i] : run[i * stride];
        }
        walk_advance(walk, 0, length);
    }
}

NF_INLINE void move_bytes(nf_cpu_walk *walk, bool writes, float *values, int64_t count)
{
    for (int64_t length; count > 0; count -= length, values += length) {
        char packed[PACKED];
        const int64_t run = walk->stride[0] == 1 ? min_i64(count, walk_left(walk, 0)) : 0;
        const bool in_place = run >= PACKED / 4;
        char *bytes = in_place ? walk->origin + walk->offset : packed;
        length = in_place ? run - run % LANES : min_i64(count, run ? PACKED / 4 : PACKED);
        if (in_place)
            walk_advance(walk, 0, length);
        else if (!writes)
            exchange_bytes(walk, false, packed, length);
        convert(walk->dtype, writes, bytes, values, length);
        if (writes && !in_place)
            exchange_bytes(walk, true, packed, length);
    }
}

static int64_t round_within(float value, int64_t most)
{
    const float limit = (float)most; /* which rounds up to a power of two */
    if (value >= limit)
        return most;
    return value > -limit ? (int64_t)rintf(value) : -most - 1;
}

void KERNEL(decode)(nf_cpu_walk *walk, float *to, int64_t count)
{
    if (element_bytes(walk->dtype) == 1) {
        move_bytes(walk, false, to, count);
        return;
    }
    for (int64_t length; count > 0; count -= length, to += length) {
        const char *run = walk->origin + walk->offset;
        length = min_i64(count, walk_left(walk, 0));
        if (walk->stride[0] == 0) {
            const vec v = vec_splat((float)read_index(run, walk->dtype));
            for (int64_t i = 0; i < length; i += LANES)
                vec_write(to + i, v);
        } else {
            for (int64_t i = 0; i < length; i++)
                to[i] = (float)read_index(run + i * walk->stride[0], walk->dtype);
        }
        walk_advance(walk, 0, length);
    }
}

void KERNEL(encode)(nf_cpu_walk *walk, const float *from, int64_t count)
{
    if (element_bytes(walk->dtype) == 1) {
        move_bytes(walk, true, (float *)from, count);
        return;
    }
    for (int64_t length; count > 0; count -= length, from += length) {
        char *element = walk->origin + walk->offset;
        length = walk->stride[0] == 0 ? min_i64(count, walk_left(walk, 0)) : 1;
        if (walk->dtype == NF_I32)
            *(int32_t *)element = (int32_t)round_within(*from, INT32_MAX);
        else
            *(int64_t *)element = round_within(*from, INT64_MAX);
        walk_advance(walk, 0, length);
    }
}

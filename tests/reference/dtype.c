/* Conversions between double and the dtypes, by arithmetic and not by the library's code. */
#include "reference/internal.h"

#include <string.h>

static const struct format {
    int fraction_bits, min_exponent;
    double max;
    unsigned sign; /* its bit */
} formats[] = {
    [NF_F32] = {23, -126, FLT_MAX, 0x80000000}, [NF_F16] = {10, -14, 65504, 0x8000},
    [NF_BF16] = {7, -126, 0x1.fep127, 0x8000},  [NF_F8_E4M3] = {3, -6, 448, 0x80},
    [NF_F8_E5M2] = {2, -14, 57344, 0x80},
};

static double power_of_two(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* The exponent that the format gives the value: subnormal numbers share the lowest. */
static int exponent_in(const struct format *format, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    return exponent > format->min_exponent ? exponent : format->min_exponent;
}

/* The largest I64 is 2^63 as a double. */
static double round_to_integer(double value, nf_dtype dtype)
{
    const double limit = dtype == NF_I8 ? 0x1p7 : dtype == NF_I32 ? 0x1p31 : 0x1p63;
    return fmin(fmax(rint(value), -limit), limit - 1);
}

double ref_round(double value, nf_dtype dtype)
{
    if (dtype == NF_BOOL)
        return value != 0;
    if (dtype == NF_I8 || dtype == NF_I32 || dtype == NF_I64)
        return round_to_integer(value, dtype);
    const struct format *format = &formats[dtype];
    double size = fabs(value);
    if (dtype == NF_F32 && size <= FLT_MAX)
        return (float)value;
    if (size < 2 * format->max) {
        /* A sum with `shift` has the format's spacing, so the addition does the rounding. */
        double shift = power_of_two(exponent_in(format, size) - format->fraction_bits + 52);
        size = (size + shift) - shift;
    }
    const double overflow = REF_IS_FLOATING(dtype) ? INFINITY : format->max;
    return copysign(size > format->max ? overflow : size, value);
}

/* Of the codes past the largest number, one without a fraction is infinity. */
static double decode(const struct format *format, unsigned bits)
{
    unsigned one = 1U << format->fraction_bits;
    unsigned fraction = bits & (one - 1);
    int biased = (int)((bits & (format->sign - 1)) >> format->fraction_bits);
    int unit = format->min_exponent - format->fraction_bits;
    double size = biased == 0 ? fraction * power_of_two(unit)
                              : (one + fraction) * power_of_two(unit + biased - 1);
    if (size > format->max)
        size = fraction ? NAN : INFINITY;
    return copysign(size, bits & format->sign ? -1 : 1);
}

static unsigned encode(const struct format *format, double rounded)
{
    unsigned sign = signbit(rounded) ? format->sign : 0, ones = format->sign - 1;
    if (isnan(rounded))
        return ones;
    if (isinf(rounded))
        return sign | ones >> format->fraction_bits << format->fraction_bits;
    int exponent = exponent_in(format, rounded);
    unsigned units = (unsigned)(fabs(rounded) * power_of_two(format->fraction_bits - exponent));
    unsigned binade = (unsigned)(exponent - format->min_exponent);
    return sign | ((binade << format->fraction_bits) + units);
}

double ref_read(const void *host, nf_dtype dtype, int64_t index)
{
    switch (dtype) {
    case NF_F32:
        return ((const float *)host)[index];
    case NF_F16:
    case NF_BF16:
        return decode(&formats[dtype], ((const uint16_t *)host)[index]);
    case NF_I32:
        return ((const int32_t *)host)[index];
    case NF_I64:
        return (double)((const int64_t *)host)[index];
    case NF_BOOL:
        return ((const uint8_t *)host)[index] != 0;
    case NF_I8:
        return ((const int8_t *)host)[index];
    case NF_F8_E4M3:
    case NF_F8_E5M2:
        return decode(&formats[dtype], ((const uint8_t *)host)[index]);
    }
    return NAN;
}

void ref_write(void *host, nf_dtype dtype, int64_t index, double value)
{
    double rounded = ref_round(value, dtype);
    switch (dtype) {
    case NF_F32:
        ((float *)host)[index] = (float)rounded;
        break;
    case NF_F16:
    case NF_BF16:
        ((uint16_t *)host)[index] = (uint16_t)encode(&formats[dtype], rounded);
        break;
    case NF_I32:
        ((int32_t *)host)[index] = (int32_t)rounded;
        break;
    case NF_I64:
        ((int64_t *)host)[index] = rounded < 0x1p63 ? (int64_t)rounded : INT64_MAX;
        break;
    case NF_BOOL:
    case NF_I8:
        ((int8_t *)host)[index] = (int8_t)rounded;
        break;
    case NF_F8_E4M3:
    case NF_F8_E5M2:
        ((uint8_t *)host)[index] = (uint8_t)encode(&formats[dtype], rounded);
    }
}

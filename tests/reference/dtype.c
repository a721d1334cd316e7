/* Conversions between double and the three dtypes, by arithmetic and not by the library's code. */
#include "reference/internal.h"

#include <string.h>

static const struct format {
    int fraction_bits, min_exponent;
    double max;
} formats[] = {
    [NF_F32] = {23, -126, FLT_MAX},
    [NF_F16] = {10, -14, 65504},
    [NF_BF16] = {7, -126, 0x1.fep127},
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

double ref_round(double value, nf_dtype dtype)
{
    const struct format *format = &formats[dtype];
    double size = fabs(value);
    if (dtype == NF_F32 && size <= FLT_MAX)
        return (float)value;
    if (size < 2 * format->max) {
        /* A sum with `shift` has the format's spacing, so the addition does the rounding. */
        double shift = power_of_two(exponent_in(format, size) - format->fraction_bits + 52);
        size = (size + shift) - shift;
    }
    return copysign(size > format->max ? INFINITY : size, value);
}

static double decode_half(const struct format *format, unsigned bits)
{
    unsigned one = 1U << format->fraction_bits;
    unsigned fraction = bits & (one - 1);
    int biased = (int)((bits & 0x7fff) >> format->fraction_bits);
    int unit = format->min_exponent - format->fraction_bits;
    double size;
    if (biased == 0x7fff >> format->fraction_bits)
        size = fraction ? NAN : INFINITY;
    else if (biased == 0)
        size = fraction * power_of_two(unit);
    else
        size = (one + fraction) * power_of_two(unit + biased - 1);
    return size * (1 - (int)(bits >> 14 & 2));
}

static uint16_t encode_half(const struct format *format, double rounded)
{
    unsigned sign = signbit(rounded) ? 0x8000 : 0;
    if (isnan(rounded))
        return 0x7fff;
    if (isinf(rounded))
        return (uint16_t)(sign | 0x7fffU >> format->fraction_bits << format->fraction_bits);
    int exponent = exponent_in(format, rounded);
    unsigned units = (unsigned)(fabs(rounded) * power_of_two(format->fraction_bits - exponent));
    unsigned binade = (unsigned)(exponent - format->min_exponent);
    return (uint16_t)(sign | ((binade << format->fraction_bits) + units));
}

double ref_read(const void *host, nf_dtype dtype, int64_t index)
{
    if (dtype == NF_F32)
        return ((const float *)host)[index];
    return decode_half(&formats[dtype], ((const uint16_t *)host)[index]);
}

void ref_write(void *host, nf_dtype dtype, int64_t index, double value)
{
    double rounded = ref_round(value, dtype);
    if (dtype == NF_F32)
        ((float *)host)[index] = (float)rounded;
    else
        ((uint16_t *)host)[index] = encode_half(&formats[dtype], rounded);
}

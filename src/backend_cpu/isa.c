/* This file is compiled for the baseline, and reaches kernels only through their tables. */
#include "backend_cpu/isa.h"

#include "core/runtime/message.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

/* Register state that the OS must save, as bits of XCR0. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

static bool supports(unsigned state, unsigned leaf_7_features)
{
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return has_all(a, state) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           has_all(b, leaf_7_features);
}

__attribute__((unused)) static bool supports_avx2(void)
{
    return supports(YMM_STATE, bit_AVX2);
}

__attribute__((unused)) static bool supports_avx512(void)
{
    return supports(ZMM_STATE, bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

/* The instruction has been measured, at twice the rate of f32, only on AMD's cores. */
bool nf_cpu_has_fast_pairs(void)
{
    unsigned a, b, c, d;
    const bool is_amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
    return is_amd && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has_all(a, bit_AVX512BF16);
}
#else
bool nf_cpu_has_fast_pairs(void)
{
    return false;
}
#endif

/* Widest first, across architectures too: a cap is where the search starts. A level that the build
 * leaves out has no kernels. */
static const nf_cpu_isa levels[] = {
    {
        .name = "avx512",
#ifdef NF_HAVE_AVX512
        &nf_cpu_kernels_avx512,
        supports_avx512,
#endif
    },
    {
        .name = "avx2",
#ifdef NF_HAVE_AVX2
        &nf_cpu_kernels_avx2,
        supports_avx2,
#endif
    },
    {
        .name = "neon",
#ifdef NF_HAVE_NEON
        &nf_cpu_kernels_neon,
#endif
    },
    {
        .name = "portable",
#ifdef NF_HAVE_PORTABLE
        &nf_cpu_kernels_portable,
#endif
    },
};
enum { LEVELS = sizeof levels / sizeof levels[0] };

static const char spaces[] = " \t\n\v\f\r";

/* In ASCII, whatever the locale. */
static bool spells(const char *text, const char *name)
{
    for (text += strspn(text, spaces); *name; text++, name++) {
        if ((*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text) != *name)
            return false;
    }
    return text[strspn(text, spaces)] == '\0';
}

nf_status nf_cpu_choose_isa(const char *cap, const nf_cpu_isa **isa)
{
    const char *origin = cap ? "cpu_isa" : "NORMFUSE_CPU_ISA";
    if (!cap)
        cap = getenv(origin);

    const nf_cpu_isa *level = cap && !spells(cap, "") ? NULL : levels;
    for (int i = 0; !level && i < LEVELS; i++)
        level = spells(cap, levels[i].name) ? &levels[i] : NULL;
    if (!level) {
        return nf_fail(NF_ERROR_INVALID, "%s is \"%s\"; it must be portable, avx2, avx512 or neon",
                       origin, cap);
    }

    for (; level < levels + LEVELS; level++) {
        if (level->kernels && (!level->is_usable || level->is_usable())) {
            *isa = level;
            return NF_OK;
        }
    }
    return nf_fail(NF_ERROR_UNAVAILABLE,
                   "this build has no instruction set that the processor and %s allow; build with "
                   "-Dcpu_isas=portable among the others",
                   origin);
}

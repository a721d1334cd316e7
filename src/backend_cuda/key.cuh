/* A key (gpu/key.h) as template arguments. The shared source is included in the body of a
 * template with these parameters; OpenCL compiles it once for each key, with macros instead. */

#define NF_KEY_PARAMETERS int NF_MODE, int NF_STATISTIC, int NF_STEPS_BEFORE, nf_u32... nf_codes
#define NF_CODE_COUNT ((int)sizeof...(nf_codes))
#define NF_KEY(i) (nth_code<(i), nf_codes...>::value)

template <int index, nf_u32... codes> struct nth_code {
    static constexpr nf_u32 value = 0;
};

template <int index, nf_u32 first, nf_u32... rest> struct nth_code<index, first, rest...> {
    static constexpr nf_u32 value = index == 0 ? first : nth_code<index - 1, rest...>::value;
};

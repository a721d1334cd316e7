/* Constants that follow from a key. */

/* Where its inner statistics are among its codes, or else NF_KEY_CODES. No search refers to the
 * result of another: at each use NVIDIA's compiler would go through that one for every code. */
#define NF_IS_INNER(i) (NF_CODE_OP(NF_KEY(i)) == NF_OP_STATISTIC)
#define NF_IF_INNER(i) NF_IS_INNER(i) ? (i):
#define NF_IF_INNER_FROM_END(i) NF_IF_INNER(NF_KEY_CODES - 1 - (i))
#define NF_PLUS_ONE(i) +NF_IS_INNER(i)
#define NF_PLUS_INDEX(i) +(NF_IS_INNER(i) ? (i) : 0)
enum { NF_INNER_COUNT = 0 NF_EACH_CODE(NF_PLUS_ONE) };
enum { NF_INNER_0 = NF_EACH_CODE(NF_IF_INNER)(int) NF_KEY_CODES };
enum { NF_LAST_INNER = NF_EACH_CODE(NF_IF_INNER_FROM_END) - 1 };
enum { NF_INNER_2 = NF_INNER_COUNT > 2 ? (int)NF_LAST_INNER : (int)NF_KEY_CODES };
enum {
    NF_INNER_1 = NF_INNER_COUNT < 2 ? (int)NF_KEY_CODES
                                    : (0 NF_EACH_CODE(NF_PLUS_INDEX)) - (int)NF_INNER_0 -
                                          (NF_INNER_COUNT > 2 ? (int)NF_LAST_INNER : 0)
};
#undef NF_PLUS_INDEX
#undef NF_PLUS_ONE
#undef NF_IF_INNER_FROM_END
#undef NF_IF_INNER
#undef NF_IS_INNER

/* The code that comes `back` places before the one at `index`, or the first. */
#define NF_CODE_BEFORE(index, back) NF_KEY((int)(index) > (back) ? (int)(index) - (back) : 0)

/* Whether the kernel needs the code for these at all. */
#define NF_OR_ROTATES(i)                                                                           \
    || (NF_CODE_OP(NF_KEY(i)) == NF_OP_STATISTIC && NF_STAT_ROTATES(NF_CODE_NUMBER(NF_KEY(i))))
#define NF_OR_RARE(i) || NF_IS_RARE(NF_KEY(i))
enum {
    NF_MAY_ROTATE = NF_KEY(0) == 0 || NF_STAT_ROTATES(NF_STATISTIC) NF_EACH_CODE(NF_OR_ROTATES),
    NF_HAS_RARE = false NF_EACH_CODE(NF_OR_RARE)
};
#undef NF_OR_RARE
#undef NF_OR_ROTATES

/* Constants that follow from a key. */

/* Where its inner statistics are among its codes, or else NF_KEY_CODES. */
#define NF_IS_INNER(i) (NF_CODE_OP(NF_KEY(i)) == NF_OP_STATISTIC)
#define NF_IF_FIRST(i) NF_IS_INNER(i) ? (i):
#define NF_IF_SECOND(i) NF_IS_INNER(i) && (i) > NF_INNER_0 ? (i):
#define NF_IF_THIRD(i) NF_IS_INNER(i) && (i) > NF_INNER_1 ? (i):
enum { NF_INNER_0 = NF_EACH_CODE(NF_IF_FIRST)(int) NF_KEY_CODES };
enum { NF_INNER_1 = NF_EACH_CODE(NF_IF_SECOND)(int) NF_KEY_CODES };
enum { NF_INNER_2 = NF_EACH_CODE(NF_IF_THIRD)(int) NF_KEY_CODES };
#undef NF_IF_THIRD
#undef NF_IF_SECOND
#undef NF_IF_FIRST
#undef NF_IS_INNER

enum {
    NF_INNER_COUNT = (NF_INNER_0 < (int)NF_KEY_CODES) + (NF_INNER_1 < (int)NF_KEY_CODES) +
                     (NF_INNER_2 < (int)NF_KEY_CODES)
};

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

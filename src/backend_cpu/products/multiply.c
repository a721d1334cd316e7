/* The micro-kernel of Linear and ConvTranspose2d. It holds the sums of a few rows and one panel in
 * registers; each step loads a row of the panel, and multiplies it by one value of each row. */
#include "backend_cpu/products/entries.h"

/* The sums, a row of the panel and the values it is multiplied by fill the registers. AVX-512 and
 * AArch64 have 32, but for AArch64 GCC loads the values of all rows at once. */
#if defined(__AVX512F__)
enum { ROWS = 6, PANEL_VECTORS = 4 };
#elif defined(__aarch64__)
enum { ROWS = 5, PANEL_VECTORS = 4 };
#else
enum { ROWS = 6, PANEL_VECTORS = 2 };
#endif

enum { PANEL = PANEL_VECTORS * LANES };

typedef enum terms { SINGLES, PAIRS, TINY_PAIRS } terms;

NF_INLINE vec add_terms(terms kind, vec left, vec right, vec sum)
{
#ifdef NF_CPU_HAS_DOT_PAIRS
    if (kind == PAIRS)
        return vec_dot_pairs(left, right, sum);
#endif
    if (kind == SINGLES)
        return vec_fma(left, right, sum);
    const vec_bits l = (vec_bits)left, r = (vec_bits)right;
    sum = vec_fma((vec)(l & 0xffff0000), (vec)(r & 0xffff0000), sum);
    return vec_fma((vec)(l << 16), (vec)(r << 16), sum);
}

/* The kind, rows and vectors are constants wherever this is used. */
typedef struct patch {
    terms kind;
    int rows, vectors;
    const float *left[ROWS], *right;
    float *sums[ROWS];
} patch;

NF_INLINE void add_chain(const patch *p, int64_t begin, int64_t end, bool overwrites)
{
    vec sums[ROWS][PANEL_VECTORS];
    EACH (r, p->rows) {
        EACH (j, p->vectors)
            sums[r][j] = vec_splat(0);
    }
    for (int64_t i = begin; i < end; i++) {
        vec right[PANEL_VECTORS];
        EACH (j, p->vectors)
            right[j] = vec_read(p->right + i * PANEL + j * LANES);
        EACH (r, p->rows) {
            const vec left = vec_splat(p->left[r][i]);
            EACH (j, p->vectors)
                sums[r][j] = add_terms(p->kind, left, right[j], sums[r][j]);
        }
    }
    EACH (r, p->rows) {
        EACH (j, p->vectors) {
            float *to = p->sums[r] + j * LANES;
            vec_write(to, overwrites ? sums[r][j] : vec_read(to) + sums[r][j]);
        }
    }
}

NF_INLINE void multiply_patch(const nf_cpu_block *b, terms kind, const nf_cpu_row *row, int rows,
                              int64_t column, int vectors)
{
    patch p = {
        .kind = kind, .rows = rows, .vectors = vectors, .right = b->right + column * b->depth};
    EACH (r, rows) {
        p.left[r] = b->left + row[r].left;
        p.sums[r] = b->sums + row[r].sums + column;
        EACH (line, (vectors * LANES + LINE_FLOATS - 1) / LINE_FLOATS)
            prefetch(p.sums[r], line * NF_CPU_LINE);
    }
    for (int64_t i = 0; i < b->depth; i += NF_CPU_CHAIN)
        add_chain(&p, i, min_i64(i + NF_CPU_CHAIN, b->depth), b->overwrites && i == 0);
}

/* The rows stay in L1 while the panels go by. */
NF_INLINE void multiply_rows(const nf_cpu_block *b, terms kind, const nf_cpu_row *row, int rows)
{
    int64_t column = 0;
    for (; b->columns - column > PANEL - LANES; column += PANEL)
        multiply_patch(b, kind, row, rows, column, PANEL_VECTORS);
    const int64_t vectors = divide_up(b->columns - column, LANES);
    EACH (count, PANEL_VECTORS - 1) {
        if (vectors == count + 1)
            multiply_patch(b, kind, row, rows, column, count + 1);
    }
}

NF_INLINE void multiply_terms(const nf_cpu_block *block, terms kind)
{
    const nf_cpu_block b = *block;
    const nf_cpu_row *row = b.rows, *end = row + b.row_count;
    for (; end - row >= ROWS; row += ROWS)
        multiply_rows(&b, kind, row, ROWS);
    for (; end - row >= 2; row += 2)
        multiply_rows(&b, kind, row, 2);
    if (row < end)
        multiply_rows(&b, kind, row, 1);
}

static void multiply(const nf_cpu_block *block)
{
    multiply_terms(block, SINGLES);
}

#ifdef NF_CPU_HAS_DOT_PAIRS
static void multiply_pairs(const nf_cpu_block *block)
{
    multiply_terms(block, PAIRS);
}

/* Rare, so one row at a time will do. */
static void multiply_tiny_pairs(const nf_cpu_block *block)
{
    for (int64_t i = 0; i < block->row_count; i++)
        multiply_rows(block, TINY_PAIRS, &block->rows[i], 1);
}

/* From 2^-56 up, a bf16 is a multiple of 2^-63, so no product or sum of products is denormal. */
static bool has_tiny_halves(const float *pairs, int64_t count)
{
    enum { SMALLEST_SAFE = (127 - 56) << 7 };
    uint16_t least = UINT16_MAX;
    for (int64_t i = 0; i < 2 * count; i++) {
        uint16_t half;
        memcpy(&half, (const char *)pairs + 2 * i, sizeof half);
        half = (uint16_t)((half & 0x7fff) - 1); /* zero becomes the largest */
        least = half < least ? half : least;
    }
    return least < SMALLEST_SAFE - 1;
}
#endif

static void multiply_lanes(const nf_cpu_block *block)
{
    const nf_cpu_block b = *block;
    for (const nf_cpu_row *row = b.rows; row < b.rows + b.row_count; row++) {
        const float *left = b.left + row->left;
        float *sums = b.sums + row->sums;
        for (int64_t i = 0; i < b.columns; i += LANES)
            vec_write(sums + i,
                      vec_fma(vec_read(left + i), vec_read(b.right + i), vec_read(sums + i)));
    }
}

static void fold(float *sums, float *totals, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const vec a = vec_read(totals + i), b = vec_read(sums + i);
        const vec total = a + b, taken = total - a;
        const vec lost = (a - (total - taken)) + (b - taken);
        vec_write(totals + i, total);
        /* An infinite total has lost nothing. */
        vec_write(sums + i, vec_if_nan(lost, vec_splat(0), lost));
    }
}

static void unfold(float *sums, const float *totals, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        vec_write(sums + i, vec_read(sums + i) + vec_read(totals + i));
}

const nf_cpu_product_kernels KERNEL(product_kernels) = {
    .lanes = LANES,
    .panel_columns = PANEL,
    .beats_blas = LANES >= 8,
    .pack = KERNEL(pack),
    .multiply = multiply,
    .multiply_lanes = multiply_lanes,
    .multiply_unpacked = KERNEL(multiply_unpacked),
#ifdef NF_CPU_HAS_DOT_PAIRS
    .multiply_pairs = multiply_pairs,
    .multiply_tiny_pairs = multiply_tiny_pairs,
    .has_tiny_halves = has_tiny_halves,
#endif
    .fold = fold,
    .unfold = unfold,
};

/* Products with few rows, whose time is that of reading the weight. It is not packed: vectors run
 * the way it lies in memory. */
#include "backend_cpu/products/entries.h"

/* Along the depth: dot products ---------------------------------------------------------------- */

enum {
    /* With a vector of each row and one of the weight, these sums fill 16 registers. */
    DOT_ROWS = 3,
    DOT_COLUMNS = 4,
    /* Half a chain in each lane leaves room for adding up the stretches and the lanes. */
    STRETCH = NF_CPU_CHAIN / 2 * LANES,
    SHORT_DOT = 256
};

_Static_assert(SHORT_DOT <= STRETCH, "a short dot product is one stretch");

typedef struct operands {
    const float *left[DOT_ROWS];
    const char *right[DOT_COLUMNS];
    int64_t ahead; /* bytes from a column to the one that takes its place */
} operands;

NF_INLINE void add_terms(const operands *o, nf_dtype dtype, int rows, int64_t at, int count,
                         vec sums[DOT_ROWS][DOT_COLUMNS])
{
    vec left[DOT_ROWS];
    EACH (r, rows) {
        left[r] = vec_read(o->left[r] + at);
        if (count < LANES)
            left[r] = vec_first(count, left[r], vec_splat(0));
    }
    EACH (c, DOT_COLUMNS) {
        prefetch(o->right[c], at * element_bytes(dtype) + o->ahead);
        vec right = vec_load(o->right[c], dtype, at, count);
        if (count < LANES)
            right = vec_first(count, right, vec_splat(0));
        EACH (r, rows)
            sums[r][c] = vec_fma(left[r], right, sums[r][c]);
    }
}

NF_INLINE void add_stretch(const operands *o, nf_dtype dtype, int rows, int64_t at, int64_t end,
                           vec totals[DOT_ROWS][DOT_COLUMNS])
{
    vec sums[DOT_ROWS][DOT_COLUMNS];
    EACH (i, rows * DOT_COLUMNS)
        sums[i / DOT_COLUMNS][i % DOT_COLUMNS] = vec_splat(0);
    for (; at + LANES <= end; at += LANES)
        add_terms(o, dtype, rows, at, LANES, sums);
    if (at < end)
        add_terms(o, dtype, rows, at, (int)(end - at), sums);
    EACH (i, rows * DOT_COLUMNS)
        totals[i / DOT_COLUMNS][i % DOT_COLUMNS] += sums[i / DOT_COLUMNS][i % DOT_COLUMNS];
}

NF_INLINE void add_rows(const operands *o, nf_dtype dtype, int rows, int64_t depth,
                        vec totals[DOT_ROWS][DOT_COLUMNS])
{
    for (int64_t at = 0; at < depth; at += STRETCH) {
        const int64_t end = min_i64(at + STRETCH, depth);
        if (rows == 1)
            add_stretch(o, dtype, 1, at, end, totals);
        else if (rows == 2)
            add_stretch(o, dtype, 2, at, end, totals);
        else
            add_stretch(o, dtype, DOT_ROWS, at, end, totals);
    }
}

NF_INLINE vec add_halves(vec a, vec b, int level)
{
    return vec_unzip(a, b, level, false) + vec_unzip(a, b, level, true);
}

/* Leaves the total of v[c] in lane c. */
NF_INLINE vec add_lanes(const vec v[DOT_COLUMNS])
{
    vec all = add_halves(add_halves(v[0], v[1], 0), add_halves(v[2], v[3], 0), 1);
    NF_UNROLLED
    for (int level = 2; level < LANE_BITS; level++)
        all = add_halves(all, all, level);
    return all;
}

static void dot_rows(const nf_cpu_block *block, operands *o, nf_dtype dtype, int64_t row,
                     int64_t column)
{
    const int rows = (int)min_i64(DOT_ROWS, block->row_count - row);
    vec totals[DOT_ROWS][DOT_COLUMNS] = {0};
    for (int r = 0; r < DOT_ROWS; r++)
        o->left[r] = block->left + block->rows[row + min_i64(r, rows - 1)].left;
    if (dtype == NF_F32)
        add_rows(o, NF_F32, rows, block->depth, totals);
    else if (dtype == NF_F16)
        add_rows(o, NF_F16, rows, block->depth, totals);
    else
        add_rows(o, NF_BF16, rows, block->depth, totals);
    for (int r = 0; r < rows; r++) {
        float *sums = block->sums + block->rows[row + r].sums + column;
        const vec all = add_lanes(totals[r]);
        EACH (c, DOT_COLUMNS)
            sums[c] = block->overwrites ? all[c] : sums[c] + all[c];
    }
}

/* One short row, as a Linear with one output has. The setup of dot_rows would take most of its
 * time. Gives how many columns it took. */
NF_INLINE int64_t dot_short_row(nf_cpu_block b, const char *right, nf_dtype dtype, int64_t stride)
{
    operands o = {{b.left + b.rows->left}, .ahead = NF_CPU_PREFETCH_BYTES};
    float *sums = b.sums + b.rows->sums;
    int64_t column = 0;
    for (; column + DOT_COLUMNS <= b.columns; column += DOT_COLUMNS) {
        vec totals[DOT_ROWS][DOT_COLUMNS];
        EACH (c, DOT_COLUMNS) {
            o.right[c] = right + (column + c) * stride;
            totals[0][c] = vec_splat(0);
        }
        add_stretch(&o, dtype, 1, 0, b.depth, totals);
        const vec all = add_lanes(totals[0]);
        memcpy(sums + column, &all, DOT_COLUMNS * sizeof(float));
    }
    return column;
}

static void dot_columns(const nf_cpu_block *block, const nf_cpu_matrix *right)
{
    const int64_t stride = right->column_stride * element_bytes(right->dtype);
    const bool is_short = block->row_count == 1 && block->overwrites && block->depth <= SHORT_DOT;
    int64_t column = 0;
    if (is_short && right->dtype == NF_F32)
        column = dot_short_row(*block, right->data, NF_F32, stride);
    else if (is_short && right->dtype == NF_BF16)
        column = dot_short_row(*block, right->data, NF_BF16, stride);
    for (; column < block->columns; column += DOT_COLUMNS) {
        operands o = {.ahead = DOT_COLUMNS * stride};
        /* Past the last column it is read again, into the padding of the sums. */
        for (int c = 0; c < DOT_COLUMNS; c++)
            o.right[c] = right->data + min_i64(column + c, block->columns - 1) * stride;
        for (int64_t row = 0; row < block->row_count; row += DOT_ROWS)
            dot_rows(block, &o, right->dtype, row, column);
    }
}

/* Along the columns: sums of scaled lines ------------------------------------------------------ */

enum { LINES = NF_CPU_LINES_DEPTH / NF_CPU_CHAIN }; /* so that the sums take one chain */

/* Adds `lines` rows of the right factor from row `at` on, in `count` columns. */
NF_INLINE void add_vector(const nf_cpu_block *b, const nf_cpu_matrix *right, nf_dtype dtype,
                          int64_t at, int lines, int64_t column, int count)
{
    const int64_t stride = right->row_stride * element_bytes(dtype);
    vec terms[LINES];
    EACH (i, lines) {
        const char *line = right->data + (at + i) * stride;
        prefetch(line, LINES * stride + column * element_bytes(dtype));
        terms[i] = vec_load(line, dtype, column, count);
    }
    for (const nf_cpu_row *row = b->rows; row < b->rows + b->row_count; row++) {
        float *sums = b->sums + row->sums + column;
        vec sum = vec_splat(0);
        EACH (i, lines)
            sum = vec_fma(vec_splat(b->left[row->left + at + i]), terms[i], sum);
        vec_write(sums, b->overwrites && at == 0 ? sum : vec_read(sums) + sum);
    }
}

NF_INLINE void add_lines(nf_cpu_block b, nf_cpu_matrix right, nf_dtype dtype)
{
    for (int64_t at = 0; at < b.depth;) {
        const bool whole = at + LINES <= b.depth;
        for (int64_t column = 0; column < b.columns; column += LANES) {
            const int count = (int)min_i64(LANES, b.columns - column);
            if (whole && count == LANES)
                add_vector(&b, &right, dtype, at, LINES, column, LANES);
            else if (whole)
                add_vector(&b, &right, dtype, at, LINES, column, count);
            else
                add_vector(&b, &right, dtype, at, 1, column, count);
        }
        at += whole ? LINES : 1;
    }
}

void KERNEL(multiply_unpacked)(const nf_cpu_block *block, const nf_cpu_matrix *right)
{
    if (right->row_stride == 1)
        dot_columns(block, right);
    else if (right->dtype == NF_F32)
        add_lines(*block, *right, NF_F32);
    else if (right->dtype == NF_F16)
        add_lines(*block, *right, NF_F16);
    else
        add_lines(*block, *right, NF_BF16);
}

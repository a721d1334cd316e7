/* Converting any matrix to rows of f32. */
#include "backend_cpu/products/entries.h"

NF_INLINE void copy_rows(nf_cpu_matrix m, nf_dtype dtype, float *to, int64_t pitch)
{
    const int64_t size = element_bytes(dtype), stride = m.row_stride * size;
    /* The rows are too short and too far apart for the hardware to see them coming. */
    const int64_t ahead = divide_up(NF_CPU_PREFETCH_BYTES, m.columns * size + NF_CPU_LINE) * stride;
    for (int64_t row = 0; row < m.rows; row++, to += pitch) {
        const char *from = m.data + row * stride;
        int64_t i = 0;
        for (; i + LANES <= m.columns; i += LANES) {
            prefetch(from, ahead + i * size);
            vec_write(to + i, vec_load(from, dtype, i, LANES));
        }
        if (i < m.columns)
            vec_write(to + i, vec_load(from, dtype, i, (int)(m.columns - i)));
    }
}

NF_INLINE void transpose(vec *v)
{
    EACH (level, LANE_BITS) {
        vec next[LANES];
        EACH (i, LANES)
            next[i] = vec_unzip(v[2 * i % LANES], v[2 * i % LANES + 1], level, i >= LANES / 2);
        EACH (i, LANES)
            v[i] = next[i];
    }
}

/* At most LANES rows and columns, whose columns are dense and `stride` bytes apart. */
NF_INLINE void turn_square(const char *from, nf_dtype dtype, int64_t stride, int rows, int columns,
                           float *to, int64_t pitch)
{
    vec v[LANES];
    EACH (i, LANES) {
        v[i] = vec_splat(0);
        if (i < columns) {
            prefetch(from, (LANES + i) * stride);
            v[i] = vec_load(from + i * stride, dtype, 0, rows);
        }
    }
    transpose(v);
    EACH (i, LANES) {
        if (i < rows)
            vec_write(to + i * pitch, v[i]);
    }
}

NF_INLINE void turn_columns(nf_cpu_matrix m, nf_dtype dtype, float *to, int64_t pitch)
{
    const int64_t size = element_bytes(dtype), stride = m.column_stride * size;
    for (int64_t column = 0; column < m.columns; column += LANES) {
        const int columns = (int)min_i64(LANES, m.columns - column);
        for (int64_t row = 0; row < m.rows; row += LANES) {
            const int rows = (int)min_i64(LANES, m.rows - row);
            const char *from = m.data + column * stride + row * size;
            float *square = to + row * pitch + column;
            if (rows == LANES && columns == LANES)
                turn_square(from, dtype, stride, LANES, LANES, square, pitch);
            else
                turn_square(from, dtype, stride, rows, columns, square, pitch);
        }
    }
}

NF_INLINE void gather_elements(nf_cpu_matrix m, nf_dtype dtype, float *to, int64_t pitch)
{
    for (int64_t row = 0; row < m.rows; row++, to += pitch) {
        /* Stale padding might be denormal, which is slow to multiply. */
        vec_write(to + (m.columns - 1) / LANES * LANES, vec_splat(0));
        for (int64_t i = 0; i < m.columns; i++) {
            const int64_t at = row * m.row_stride + i * m.column_stride;
            to[i] = read_element(m.data + at * element_bytes(dtype), dtype);
        }
    }
}

NF_INLINE void pack_as(nf_cpu_matrix m, nf_dtype dtype, float *to, int64_t pitch)
{
    if (m.column_stride == 1 || m.columns == 1)
        copy_rows(m, dtype, to, pitch);
    else if (m.row_stride == 1 && m.rows > 1)
        turn_columns(m, dtype, to, pitch);
    else
        gather_elements(m, dtype, to, pitch);
}

void KERNEL(pack)(const nf_cpu_matrix *from, float *to, int64_t pitch)
{
    if (from->dtype == NF_F32)
        pack_as(*from, NF_F32, to, pitch);
    else if (from->dtype == NF_F16)
        pack_as(*from, NF_F16, to, pitch);
    else
        pack_as(*from, NF_BF16, to, pitch);
}

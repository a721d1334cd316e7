/* Sums across a block's threads, through a table in shared memory. Value i of a thread is at
 * table[i * block_size() + thread_index()]. */

/* Enough to overlap the reads. NVIDIA's compiler would make the folds most of a kernel. */
#define NF_UNROLL_A_LITTLE _Pragma("unroll 4")

/* A longer line first folds onto this many threads. */
enum { NF_LINE_HEADS = 16 };

/* The threads whose values are summed: `count` of them, `distance` apart, this being number `rank`.
 * An idle thread's count is 0. */
typedef struct nf_line {
    NF_SHARED float *cell; /* this thread's first */
    nf_u32 rank, count, distance, block;
} nf_line;

/* Adds values [first, first + width) of every `step`-th thread from `rank` on, and before `end`. */
NF_FN void add_line(const nf_line *line, int first, int width, nf_u32 rank, nf_u32 step, nf_u32 end,
                    float *totals)
{
    NF_SHARED const float *head = line->cell + first * line->block - line->rank * line->distance;
    NF_UNROLL
    for (int i = 0; i < width; i++)
        totals[i] = 0.0f;
    NF_UNROLL_A_LITTLE
    for (; rank < end; rank += step) {
        NF_UNROLL
        for (int i = 0; i < width; i++)
            totals[i] += head[i * line->block + rank * line->distance];
    }
}

/* The first round, for each thread's `values`. Barriers stand before and after it. */
NF_BETWEEN_BARRIERS void fold_onto_heads(const nf_line *line, int values)
{
    if (line->rank >= NF_LINE_HEADS || line->rank + NF_LINE_HEADS >= line->count)
        return;
    NF_NO_UNROLL
    for (int i = 0; i < values; i++) {
        float total;
        add_line(line, i, 1, line->rank, NF_LINE_HEADS, line->count, &total);
        line->cell[i * line->block] = total;
    }
}

/* The second round, which any thread of the line may do. */
NF_FN void add_heads(const nf_line *line, int first, int width, float *totals)
{
    add_line(line, first, width, 0, 1, min(line->count, (nf_u32)NF_LINE_HEADS), totals);
}

/* Sweeps of rows that lie side by side, as those of a transposed x do. Vectors run across the rows,
 * so each lane of sweep.h's accumulators becomes an array. The additions and their order are the
 * same, and so are the bits. */
#include "backend_cpu/kernels/sweep.h"

/* A tally of each row. */
typedef struct tallies {
    float first[NF_CPU_PANEL_GROUPS + NF_CPU_SLACK], second[NF_CPU_PANEL_GROUPS + NF_CPU_SLACK];
} tallies;

enum { OF_WAYS = LANE_BITS + 1 }; /* after the lanes that wait to be folded */

_Static_assert((OF_WAYS + WAYS) * sizeof(tallies) <= NF_CPU_ROOM_ACROSS * sizeof(float),
               "the panel's room holds them");

NF_INLINE tally read_tally(sweep_kind kind, const tallies *from, int64_t row)
{
    return (tally){vec_read(from->first + row),
                   kind == SWEEP_DEVIATIONS ? vec_read(from->second + row) : vec_splat(0)};
}

NF_INLINE void write_tally(sweep_kind kind, tallies *to, int64_t row, tally t)
{
    vec_write(to->first + row, t.first);
    if (kind == SWEEP_DEVIATIONS)
        vec_write(to->second + row, t.second);
}

static void clear(sweep_kind kind, int rows, tallies *to)
{
    for (int64_t row = 0; row < rows; row += LANES)
        write_tally(kind, to, row, empty_tally(kind));
}

static void join_into(sweep_kind kind, int rows, tallies *to, const tallies *from)
{
    for (int64_t row = 0; row < rows; row += LANES)
        write_tally(kind, to, row,
                    join(kind, read_tally(kind, to, row), read_tally(kind, from, row)));
}

/* Counts in one value of each row. */
NF_INLINE void take_line(sweeper s, const char *line, int rows, const float *centers, tallies *to)
{
    for (int64_t row = 0; row < rows; row += LANES) {
        const int count = (int)(rows - row);
        const tally t = read_tally(s.kind, to, row);
        const vec center = vec_read(centers + row);
        prefetch(line, s.ahead + row * element_bytes(s.dtype));
        write_tally(s.kind, to, row,
                    count >= LANES ? take(s, t, line, row, LANES, center, NULL)
                                   : take(s, t, line, row, count, center, NULL));
    }
}

typedef struct across {
    sweep_kind kind;
    const nf_cpu_panel *panel;
    const float *centers;
} across;

NF_INLINE void take_typed(sweep_kind kind, const across *a, const char *line, int64_t ahead,
                          tallies *to)
{
    const nf_cpu_panel *p = a->panel;
    if (p->dtype == NF_F32)
        take_line((sweeper){kind, NF_F32, .ahead = ahead}, line, p->rows, a->centers, to);
    else if (p->dtype == NF_BF16)
        take_line((sweeper){kind, NF_BF16, .ahead = ahead}, line, p->rows, a->centers, to);
    else
        take_line((sweeper){kind, NF_F16, .ahead = ahead}, line, p->rows, a->centers, to);
}

#define KINDS(X) X(SUM) X(MAGNITUDES) X(SQUARES) X(DEVIATIONS) X(EXP) X(MAX) X(MIN) X(PEAK)
#define CASE(KIND)                                                                                 \
    case SWEEP_##KIND:                                                                             \
        take_typed(SWEEP_##KIND, a, line, ahead, to);                                              \
        break;

/* Counts in value `index` of each row. The next that one lane takes is a vector further on. */
static void take_values(const across *a, int64_t index, tallies *to)
{
    const nf_cpu_panel *p = a->panel;
    const char *line = p->data + index * p->step;
    const int64_t lines_ahead = divide_up(NF_CPU_PREFETCH_BYTES, p->rows * p->pitch);
    const int64_t ahead = lines_ahead * LANES * p->step;
    switch (a->kind) {
        KINDS(CASE)
    default:
        break;
    }
}

/* What tally_row and tally_short_rows leave in one lane. */
static void tally_lane(const across *a, int lane, tallies *total, tallies ways[WAYS])
{
    const int rows = a->panel->rows, width = a->panel->width;
    int64_t at = 0;
    clear(a->kind, rows, total);
    while (width > SHORT_ROW && at + STRIDE <= width) {
        for (int way = 0; way < WAYS; way++)
            clear(a->kind, rows, &ways[way]);
        for (const int64_t end = min_i64(width, at + (int64_t)DEPTH * STRIDE);
             at + STRIDE <= end;) {
            for (int way = 0; way < WAYS; way++, at += LANES)
                take_values(a, at + lane, &ways[way]);
        }
        join_into(a->kind, rows, &ways[0], &ways[1]);
        join_into(a->kind, rows, &ways[2], &ways[3]);
        join_into(a->kind, rows, &ways[0], &ways[2]);
        join_into(a->kind, rows, total, &ways[0]);
    }
    for (; at + lane < width; at += LANES)
        take_values(a, at + lane, total);
}

void KERNEL(sweep_across)(sweep_kind kind, const nf_cpu_panel *panel, sweep_arrays *arrays)
{
    const across a = {kind, panel, arrays->center};
    tallies *const room = (tallies *)panel->kept, *next = room;
    for (int lane = 0; lane < LANES; lane++) {
        tally_lane(&a, lane, next++, room + OF_WAYS);
        for (int bits = lane; bits & 1; bits >>= 1, next--)
            join_into(kind, panel->rows, next - 2, next - 1);
    }
    for (int64_t row = 0; row < panel->rows; row += LANES)
        record(kind, arrays, row, read_tally(kind, room, row));
}

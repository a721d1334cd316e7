/* Hopper's instructions for products: barriers in shared memory, tensor copies and wgmma. */

enum {
    WARPGROUP = 128,
    MMA_ROWS = 64,
    MMA_SUMS = MMA_ROWS * NF_TILE_COLUMNS / WARPGROUP,
    CHUNK_BYTES = 16,
    SWIZZLE_ROWS = NF_SWIZZLE_BYTES / NF_TILE_LINE_BYTES,
};

NF_FN nf_u32 shared_address(const void *pointer)
{
    return (nf_u32)__cvta_generic_to_shared(pointer);
}

/* True in one lane of a warp, all of whose lanes must ask. */
NF_FN bool is_elected()
{
    nf_u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.b32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

NF_FN void barrier_init(nf_u32 barrier, nf_u32 arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.proxy.async.shared::cta;" ::"r"(barrier),
                 "r"(arrivals)
                 : "memory");
}

NF_FN void barrier_arrive(nf_u32 barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives, and makes the phase wait for copies of this many bytes too. */
NF_FN void barrier_expect(nf_u32 barrier, nf_u32 bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended. */
NF_FN void barrier_wait(nf_u32 barrier, nf_u32 parity)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Copies one line of each of a tile's rows, swizzled. What lies outside the matrix is zeros. */
NF_FN void copy_lines(nf_u32 to, const CUtensorMap *map, int line, int row, nf_u32 barrier)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(line * NF_LINE_HALVES), "r"(row), "r"(barrier)
                 : "memory");
}

/* Where a *chunk* of 16 bytes lies in swizzled lines. */
NF_FN nf_u32 chunk_offset(int row, int chunk)
{
    return row * NF_TILE_LINE_BYTES + (chunk ^ row % SWIZZLE_ROWS) * CHUNK_BYTES;
}

/* Starts to copy one word, or a zero without reading. */
NF_FN void copy_word(nf_u32 to, nf_u64 from, bool reads)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(reads ? 4 : 0)
                 : "memory");
}

NF_FN void end_word_group()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int LATER> NF_FN void await_word_groups_but()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
}

NF_FN void load_chunk(nf_u32 from, float *v)
{
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
                 : "r"(from)
                 : "memory");
}

NF_FN void store_chunk(nf_u32 to, const nf_u32 *words)
{
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
}

/* Each lane names a chunk. Lane l gets in v[i] word l % 4 of the one that lane 8 i + l / 4 named.
 */
NF_FN void load_across_lanes(nf_u32 from, float *v)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
                 : "r"(from)
                 : "memory");
}

/* Lets the tensor cores see what this thread has stored. */
NF_FN void publish_stores()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Describes a *slice*, the 16 values of each line that one wgmma takes. */
NF_FN nf_u64 describe_slice(nf_u32 lines, int slice)
{
    const nf_u64 swizzle_128 = 1ull << 62, eight_rows = (nf_u64)(NF_SWIZZLE_BYTES / 16) << 32;
    return swizzle_128 | eight_rows | (lines / 16 + 2 * slice);
}

#define NF_EIGHT(d, i)                                                                             \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),    \
        "+f"(d[i + 6]), "+f"(d[i + 7])

#define NF_SUMS(d)                                                                                 \
    NF_EIGHT(d, 0), NF_EIGHT(d, 8), NF_EIGHT(d, 16), NF_EIGHT(d, 24), NF_EIGHT(d, 32),             \
        NF_EIGHT(d, 40), NF_EIGHT(d, 48), NF_EIGHT(d, 56)

/* After the sums come the flag for adding and the weight. */
#define NF_WGMMA(type, x, rest)                                                                    \
    "{ .reg .pred add; setp.ne.b32 add, %64, 0;\n"                                                 \
    "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                              \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                                       \
    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                             \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                             \
    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"                              \
    "}, " x ", %65, add, 1, 1, " rest "; }"

/* Starts d = x * weight^T, or adds that to d, for 64 rows of x and 128 of the weight. Lane l of
 * warp w has in d[4 j + 2 h + i] row 16 w + 8 h + l / 4 and column 8 j + 2 (l % 4) + i. */
template <int FACTORS> NF_FN void mma(float (&d)[MMA_SUMS], nf_u64 x, nf_u64 weight, bool add)
{
    if (FACTORS == NF_FACTORS_BF16)
        asm volatile(NF_WGMMA("bf16", "%66", "0, 0")
                     : NF_SUMS(d)
                     : "r"((int)add), "l"(weight), "l"(x));
    else
        asm volatile(NF_WGMMA("f16", "%66", "0, 0")
                     : NF_SUMS(d)
                     : "r"((int)add), "l"(weight), "l"(x));
}

/* The same for f16 with x in registers: x[2 j + h] has that row's values 8 j + 2 (l % 4) and the
 * next. */
NF_FN void mma_held(float (&d)[MMA_SUMS], const nf_u32 *x, nf_u64 weight, bool add)
{
    asm volatile(NF_WGMMA("f16", "{%66, %67, %68, %69}", "0")
                 : NF_SUMS(d)
                 : "r"((int)add), "l"(weight), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

NF_FN void mma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

NF_FN void mma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Keeps the compiler from moving arithmetic on d across this point. */
NF_FN void pin(float (&d)[MMA_SUMS])
{
    NF_UNROLL
    for (int i = 0; i < MMA_SUMS; i++)
        asm volatile("" : "+f"(d[i])::"memory");
}

NF_FN void mma_wait(float (&d)[MMA_SUMS])
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
}

/* The tensor core truncates as it adds, so it sums only one line, and these keep the total. */
NF_FN void add_sums(float (&total)[MMA_SUMS], const float (&d)[MMA_SUMS])
{
    NF_UNROLL
    for (int i = 0; i < MMA_SUMS; i++)
        total[i] += d[i];
    pin(total);
}

/* Adds an 8 by 4 times 4 by 8 product. Lane l gives value l % 4 of row l / 4 of each factor, and
 * has sums 2 l and 2 l + 1. */
NF_FN void mma_f64(double x, double weight, double *even, double *odd)
{
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(*even), "+d"(*odd)
                 : "d"(x), "d"(weight));
}

/* Two warpgroups take turns through barriers 1 and 2. */
NF_FN void await_turn(int group)
{
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * WARPGROUP) : "memory");
}

NF_FN void pass_turn(int group)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * WARPGROUP) : "memory");
}

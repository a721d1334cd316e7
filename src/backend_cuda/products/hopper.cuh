/* Hopper's instructions for products: barriers in shared memory, tensor copies and wgmma. */

enum { WARPGROUP = 128, MMA_ROWS = 64, MMA_SUMS = MMA_ROWS * NF_TILE_COLUMNS / WARPGROUP };

NF_FN nf_u32 shared_address(const void *pointer)
{
    return (nf_u32)__cvta_generic_to_shared(pointer);
}

NF_FN void barrier_init(nf_u64 *barrier, nf_u32 arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

NF_FN void barrier_arrive(nf_u64 *barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

/* Arrives, and makes the phase wait for copies of this many bytes too. */
NF_FN void barrier_expect(nf_u64 *barrier, nf_u32 bytes)
{
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended. */
NF_FN void barrier_wait(nf_u64 *barrier, nf_u32 parity)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* Copies one line of each of a tile's rows, swizzled. What lies outside the matrix is zeros. */
NF_FN void copy_lines(nf_u32 to, const CUtensorMap *map, int line, int row, nf_u64 *barrier)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(line * NF_LINE_HALVES), "r"(row), "r"(shared_address(barrier))
                 : "memory");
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

#define NF_WGMMA(type)                                                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;\n"                                    \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                 \
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                          \
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"                \
                 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                \
                 "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"                 \
                 "}, %64, %65, add, 1, 1, 0, 0; }"                                                 \
                 : NF_EIGHT(d, 0), NF_EIGHT(d, 8), NF_EIGHT(d, 16), NF_EIGHT(d, 24),               \
                   NF_EIGHT(d, 32), NF_EIGHT(d, 40), NF_EIGHT(d, 48), NF_EIGHT(d, 56)              \
                 : "l"(x), "l"(weight), "r"((int)add))

/* Starts d = x * weight^T, or adds that to d, for 64 rows of x and 128 of the weight. Lane l of
 * warp w has in d[4 j + 2 h + i] row 16 w + 8 h + l / 4 and column 8 j + 2 (l % 4) + i. */
template <int FACTORS> NF_FN void mma(float (&d)[MMA_SUMS], nf_u64 x, nf_u64 weight, bool add)
{
    if (FACTORS == NF_FACTORS_BF16)
        NF_WGMMA("bf16");
    else
        NF_WGMMA("f16");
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

/* Redoes the patches in doubt from the factors themselves, on the tensor cores in f64. */

/* The block's warps share out k. In a warp, four lanes take 32 values of each of the 8 rows; which
 * lane has which of them doesn't matter, as it is the same in both factors. */
NF_FN void repair_patch(const nf_repair_arguments &a, int top, int left)
{
    enum { WARPS = NF_REPAIR_THREADS / NF_WARP, SUMS = NF_PATCH * NF_PATCH };
    __shared__ double of_warps[WARPS][SUMS];
    __shared__ float sums[SUMS];
    const int warp = threadIdx.x / NF_WARP, lane = threadIdx.x % NF_WARP;
    char *x_row = address_in(a.x, min(top + lane / 4, a.m - 1), 0);
    char *weight_row = address_in(a.weight, min(left + lane / 4, a.n - 1), 0);
    double even = 0.0, odd = 0.0;
    for (int first = 4 * warp; first * OCTET < a.k; first += 4 * WARPS) {
        float x[OCTET], weight[OCTET];
        load_octet(a.x, x_row, a.k, first + lane % 4, x);
        load_octet(a.weight, weight_row, a.k, first + lane % 4, weight);
        NF_UNROLL
        for (int i = 0; i < OCTET; i++)
            mma_f64(x[i], weight[i], &even, &odd);
    }
    of_warps[warp][2 * lane] = even;
    of_warps[warp][2 * lane + 1] = odd;
    __syncthreads();

    if (threadIdx.x < SUMS) {
        double sum = 0.0;
        for (int i = 0; i < WARPS; i++)
            sum += of_warps[i][threadIdx.x];
        sums[threadIdx.x] = (float)sum;
    }
    __syncthreads();

    if (threadIdx.x < SUMS / QUAD) {
        const int first = threadIdx.x * QUAD;
        const int row = top + first / NF_PATCH, column = left + first % NF_PATCH;
        float v[QUAD] = {sums[first], sums[first + 1], sums[first + 2], sums[first + 3]};
        finish<1>(a.epilogue, {row, column, a.m - row, a.n - column}, v);
    }
}

/* Neighbouring strips go to different blocks, which spreads the work of one bad row. */
NF_FN void repair(const nf_repair_arguments &a)
{
    const int across = (a.n + NF_TILE_COLUMNS - 1) / NF_TILE_COLUMNS;
    const int own = blockIdx.x + threadIdx.x % NF_WARP * gridDim.x;
    const nf_u32 word = own < a.strips ? global<nf_u32>(a.doubts)[own] : 0;
    for (nf_u32 lanes = __ballot_sync(whole_warp, word != 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1, strip = blockIdx.x + lane * gridDim.x;
        const nf_u32 doubts = __shfl_sync(whole_warp, word, lane);
        NF_NO_UNROLL
        for (int column = 0; column < NF_TILE_COLUMNS; column += NF_PATCH) {
            if (doubts >> column / QUAD & 1)
                repair_patch(a, strip / across * NF_STRIP_ROWS,
                             strip % across * NF_TILE_COLUMNS + column);
        }
    }
}

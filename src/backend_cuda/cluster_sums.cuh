/* Backward, a group too long for one block is held by a cluster (cluster.cuh), whose blocks send
 * each other their S0 and S1 on every trip. */

#ifdef NF_HAS_CLUSTERS
/* It lies in the bins that measuring takes, which a cluster leaves to a forward pass. Trips take
 * its halves in turn: a block can be only one trip ahead of another, since it waits for that one's
 * sums. */
struct nf_sums_mailbox {
    float2 sums[2][NF_PORTABLE_CLUSTER];
    nf_u64 barriers[2];
};

NF_FN void open_sums_mailbox(float *shared)
{
    nf_sums_mailbox *box = (nf_sums_mailbox *)shared;
    if (threadIdx.x < 2) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                     "fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(shared_address(box->barriers + threadIdx.x))
                     : "memory");
    }
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
}

NF_FN void close_sums_mailbox(float *shared)
{
    nf_sums_mailbox *box = (nf_sums_mailbox *)shared;
    block_barrier();
    if (threadIdx.x < 2) {
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];"
                     :
                     : "r"(shared_address(box->barriers + threadIdx.x))
                     : "memory");
    }
}

/* Replaces the block's two sums by the cluster's. A barrier of the block must lie between trips. */
NF_FN void sum_over_cluster(float *shared, nf_u32 trip, float *sums)
{
    nf_sums_mailbox *box = (nf_sums_mailbox *)shared;
    const nf_u32 blocks = __clusterSizeInBlocks(), half = trip & 1;
    const nf_u32 barrier = shared_address(box->barriers + half);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(barrier), "r"(blocks * (nf_u32)sizeof(float2))
                     : "memory");
    }
    if (threadIdx.x < blocks) {
        asm volatile("{ .reg .b32 cell, counter;\n"
                     "mapa.shared::cluster.u32 cell, %0, %2;\n"
                     "mapa.shared::cluster.u32 counter, %1, %2;\n"
                     "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 "
                     "[cell], {%3, %4}, [counter]; }"
                     :
                     : "r"(shared_address(box->sums[half] + __clusterRelativeBlockRank())),
                       "r"(barrier), "r"(threadIdx.x), "f"(sums[0]), "f"(sums[1])
                     : "memory");
    }
    wait_for_phase(barrier, trip >> 1 & 1);
    sums[0] = box->sums[half][0].x, sums[1] = box->sums[half][0].y;
    NF_NO_UNROLL
    for (nf_u32 block = 1; block < blocks; block++)
        sums[0] += box->sums[half][block].x, sums[1] += box->sums[half][block].y;
}
#endif

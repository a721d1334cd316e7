/* Thread-block clusters, from compute capability 9.0: a group too long for one block still stays in
 * registers, across several blocks that write their records into each other's shared memory. */

#if __CUDA_ARCH__ >= 900
#define NF_HAS_CLUSTERS

/* What each block receives: every block's record, and a barrier that counts their bytes. */
struct nf_mailbox {
    float4 records[NF_WARP];
    nf_u64 barrier;
};

NF_FN nf_mailbox *mailbox()
{
    __shared__ nf_mailbox box;
    return &box;
}

NF_FN nf_u32 shared_address(const void *pointer)
{
    return (nf_u32)__cvta_generic_to_shared(pointer);
}

/* A mailbox may be written only once its block has set it up. The block says so at its start, and
 * the others wait for that as late as they can. */
NF_FN void cluster_start(nf_u32 parts)
{
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                     "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                     "fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(shared_address(&mailbox()->barrier)), "r"(parts * (nf_u32)sizeof(float4))
                     : "memory");
    }
    __cluster_barrier_arrive_relaxed();
}

/* An asynchronous store needs no fence, which would wait for all of the block's memory traffic. */
NF_FN void send_record(nf_u32 to, nf_u32 part, nf_record record)
{
    asm volatile("{ .reg .b32 cell, counter;\n"
                 "mapa.shared::cluster.u32 cell, %0, %2;\n"
                 "mapa.shared::cluster.u32 counter, %1, %2;\n"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[cell], {%3, %4, %5, %6}, [counter]; }"
                 :
                 : "r"(shared_address(&mailbox()->records[part])),
                   "r"(shared_address(&mailbox()->barrier)), "r"(to), "f"(record.count),
                   "f"(record.center), "f"(record.low), "f"(record.sum)
                 : "memory");
}

NF_FN void wait_for_phase(nf_u32 barrier, nf_u32 parity)
{
    nf_u32 arrived = 0;
    while (!arrived) {
        asm volatile("{ .reg .pred done;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(arrived)
                     : "r"(barrier), "r"(parity)
                     : "memory");
    }
}

NF_FN nf_record shuffle_record(nf_record record, nf_u32 lane)
{
    return {__shfl_sync(whole_warp, record.count, lane),
            __shfl_sync(whole_warp, record.center, lane), __shfl_sync(whole_warp, record.low, lane),
            __shfl_sync(whole_warp, record.sum, lane)};
}

/* Merges the records of the cluster's `parts` blocks, of which this is number `part`. */
NF_FN nf_record cluster_record(int family, nf_u32 part, nf_u32 parts, nf_record own)
{
    __cluster_barrier_wait();
    if (threadIdx.x < parts)
        send_record(threadIdx.x, part, own);
    wait_for_phase(shared_address(&mailbox()->barrier), 0);

    const nf_u32 lane = threadIdx.x % NF_WARP;
    nf_record record = empty_record(family);
    if (lane < parts) {
        const float4 fields = mailbox()->records[lane];
        record = {fields.x, fields.y, fields.z, fields.w};
    }
    for (nf_u32 distance = 1; distance < parts; distance *= 2)
        record = merge_records(family, record, shuffle_record(record, lane + distance));
    return shuffle_record(record, 0);
}
#endif

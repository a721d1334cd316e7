/* Thread-block clusters, from compute capability 9.0: a group too long for one block still stays in
 * registers, across several blocks that write their records into each other's shared memory. */

#if __CUDA_ARCH__ >= 900
#define NF_HAS_CLUSTERS

/* A block's shared memory may be written only once the block runs. It says so at its start, and
 * the others wait for that as late as they can. */
NF_FN void cluster_start()
{
    __cluster_barrier_arrive_relaxed();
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
    __shared__ float4 records[NF_WARP];
    __cluster_barrier_wait();
    if (threadIdx.x < parts) {
        *(float4 *)__cluster_map_shared_rank(&records[part], threadIdx.x) =
            make_float4(own.count, own.center, own.low, own.sum);
    }
    __cluster_barrier_arrive();
    __cluster_barrier_wait();

    const nf_u32 lane = threadIdx.x % NF_WARP;
    nf_record record = empty_record(family);
    if (lane < parts) {
        const float4 fields = records[lane];
        record = {fields.x, fields.y, fields.z, fields.w};
    }
    for (nf_u32 distance = 1; distance < parts; distance *= 2)
        record = merge_records(family, record, shuffle_record(record, lane + distance));
    return shuffle_record(record, 0);
}
#endif

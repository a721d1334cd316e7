/* A few threads to a row of single values would write small pieces of many sectors. So a block
 * gathers its rows in shared memory, which teams within a warp don't need for their statistic. */

#if NF_PTX
NF_FN void write_fours(int type, nf_pointer to, NF_SHARED const float *values, nf_u32 count)
{
    NF_NO_UNROLL
    for (nf_u32 i = 4 * thread_index(); i < count; i += 4 * block_size()) {
        const float4 four = *(NF_SHARED const float4 *)(values + i);
        if (type == NF_TYPE_F32) {
            *(NF_GLOBAL float4 *)(to + 4 * i) = four;
        } else {
            const nf_u32 words[2] = {pack(type, four.x, four.y), pack(type, four.z, four.w)};
            store_words(to + 2 * i, 2, words);
        }
    }
}

/* Writes the block's rows from shared memory: as one run if they allow, or else a sector at a time.
 */
NF_FN void write_gathered(const nf_launch *launch, const nf_buffers *buffers, int tensor, int type,
                          NF_SHARED const float *values, nf_u32 length)
{
    const nf_u32 size = type == NF_TYPE_F32 ? 4 : 2,
                 teams = quotient(block_size(), launch->shape.rows.lanes);
    const nf_u32 first = block_index() * teams,
                 rows = min(teams, launch->shape.rows.groups.value - first);
    const nf_i64 offset = launch->tensors[tensor].offset + (nf_i64)first * (length * size);
    if ((launch->flags & NF_FLAG_DENSE) && (offset & (4 * size - 1)) == 0 && rows % 4 == 0) {
        write_fours(type, buffer_at(buffers, tensor, offset), values, rows * length);
        return;
    }
    NF_NO_UNROLL
    for (nf_u32 row = thread_index() / NF_SECTOR_VALUES; row < rows;
         row += block_size() / NF_SECTOR_VALUES) {
        const nf_place place = place_of_group(launch, first + row);
        const nf_pointer to = address_of(launch, buffers, tensor, &place);
        NF_NO_UNROLL
        for (nf_u32 i = thread_index() % NF_SECTOR_VALUES; i < length; i += NF_SECTOR_VALUES)
            store_value(type, to + i * size, values[row * length + i]);
    }
}
#endif

/* The tensor is y, or lies as y does. */
NF_FN void write_staged(const nf_launch *launch, const nf_buffers *buffers, int tensor, int type,
                        NF_SHARED float *shared, const nf_place *place, const float *v)
{
#if NF_PTX
    const nf_u32 run = launch->shape.rows.full * launch->step + launch->shape.rows.rest;
    const nf_u32 length = is_unit(NF_AT_R0) ? run : (nf_u32)launch->length;
    const nf_u32 row = quotient(thread_index(), launch->shape.rows.lanes);
    NF_SHARED float *own = shared + row * length + place->at[NF_AT_R0] * run + place->at[NF_AT_R1];
    const int valid = NF_KNOWS_DEPTH ? place->valid : afresh(place->valid);
    NF_UNROLL
    for (int j = 0; j < NF_VECTORS; j++) {
        if (ends_before(j, valid))
            break;
        if (j < valid)
            own[j * launch->step] = v[j];
    }
    block_barrier();
    write_gathered(launch, buffers, tensor, type, shared, length);
#endif
}

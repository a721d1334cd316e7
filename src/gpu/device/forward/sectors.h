/* Rows of single values start anywhere in a sector of y, and the cache is slow to take parts of
 * sectors. Turning makes whole ones, as staging.h does. Neither changes a result. */

/* The tile that a thread takes in place of `item`. A line of tiles that lie side by side is turned,
 * so that each warp's stores start on a sector. That would change the order of a statistic's sums.
 */
NF_FN nf_u32 turned(const nf_launch *launch, nf_u32 group, nf_u32 item)
{
    if (NF_VEC > 1 || measures(launch) || !(launch->flags & NF_FLAG_TURNED))
        return item;
    nf_place place = place_of_group(launch, group);
    nf_u32 line = item;
    const nf_u32 lane = take(&line, launch->shape.rows.inner);
    place.at[NF_AT_R0] = line;
    const nf_u32 bytes = 0u - (nf_u32)offset_of(launch, tensor_of_y(launch), &place);
    const nf_u32 turn = (bytes >> (type_of_y(launch) == NF_TYPE_F32 ? 2 : 1)) % NF_SECTOR_VALUES;
    return item + turn - (lane + turn < launch->step ? 0 : launch->step);
}

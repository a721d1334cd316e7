/* How each trip's tiles get from memory to a thread, and back. */

#define NF_STREAMS(code)                                                                           \
    (((code)&NF_CODE_STREAMS) != 0 && NF_HAS_TENSOR(code) && !NF_IS_GENERATED(code))

NF_FN bool reads_records(const nf_back_launch *launch)
{
    return NF_ACROSS && statistic_of(launch) != NF_STAT_NONE && !does(launch, NF_WORK_MEASURES);
}

NF_FN void prefetch_unless_in_ring(int index, nf_u32 code, nf_track track, nf_trip trip)
{
    const bool is_cached = index != NF_BACK_X && (track.format & NF_FORMAT_CACHED);
    if (is_in_ring(index, code) || (NF_COMPILED && !NF_HAS_TENSOR(code)) || is_cached ||
        NF_COMES_EARLY(index, code))
        return;
    if (code & NF_CODE_EVEN)
        prefetch_vectors(tile_of(track, trip), 1);
    else
        prefetch_tile(tile_of(track, trip));
}

NF_FN void prefetch_trip(const nf_walker *w, nf_trip trip, const nf_tape *m)
{
    const nf_back_launch *launch = w->launch;
    if (NF_COMPACT)
        return;
    prefetch_unless_in_ring(NF_BACK_X, NF_KEY(NF_BACK_X), m->x, trip);
    prefetch_unless_in_ring(NF_BACK_DY, NF_KEY(NF_BACK_DY), m->dy, trip);
    if (reads_records(launch) && !NF_RING_RECORD)
        prefetch_vectors(tile_of(m->records, trip), 1);
#define NF_ASK(i)                                                                                  \
    NF_IF_KEY (NF_STREAMS(NF_STEP_CODE(i)))                                                        \
        prefetch_unless_in_ring(NF_BACK_FIRST_STEP + (i), NF_STEP_CODE(i), operand_track(w, i, m), \
                                trip);
    NF_EACH_CODE(NF_ASK)
#undef NF_ASK
    if (!NF_COMPILED) {
        NF_NO_UNROLL
        for (int index = 0; index < launch->step_count; index++) {
            if (launch->steps[index].flags & NF_STEP_STREAMS)
                prefetch_unless_in_ring(NF_BACK_FIRST_STEP, 0, operand_track(w, index, m), trip);
        }
    }
}

/* X(index, track) for each tensor that is in the ring. */
#define NF_IF_IN_RING(X, index, track)                                                             \
    NF_IF_KEY (NF_BYTES_IN_RING(index, NF_KEY(index), NF_TRAITS) != 0) {                           \
        if (is_in_ring(index, NF_KEY(index)))                                                      \
            X(index, track);                                                                       \
    }
#define NF_IF_OPERAND_IN_RING(i)                                                                   \
    NF_IF_IN_RING(NF_VISIT, NF_BACK_FIRST_STEP + (i), m->operand_tracks[(i) % NF_HELD_STEPS])
#define NF_EACH_IN_RING                                                                            \
    NF_IF_IN_RING(NF_VISIT, NF_BACK_X, m->x)                                                       \
    NF_IF_IN_RING(NF_VISIT, NF_BACK_DY, m->dy) NF_EACH_CODE(NF_IF_OPERAND_IN_RING)

/* Sends for the tiles of the trip after `done` others, and waits for those of the trip before. */
NF_FN void turn_ring(const nf_walker *w, nf_u32 done, nf_tape *m)
{
#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
    const nf_trip trip = trip_after(w, done);
#define NF_VISIT(index, track)                                                                     \
    send_tile(index, NF_KEY(index), pull_tile(w, &(track), trip), m->arrived)
    NF_EACH_IN_RING
#undef NF_VISIT
    if (NF_RING_RECORD)
        send_record(pull_tile(w, &m->records, trip), m->arrived);
    await_earlier_copies();
    m->arrived += m->to_other_place;
    m->to_other_place = -m->to_other_place;
#endif
}

NF_FN void start_ring(const nf_walker *w, NF_SHARED float *shared, nf_tape *m)
{
#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
#define NF_VISIT(index, track) (track).first.base = tile_of(track, trip_after(w, 0)).base
    NF_EACH_IN_RING
    if (NF_RING_RECORD)
        NF_VISIT(0, m->records);
#undef NF_VISIT
    m->arrived = ring_of_thread(shared);
    m->to_other_place = NF_WARP_PLACE;
    turn_ring(w, 0, m);
#endif
}

/* Reads a trip's tile of the key's tensor number `index`. */
NF_FN void take_tile(int index, nf_u32 code, nf_track track, nf_trip trip, const nf_tape *m,
                     float *t)
{
    if (NF_COMES_EARLY(index, code)) {
        receive_early_tile(index, code, m, t);
        return;
    }
#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
    if (is_in_ring(index, code)) {
        receive_tile(index, code, m->arrived, t);
        return;
    }
#endif
    read_tile(track, code, trip, t);
}

/* Writes a trip's tile of a gradient. */
NF_FN void give_tile(nf_track track, nf_u32 code, nf_trip trip, const nf_tape *m, float *t)
{
#if NF_TRAITS & NF_TRAIT_STAGED
    if (has_near_singles(code) && !(track.format & NF_FORMAT_ACCUMULATES) &&
        write_through_stage(NF_CODE_TYPE(code), tile_of(track, trip), m->stage, t))
        return;
#endif
    write_tile(track, code, trip, t);
}

NF_FN nf_record take_record(const nf_walker *w, nf_trip trip, const nf_tape *m)
{
#if NF_RING_TILE_BYTES(NF_TRAITS) != 0
    if (NF_RING_RECORD)
        return receive_record(m->arrived);
#endif
    nf_record record = empty_record(NF_FAMILY_MOMENTS);
    if (reads_records(w->launch) && trip.valid > 0)
        record = load_record(tile_of(m->records, trip).base);
    return record;
}

/* A random operand's seed is the tensor before it. */
NF_FN nf_pointer seed_of_step(const nf_walker *w, int index)
{
    const int before = w->launch->steps[index].operand - 1;
    return seed_in(w->buffers, before, w->launch->tensors[before].offset);
}

/* Only positions, and tensors with one value for each row, can be read past a row's end. */
NF_FN void read_straddled_vector(int type, nf_cursor from, int j, float *t)
{
    const int access = type == NF_TYPE_POSITION ? NF_ACCESS_VECTOR : NF_ACCESS_SCALAR;
    const nf_pointer start = from.base + j * from.delta;
    float next[NF_VEC];
    load_rare_vector(access, type, start, from.stride, true, start, t);
    load_rare_vector(access, type, start + from.jump, from.stride, true, start, next);
    NF_UNROLL
    for (int i = 0; i < NF_VEC; i++)
        t[i] = i < from.split ? t[i] : next[i];
}

/* Past the tile's end it reads the last vector again, so that all loads are in flight together. */
NF_FN void read_rare_tile(const nf_walker *w, int index, nf_u32 code, nf_cursor from, float *t)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        t[i] = 0.0f;
    if (!NF_IS_GENERATED(code) && from.valid <= 0)
        return;
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        const int read = NF_IS_GENERATED(code) ? j : min(j, from.valid - 1);
        if (NF_HAS_NEAR_POSITIONS(code))
            t[j] = near_position(from, j);
        else if (NF_CODE_ACCESS(code) == NF_ACCESS_STRADDLED)
            read_straddled_vector(NF_CODE_TYPE(code), from, read, t + j * NF_VEC);
        else
            load_rare_vector(NF_CODE_ACCESS(code), NF_CODE_TYPE(code),
                             has_near_singles(code) && !NF_IS_GENERATED(code)
                                 ? single_at(from, read)
                                 : from.base + read * from.delta,
                             from.stride, true, seed_of_step(w, index), t + j * NF_VEC);
    }
}

/* `latest` is the step whose operand has streamed before. */
NF_FN void stream_operand(const nf_walker *w, int index, nf_u32 code, int latest, nf_trip trip,
                          nf_tape *m)
{
    if (!NF_HAS_TENSOR(code)) {
        copy_tile(m->operands[latest], m->operands[index]);
        return;
    }
    const nf_track track = held_track(&m->operand_tracks[index]);
    NF_IF_KEY (NF_HAS_RARE) {
        if (NF_IS_RARE(code) && !NF_COMES_EARLY(NF_BACK_FIRST_STEP, code))
            read_rare_tile(w, index, code, tile_of(track, trip), m->operands[index]);
    }
    if (!NF_IS_RARE(code) || NF_COMES_EARLY(NF_BACK_FIRST_STEP, code))
        take_tile(NF_BACK_FIRST_STEP + index, code, track, trip, m, m->operands[index]);
}

/* The interpreter reads a rare operand into a tile on its stack. */
NF_BETWEEN_BARRIERS void read_rare_operand(const nf_walker *w, int index, nf_track track,
                                           nf_trip trip, float *tile)
{
    const int type = NF_CODE_TYPE(track.format);
    const nf_cursor from = tile_of(track, trip);
    const nf_pointer seed = seed_of_step(w, index);
    NF_NO_UNROLL
    for (int n = 0; n < NF_VALUES; n++)
        tile[n] = n < from.valid * NF_VEC ? load_rare(type,
                                                      from.base + n / NF_VEC * from.delta +
                                                          offset_in_vector(&from, n % NF_VEC),
                                                      seed)
                                          : 0.0f;
}

/* Reads x and dy, and in a compiled kernel the operands that stream. */
NF_BETWEEN_BARRIERS void start_trip(const nf_walker *w, nf_trip trip, nf_tape *m, float *v,
                                    float *g)
{
    take_tile(NF_BACK_X, NF_KEY(NF_BACK_X), m->x, trip, m, v);
    take_tile(NF_BACK_DY, NF_KEY(NF_BACK_DY), m->dy, trip, m, g);
    m->depth = 0;
    int latest = 0;
#define NF_STREAM(i)                                                                               \
    NF_IF_KEY ((NF_STEP_CODE(i) & NF_CODE_STREAMS) != 0) {                                         \
        stream_operand(w, i, NF_STEP_CODE(i), latest, trip, m);                                    \
        latest = i;                                                                                \
    }
    NF_EACH_CODE(NF_STREAM)
#undef NF_STREAM
    (void)latest;
}

/* A thread's place and its walk, and its tiles in each tensor. This file and those after it see the
 * constants of a key, as the forward kernels' chain.h does. NF_MODE is a mask of nf_work. */

enum {
    NF_COMPILED = NF_KEY(0) != 0,
    NF_ACROSS = (NF_MODE & NF_WORK_ACROSS) != 0,
    /* Vectors in a tile. Single values that no tile has take neither registers nor work. */
    NF_DEPTH = NF_VEC == 1 && NF_KNOWS_DEPTH
                   ? NF_LEAST_DEPTH(NF_TRAITS) + NF_DEPTH_SPREAD(NF_TRAITS)
                   : NF_TILE_VALUES(NF_TRAITS) / NF_VEC,
    NF_VALUES = NF_DEPTH * NF_VEC,
    NF_WIDTH = NF_ACROSS ? NF_VALUES : NF_VEC, /* values of a tile at different positions */
    NF_GROUPS = NF_MODE & NF_WORK_COLUMNS ? NF_VEC : 1,
    /* Trips between asking L2 for a tile and using it. One keeps 32 KB in flight for each
     * multiprocessor in 16 bits, where an H100's memory needs about 20. */
    NF_TRIPS_AHEAD = 1
};

typedef struct nf_walker {
    const nf_back_launch *launch;
    const nf_buffers *buffers;
    nf_u32 at[NF_AT_COUNT]; /* 0 along the walk */
    nf_u32 part, height, seat, item;
    nf_u32 stops; /* its own; 0 for an idle thread */
    nf_u32 trips; /* the block's */
    int vectors;  /* of a tile that lies across the walk; 0 for an idle thread */
    int depth;    /* the same, but an idle thread has those of another where the depth is known */
} nf_walker;

/* One tile of the walk. Where the depth is known, a team that has no group to work on takes one
 * that is there, and none of its vectors are `valid`. Loads and the team's sums then need no
 * guards. */
typedef struct nf_trip {
    nf_u32 index;
    int valid, readable;
} nf_trip;

NF_FN bool does(const nf_back_launch *launch, int work)
{
    const bool is_second_walk = NF_STATISTIC != NF_STAT_NONE && !(NF_MODE & NF_WORK_SUMS);
    if (NF_COMPILED &&
        (!(work & NF_WORK_OF_LAUNCH) || (work == NF_WORK_REVERSE && !is_second_walk)))
        return (NF_MODE & work) != 0;
    return (launch->work & work) != 0;
}

/* The vectors of a tile that lies along the walk. They decide the order of a walk in reverse. */
NF_FN int depth_of(const nf_back_launch *launch)
{
    return NF_TRAITS ? (int)NF_DEPTH : launch->depth;
}

NF_FN int statistic_of(const nf_back_launch *launch)
{
    return NF_COMPILED ? NF_STATISTIC : (int)launch->statistic;
}

/* Statistics are numbered in their order, so the main one's number is this. */
NF_FN int inner_count(const nf_back_launch *launch)
{
    return NF_COMPILED || !NF_ACROSS ? NF_INNER_COUNT : launch->inner_count;
}

/* The end of the steps before a statistic. Those after the last end with the pass. */
NF_FN int end_of_steps(const nf_back_launch *launch, int number)
{
    if (number > inner_count(launch))
        return NF_COMPILED ? NF_CODE_COUNT - NF_BACK_FIRST_STEP : launch->step_count;
    if (!NF_COMPILED)
        return launch->ends[number];
    const int code = number == 0   ? (int)NF_INNER_0
                     : number == 1 ? (int)NF_INNER_1
                                   : (int)NF_INNER_2;
    return number == NF_INNER_COUNT ? NF_STEPS_BEFORE : code - NF_BACK_FIRST_STEP;
}

NF_FN int start_of_steps(const nf_back_launch *launch, int number)
{
    return number == 0 ? 0 : end_of_steps(launch, number - 1) + (number <= inner_count(launch));
}

NF_FN int kind_of(const nf_back_launch *launch, int number)
{
    if (number == inner_count(launch))
        return statistic_of(launch);
    if (!NF_COMPILED)
        return launch->steps[launch->ends[number]].operand;
    return NF_CODE_NUMBER(number == 0   ? NF_KEY(NF_INNER_0)
                          : number == 1 ? NF_KEY(NF_INNER_1)
                                        : NF_KEY(NF_INNER_2));
}

NF_FN float eps_of(const nf_back_launch *launch, int number)
{
    return number == inner_count(launch) ? launch->eps
                                         : launch->steps[end_of_steps(launch, number)].a;
}

/* Along a run of single values threads trade seats, so that each warp's stores start on a sector of
 * dx, as sectors.h has it forward. That would change the order of sums. */
NF_FN bool trades_seats(const nf_back_launch *launch)
{
    return NF_VEC == 1 && !NF_ACROSS && !(NF_TRAITS & NF_TRAIT_STAGED) && is_unit(NF_AT_R1) &&
           NF_HAS_TENSOR(NF_KEY(NF_BACK_DX)) && launch->walk_axis == NF_AT_R1 &&
           launch->kept == 0 && launch->seats % NF_SECTOR_VALUES == 0;
}

NF_FN nf_u32 traded_seat(const nf_back_launch *launch, const nf_u32 *at, nf_u32 seat)
{
    const nf_back_tensor *dx = &launch->tensors[NF_BACK_DX];
    nf_u32 start = (nf_u32)dx->offset;
    NF_UNROLL
    for (int axis = 0; axis < NF_AT_R1; axis++)
        start += at[axis] * (nf_u32)dx->stride[axis];
    seat += (0u - start) / bytes_of(NF_CODE_TYPE(NF_KEY(NF_BACK_DX))) % NF_SECTOR_VALUES;
    return seat < launch->seats ? seat : seat - launch->seats;
}

NF_FN bool has_interleaved_teams(const nf_back_launch *launch)
{
    return NF_ACROSS && interleaves(launch->spacing != 0);
}

NF_FN bool is_clustered(const nf_back_launch *launch)
{
    if (NF_TRAITS || !NF_ACROSS || NF_VEC == 1)
        return (NF_TRAITS & NF_TRAIT_CLUSTERED) != 0;
    return launch->reducers > 1 && launch->reducers < launch->team.value;
}

NF_FN nf_walker walker_of(const nf_back_launch *launch, const nf_buffers *buffers, nf_u32 thread)
{
    nf_walker w;
    w.launch = launch;
    w.buffers = buffers;
    w.part = does(launch, NF_WORK_REVERSE) ? block_count() - 1 - block_index() : block_index();
    const nf_u32 strip = take(&w.part, launch->strips);
    nf_u32 layer = has_interleaved_teams(launch) ? deinterleaved(thread, launch->spacing) : thread;
    const nf_u32 lane = take(&layer, launch->lanes);
    w.height = take(&layer, launch->height);

    const nf_u32 in_strip = layer * launch->lanes.value + lane;
    nf_u32 position = strip * launch->span + in_strip;
    const bool inside = in_strip < launch->span && position < launch->positions;
    w.item = take(&position, launch->team);
    locate_item(w.item, launch->inner, w.at);
    locate_group(NF_KNOWS_DEPTH && !inside ? 0 : position, launch->k1, launch->k2, w.at);

    const bool busy = inside && w.item < launch->items;
    const nf_u32 first_seat = w.part * launch->height.value;
    const nf_u32 most = launch->full + ((trades_seats(launch) ? 0 : first_seat) < launch->rest);
    const nf_u32 start = launch->tile_axis == NF_AT_R1 ? w.at[NF_AT_R1] : w.at[NF_AT_R0];
    w.seat = first_seat + w.height;
    if (trades_seats(launch))
        w.seat = traded_seat(launch, w.at, w.seat);
    w.stops = busy ? launch->full + (w.seat < launch->rest) : 0;
    w.trips = NF_ACROSS ? most : (most + depth_of(launch) - 1) / depth_of(launch);
    w.depth = NF_ACROSS ? within_depth((int)(launch->tile_full + (start < launch->tile_rest))) : 1;
    w.vectors = busy ? w.depth : 0;
    return w;
}

/* The trip that comes after `done` others. Past the last it has no valid vector. */
NF_FN nf_trip trip_after(const nf_walker *w, nf_u32 done)
{
    const int depth = depth_of(w->launch);
    nf_trip trip;
    trip.index = does(w->launch, NF_WORK_REVERSE) ? w->trips - 1 - done : done;
    if (NF_ACROSS)
        trip.valid = trip.index < w->stops ? w->depth : 0;
    else
        trip.valid = done < w->trips ? min((int)(w->stops - trip.index * depth), depth) : 0;
    trip.readable = NF_KNOWS_DEPTH ? w->depth : trip.valid;
    return trip;
}

/* Hides where a value came from, or NVIDIA's compiler would work it out again on every trip. */
NF_FN nf_i64 settled(nf_i64 value)
{
#if NF_PTX
    __asm__("" : "+l"(value));
#endif
    return value;
}

/* The thread's position in a tensor, at `seat` on the walk's axis. */
NF_FN nf_cursor cursor_at(const nf_walker *w, int index, nf_u32 seat, int valid)
{
    const nf_back_launch *launch = w->launch;
    const nf_back_tensor *tensor = &launch->tensors[index];
    nf_i64 offset = tensor->offset + seat * tensor->stride[launch->walk_axis];
    NF_UNROLL
    for (int axis = 0; axis < NF_AT_COUNT; axis++)
        offset += w->at[axis] * tensor->stride[axis];
    nf_cursor cursor;
    cursor.jump = 0;
    cursor.split = NF_VEC;
    if (!NF_ACROSS && NF_VEC > 1 && (launch->formats[index] & NF_FORMAT_JUMPS)) {
        nf_u32 row = w->at[NF_AT_R1] * NF_VEC;
        cursor.split = (int)(launch->width.value - take(&row, launch->width));
        cursor.jump = cursor.split < NF_VEC ? tensor->stride[NF_AT_K2] : 0;
        offset += row * tensor->stride[NF_AT_K2];
    }
    cursor.base = buffer_at(w->buffers, index, settled(offset));
    cursor.delta = settled(tensor->stride[launch->tile_axis] * launch->tile_step);
    cursor.stride = tensor->stride[NF_AT_R1] / NF_VEC;
    cursor.valid = valid;
    return cursor;
}

/* A thread's tiles in one tensor. */
typedef struct nf_track {
    nf_cursor first;
    nf_i64 advance; /* bytes from one trip's to the next's */
    int format;
} nf_track;

NF_FN nf_track track_in(const nf_walker *w, int index)
{
    const nf_back_launch *launch = w->launch;
    nf_track track;
    track.first = cursor_at(w, index, NF_KNOWS_DEPTH && w->stops == 0 ? 0 : w->seat, 0);
    track.advance = NF_ACROSS
                        ? settled(launch->tensors[index].stride[launch->walk_axis] * launch->seats)
                        : track.first.delta * depth_of(launch);
    track.format = launch->formats[index];
    return track;
}

NF_FN nf_cursor tile_of(nf_track track, nf_trip trip)
{
    nf_cursor cursor = track.first;
    cursor.base += trip.index * track.advance;
    cursor.valid = trip.valid;
    return cursor;
}

NF_FN nf_cursor readable_tile(nf_track track, nf_trip trip)
{
    trip.index = NF_KNOWS_DEPTH && trip.valid == 0 ? 0 : trip.index;
    trip.valid = trip.readable;
    return tile_of(track, trip);
}

NF_FN void prefetch_vectors(nf_cursor from, int count)
{
    NF_UNROLL
    for (int j = 0; j < count; j++) {
        if (j < from.valid)
            prefetch_line(from.base + j * from.delta);
    }
}

/* Adjacent threads ask for single values together, each for another. */
NF_FN void prefetch_tile(nf_cursor from)
{
    const int own = (int)(thread_index() % NF_DEPTH);
    if (NF_VEC > 1)
        prefetch_vectors(from, NF_DEPTH);
    else if (own < from.valid)
        prefetch_line(from.base + own * from.delta);
}

NF_FN void fetch_vectors(int access, int type, nf_cursor from, int count, float *t)
{
    NF_UNROLL
    for (int j = 0; j < count; j++)
        fetch(access, type, from, j, t + j * NF_VEC);
}

/* `access` must be a constant. Loading an f16 as a bf16 leaves it in the value's high half. */
NF_FN void fetch_any_type(int access, int type, nf_cursor from, int count, float *t)
{
    if (type == NF_TYPE_F32)
        fetch_vectors(access, NF_TYPE_F32, from, count, t);
    else
        fetch_vectors(access, NF_TYPE_BF16, from, count, t);
    if (type == NF_TYPE_F16) {
        NF_UNROLL
        for (int i = 0; i < count * NF_VEC; i++)
            t[i] = unpack_f16(bits_of_float(t[i]), 1);
    }
}

/* Chooses once for the tile, so that its loads are in flight together. */
NF_BETWEEN_BARRIERS void fetch_any(int format, nf_cursor from, int count, float *t)
{
    const int access = NF_CODE_ACCESS(format), type = NF_CODE_TYPE(format);
    if (NF_COMPACT)
        fetch_vectors(access, type, from, count, t);
    else if (NF_VEC > 1 && access == NF_ACCESS_SCALAR)
        fetch_any_type(NF_ACCESS_SCALAR, type, from, count, t);
    else if (NF_VEC > 1 && access != NF_ACCESS_VECTOR)
        fetch_any_type(NF_ACCESS_STRIDED, type, from, count, t);
    else
        fetch_any_type(NF_ACCESS_VECTOR, type, from, count, t);
}

/* Whether single_at() reaches all of a tile. */
NF_FN bool has_near_singles(nf_u32 code)
{
    return NF_VEC == 1 && NF_CODE_ACCESS(code) == NF_ACCESS_VECTOR;
}

/* As load_singles() does forward. */
NF_FN void read_singles(int type, nf_cursor from, float *t)
{
    nf_u32 words[NF_DEPTH][NF_VEC] = {{0}};
    if (from.valid > 0) {
        NF_UNROLL
        for (int j = 0; j < NF_DEPTH; j++)
            load_packed(type, single_at(from, min(j, from.valid - 1)), true, words[j]);
    }
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++)
        unpack_vector(type, words[j], t + j * NF_VEC);
}

/* The compiler then also computes what follows from it only once. */
NF_FN void read_one_for_all(int type, nf_cursor from, float *t)
{
    const float value = from.valid > 0 ? load_value(type, from.base) : 0.0f;
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++)
        t[i] = value;
}

/* Reads a trip's tile. A compiled kernel has the tensor's access and type in `code`. */
NF_FN void read_tile(nf_track track, nf_u32 code, nf_trip trip, float *t)
{
    if (NF_COMPILED && !NF_HAS_TENSOR(code))
        trip.valid = trip.readable = 0;
    if (NF_COMPILED && (code & NF_CODE_EVEN))
        read_one_for_all(NF_CODE_TYPE(code), readable_tile(track, trip), t);
    else if (NF_COMPILED && has_near_singles(code))
        read_singles(NF_CODE_TYPE(code), readable_tile(track, trip), t);
    else if (NF_COMPILED)
        fetch_vectors(NF_CODE_ACCESS(code), NF_CODE_TYPE(code), readable_tile(track, trip),
                      NF_DEPTH, t);
    else
        fetch_any(track.format, tile_of(track, trip), NF_DEPTH, t);
}

/* Likewise, writes a gradient. */
NF_BETWEEN_BARRIERS void write_tile(nf_track track, nf_u32 code, nf_trip trip, float *t)
{
    const int format = track.format, known = NF_COMPILED ? (int)code : format;
    const int access = NF_CODE_ACCESS(known);
    const nf_cursor to = tile_of(track, trip);
    if (format & NF_FORMAT_ACCUMULATES) {
        float old[NF_VALUES];
        read_tile(track, code, trip, old);
        NF_UNROLL
        for (int i = 0; i < NF_VALUES; i++)
            t[i] += old[i];
    }
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        if (NF_COMPILED && has_near_singles(code))
            store_vector(NF_CODE_TYPE(code), single_at(to, j), j < to.valid, t + j * NF_VEC);
        else if (access != NF_ACCESS_SCALAR)
            put(access, NF_CODE_TYPE(known), to, j, t + j * NF_VEC);
        else if (j < to.valid)
            store_value(NF_TYPE_F32, to.base + j * to.delta, pairwise_sum(t + j * NF_VEC, NF_VEC));
    }
}

/* Adds a tile to the sums that are kept for its positions. */
NF_FN void add_tile(const float *t, int valid, float *sums)
{
    NF_UNROLL
    for (int i = 0; i < NF_VALUES; i++) {
        if (i / NF_VEC < valid)
            sums[i % NF_WIDTH] += t[i];
    }
}

/* The same where each vector is summed to one value, which saves a compiled kernel the registers.
 */
NF_FN void add_collapsed_tile(const float *t, int valid, float *sums)
{
    NF_UNROLL
    for (int j = 0; j < NF_DEPTH; j++) {
        if (j < valid)
            sums[j * NF_VEC % NF_WIDTH] += pairwise_sum(t + j * NF_VEC, NF_VEC);
    }
}

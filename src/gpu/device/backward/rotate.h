/* A tile's rotation on its way forward, and its gradient's on the way back. */

NF_FN nf_u32 code_of_argument(const nf_back_launch *launch, int index, nf_u32 compiled)
{
    if (NF_COMPILED || index < 0)
        return index >= 0 && is_argument(compiled) ? compiled : 0;
    const nf_back_step step = launch->steps[index];
    return step.op == NF_OP_ARGUMENT ? launch->formats[step.operand] : 0;
}

NF_FN void find_table(const nf_walker *w, int index, nf_u32 code, nf_trip trip, const nf_tape *m,
                      nf_table *table)
{
    table->code = code;
    if (code == 0)
        return;
    table->cursor = tile_of(operand_track(w, index, m), trip);
    table->rows = w->launch->steps[index].a;
    table->pitch = w->launch->steps[index].b;
}

/* A compiled kernel's code so many steps before statistic `number`. */
#define NF_CODE_BEFORE_STATISTIC(number, back)                                                     \
    ((number) == NF_INNER_COUNT ? NF_CODE_BEFORE(NF_BACK_FIRST_STEP + NF_STEPS_BEFORE, back)       \
     : (number) == 0            ? NF_CODE_BEFORE(NF_INNER_0, back)                                 \
     : (number) == 1            ? NF_CODE_BEFORE(NF_INNER_1, back)                                 \
                                : NF_CODE_BEFORE(NF_INNER_2, back))

/* Shared memory is free afterwards. */
NF_FN void rotate_in_team(const nf_walker *w, NF_SHARED float *shared, int number, float sign,
                          nf_trip trip, const nf_tape *m, float *v)
{
    const nf_back_launch *launch = w->launch;
    const int end = end_of_steps(launch, number), statistic = kind_of(launch, number);
    const nf_u32 sines = code_of_argument(launch, end - 1, NF_CODE_BEFORE_STATISTIC(number, 1));
    const nf_u32 cosines =
        sines ? code_of_argument(launch, end - 2, NF_CODE_BEFORE_STATISTIC(number, 2)) : 0;
    const nf_u32 positions =
        sines ? code_of_argument(launch, end - 3, NF_CODE_BEFORE_STATISTIC(number, 3)) : 0;
    const bool in_vectors = NF_COMPILED && turns_in_vectors(cosines, sines);
    nf_rotation r;
    r.in_halves = statistic == NF_STAT_ROTATE_HALVES;
    r.pairs = (int)eps_of(launch, number);
    r.sign = sign;
    r.valid = trip.valid;
    r.position = (int)w->at[NF_AT_R1] * NF_VEC;
    r.position_step = (int)launch->tile_step * NF_VEC;
    r.row = (int)(thread_index() - w->item) * NF_VALUES;
    r.row_step = 0;
    find_table(w, end - 3, positions, trip, m, &r.positions);
    find_table(w, end - 2, cosines, trip, m, &r.cos);
    find_table(w, end - 1, sines, trip, m, &r.sin);
    rotate_tile(&r, statistic, in_vectors, launch->reducers, NF_DEPTH, shared, v);
    if (!in_vectors || statistic == NF_STAT_ROTATE_HALVES)
        team_barrier(launch->reducers);
}

/* After the walk: the block folds each sum that its threads kept, and writes it to scratch, or
 * if it is complete to the gradient. */

/* Whether a compiled kernel keeps S0 and S1. A team that holds its group has them at once. */
enum { NF_KEEPS_GROUP_SUMS = !NF_ACROSS && (NF_MODE & NF_WORK_SUMS) };

/* Where one kind of partial sum goes, and whose values it joins. */
typedef struct nf_fold {
    nf_line line;
    nf_cursor to;
    int format;
    bool collapses; /* each vector is summed to one value */
    int vectors;    /* 1 where the tile's vectors are summed too */
} nf_fold;

NF_FN nf_fold fold_of(const nf_walker *w, int tensor, NF_SHARED float *shared)
{
    const nf_back_launch *launch = w->launch;
    const int format = launch->formats[tensor];
    const bool along_run = NF_ACROSS && (format & NF_FORMAT_ALONG_RUN);
    nf_fold fold;
    fold.to = cursor_at(w, tensor, along_run ? w->seat : w->part, w->vectors);
    fold.format = format;
    fold.collapses = NF_CODE_ACCESS(format) == NF_ACCESS_SCALAR;
    fold.vectors = NF_ACROSS && fold.to.delta != 0 ? NF_DEPTH : 1;
    fold.line.cell = shared + thread_index();
    fold.line.block = block_size();
    fold.line.rank = along_run ? w->at[NF_AT_R1] : w->height;
    fold.line.distance = along_run ? 1 : launch->lanes.value;
    if (has_interleaved_teams(launch))
        fold.line.distance = fold.line.distance * launch->spacing / block_size();
    fold.line.count = w->vectors == 0 || !(format & NF_FORMAT_KEPT) ? 0
                      : along_run                                   ? launch->inner.value
                                                                    : launch->height.value;
    return fold;
}

NF_BETWEEN_BARRIERS void enter_sums(const nf_fold *fold, const float *sums)
{
    const nf_line *line = &fold->line;
    if (fold->collapses) {
        float total = 0.0f;
        NF_UNROLL
        for (int j = 0; j < NF_WIDTH / NF_VEC; j++) {
            const float sum = pairwise_sum(sums + j * NF_VEC, NF_VEC);
            total += sum;
            line->cell[fold->vectors == 1 ? 0 : j * line->block] = fold->vectors == 1 ? total : sum;
        }
    } else {
        NF_UNROLL
        for (int i = 0; i < NF_WIDTH; i++)
            line->cell[i * line->block] = sums[i];
    }
}

/* The line's threads share its vectors among them. */
NF_BETWEEN_BARRIERS void write_sums(const nf_fold *fold)
{
    const nf_line *line = &fold->line;
    const int vectors = line->count == 0 ? 0 : min(fold->vectors, fold->to.valid);
    const int type = NF_CODE_TYPE(fold->format);
    NF_NO_UNROLL
    for (int j = line->rank; j < vectors; j += line->count) {
        float totals[NF_VEC];
        if (fold->collapses) {
            add_heads(line, j, 1, totals);
            store_value(type, fold->to.base + j * fold->to.delta, totals[0]);
        } else {
            add_heads(line, j * NF_VEC, NF_VEC, totals);
            put(NF_CODE_ACCESS(fold->format), type, fold->to, j, totals);
        }
    }
}

NF_FN void pick_sum(bool picked, const float *from, float *to)
{
    NF_UNROLL
    for (int i = 0; i < NF_WIDTH; i++)
        to[i] = picked ? from[i] : to[i];
}

/* A compiled kernel's sums are registers, which it can choose among but not index. */
NF_FN void enter_kept_sum(const nf_back_launch *launch, const nf_fold *fold, int wanted,
                          const nf_tape *m)
{
    if (!NF_COMPILED || NF_COMPACT) {
        enter_sums(fold, m->kept[wanted]);
        return;
    }
    float sums[NF_WIDTH] = {0};
#define NF_PICK(i)                                                                                 \
    if (NF_CODE_GRADIENT(NF_STEP_CODE(i)) & NF_FORMAT_KEPT)                                        \
        pick_sum(wanted == sum_of_step(launch, i), m->kept[sum_of_step(launch, i)], sums);
    NF_EACH_CODE(NF_PICK)
#undef NF_PICK
    pick_sum(NF_KEEPS_GROUP_SUMS && wanted == NF_KEPT_S0, m->kept[NF_KEPT_S0], sums);
    pick_sum(NF_KEEPS_GROUP_SUMS && wanted == NF_KEPT_S1, m->kept[NF_KEPT_S1], sums);
    enter_sums(fold, sums);
}

/* The first barrier ends whatever used shared memory before. */
NF_FN void save_sum(const nf_walker *w, int index, const nf_tape *m, NF_SHARED float *shared)
{
    const int tensor = index == NF_KEPT_S0 ? NF_BACK_S0
                       : index == NF_KEPT_S1
                           ? NF_BACK_S1
                           : w->launch->first_gradient + index - NF_KEPT_GRADIENTS;
    const nf_fold fold = fold_of(w, tensor, shared);
    block_barrier();
    enter_kept_sum(w->launch, &fold, index, m);
    block_barrier();
    fold_onto_heads(&fold.line, fold.vectors * (fold.collapses ? 1 : NF_VEC));
    block_barrier();
    write_sums(&fold);
}

/* Whether the kernel has any sums to keep. */
NF_FN bool may_keep_sums(void)
{
#define NF_OR_KEEPS(i) || (NF_CODE_GRADIENT(NF_STEP_CODE(i)) & NF_FORMAT_KEPT)
    return !NF_COMPILED || NF_KEEPS_GROUP_SUMS NF_EACH_CODE(NF_OR_KEEPS);
#undef NF_OR_KEEPS
}

NF_FN void save_sums(const nf_walker *w, const nf_tape *m, NF_SHARED float *shared)
{
    nf_u32 left = w->launch->kept;
    if (!may_keep_sums() || (left == 0 && !NF_COMPACT))
        return;
    /* With none, a compact kernel goes through the barriers for S0, and writes nothing. */
    NF_NO_UNROLL_DO
    do {
        save_sum(w, left == 0 ? 0 : popcount(~left & (left - 1)), m, shared);
        left &= left - 1;
    } while (left != 0);
}

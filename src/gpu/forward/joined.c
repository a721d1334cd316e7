/* A pointwise pass of odd rows, such as planes of 7 x 7 with a weight for each. Single values move
 * at a third of the speed of vectors, so some rows are laid end to end along R1, and vectors run on
 * from each into the next. Tiles step along another axis: a thread then stays at one place in those
 * rows, and finds only once where its vectors cross from one to the next. */
#include "gpu/forward/plan.h"

enum {
    SHORTEST_ROW = 7, /* a vector has values of at most two such rows */
    JOINED_ROWS = 32, /* unless all of R0 are. Runs then start on whole sectors */
    /* Smaller passes wait for their launch, and a built-in kernel may serve their single values. */
    FEWEST_VALUES = 1 << 16,
    TILE = NF_VECTORS_PER_TILE(4)
};

static int64_t jump_of(const nf_pass *pass, const nf_view *view)
{
    return view->stride[NF_R0] - pass->size[NF_R1] * view->stride[NF_R1];
}

/* Only a floating operand that is read can jump at the end of a row. */
static bool can_join(const nf_pass *pass)
{
    bool can = pass->x.stride[NF_R1] == 1 && pass->y.stride[NF_R1] == 1 &&
               !jump_of(pass, &pass->x) && !jump_of(pass, &pass->y);
    for (const nf_pass_step *step = pass->steps; step < pass->steps + pass->step_count; step++) {
        if (step->operand == NF_NO_OPERAND)
            continue;
        const nf_view *view = &pass->operands[step->operand];
        can =
            can && (!jump_of(pass, view) || (nf_is_floating(view->dtype) &&
                                             step->op != NF_OP_STORE && step->op != NF_OP_LOOKUP));
    }
    return can;
}

static nf_view *view_number(nf_pass *pass, int number)
{
    return number == 0 ? &pass->x : number == 1 ? &pass->y : &pass->operands[number - 2];
}

/* K0, which is unused, takes each view's jump. With `along_k2`, K2 takes the place of R0. */
static void join(const nf_pass *pass, int64_t rows, bool along_k2, nf_pass *seen)
{
    *seen = *pass;
    seen->size[NF_R1] *= rows;
    seen->size[NF_R0] = along_k2 ? pass->size[NF_K2] : pass->size[NF_R0] / rows;
    seen->size[NF_K2] = along_k2 ? 1 : pass->size[NF_K2];
    for (int i = 0; i < 2 + pass->operand_count; i++) {
        int64_t *stride = view_number(seen, i)->stride;
        stride[NF_K0] = jump_of(pass, view_number(seen, i));
        stride[NF_R0] = along_k2 ? stride[NF_K2] : stride[NF_R0] * rows;
        stride[NF_K2] = along_k2 ? 0 : stride[NF_K2];
    }
}

/* Whether the tensors that have every value lie in aligned vectors. */
static bool has_vectors(const nf_gpu_device *device, nf_pass *seen)
{
    const int vector = nf_streaming_vector_length(seen, seen->size[NF_R1]);
    bool has = vector > 1;
    for (int i = 0; i < 2 + seen->operand_count; i++) {
        const nf_view *view = view_number(seen, i);
        has = has && (view->stride[NF_K0] != 0 || nf_is_generated(view->dtype) ||
                      nf_access_of(device, seen, view, vector) != NF_ACCESS_STRIDED);
    }
    return has;
}

int64_t nf_join_rows(const nf_gpu_device *device, const nf_pass *pass, nf_pass *seen)
{
    const int64_t *size = pass->size, rows = size[NF_R0], length = size[NF_R1];
    if (pass->statistic != NF_STAT_NONE || length < SHORTEST_ROW || size[NF_K0] > 1 ||
        nf_vector_length(pass, length) > 1 ||
        nf_pass_groups(pass) * rows * length < FEWEST_VALUES || !can_join(pass))
        return 0;
    const bool along_k2 = size[NF_K2] >= TILE && rows * length < NF_GPU_INDEX_LIMIT &&
                          (rows < TILE * JOINED_ROWS || nf_operands_shared_along(pass, NF_K2) >=
                                                            nf_operands_shared_along(pass, NF_R0));
    /* With one run of rows, the few that are left over can have a launch of their own. */
    const int64_t most = nf_smaller(nf_floor_power_of_two(rows / TILE), JOINED_ROWS);
    const int64_t joined = along_k2 ? rows
                           : nf_pass_groups(pass) == 1 && rows % 8 != 0
                               ? most
                               : nf_smaller(rows & -rows, most);
    if (joined * length >= NF_GPU_INDEX_LIMIT)
        return 0;
    join(pass, joined, along_k2, seen);
    return has_vectors(device, seen) ? rows / joined * joined : 0;
}

void nf_view_later_rows(const nf_pass *pass, int64_t first, nf_pass *seen)
{
    *seen = *pass;
    seen->size[NF_R0] -= first;
    for (int i = 0; i < 2 + pass->operand_count; i++) {
        nf_view *view = view_number(seen, i);
        view->offset += first * view->stride[NF_R0] * nf_element_bytes(view->dtype);
    }
}

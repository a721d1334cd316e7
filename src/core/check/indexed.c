/* Checks the steps that take indices, rotations and cross entropy, and the indices themselves. */
#include "core/check/step_check.h"
#include "core/tensor/axes.h"

#include <inttypes.h>
#include <math.h>

static nf_status check_tables(const nf_step_check *check, const nf_shape *rows, int64_t width)
{
    NF_TRY(nf_require_tensor(check, NF_COS));
    NF_TRY(nf_require_tensor(check, NF_SIN));
    const nf_tensor *positions = check->step->tensors[NF_INDICES];
    nf_shape table = nf_shape_of(check->step->tensors[NF_COS]);
    NF_TRY(nf_require_shape(check, NF_SIN, &table, "that of cos"));
    if (table.rank == 0 || table.size[table.rank - 1] < 1 || table.size[table.rank - 1] > width / 2)
        return nf_fail(NF_ERROR_INVALID,
                       "cos has shape %s; its last axis must be 1 to %" PRId64
                       ", half of the rotated width",
                       nf_shape_text(&table).text, width / 2);
    if (positions && table.rank != 2)
        return nf_fail(NF_ERROR_INVALID, "cos has shape %s; with positions it must be (rows, half)",
                       nf_shape_text(&table).text);
    if (positions && table.size[0] > NF_MAX_INDEXED)
        return nf_fail(NF_ERROR_UNSUPPORTED, "cos has %" PRId64 " rows; the limit is 2^24",
                       table.size[0]);

    nf_shape both = *rows;
    const nf_shape given = positions ? nf_shape_of(positions) : table;
    if (nf_broadcast_shape(&both, given.rank - !positions, given.size) &&
        nf_has_shape(rows, both.rank, both.size))
        return NF_OK;
    return nf_fail(
        NF_ERROR_INVALID,
        "%s has shape %s, which %s not broadcast to %s, the value's without its last axis",
        positions ? "positions" : "cos", nf_shape_text(&given).text,
        positions ? "does" : "without its last axis does", nf_shape_text(rows).text);
}

nf_status nf_check_rotation(nf_step_check *check)
{
    const int pairing = check->step->integers[NF_PAIRING];
    if (pairing != NF_HALVES && pairing != NF_INTERLEAVED)
        return nf_fail(NF_ERROR_INVALID, "pairing is %d; it must be NF_HALVES or NF_INTERLEAVED",
                       pairing);
    nf_shape rows = *check->value;
    if (rows.rank == 0)
        return nf_fail(NF_ERROR_INVALID, "the value has no axes; it needs one to make pairs of");
    const int64_t width = rows.size[--rows.rank];
    check->axes = 1U << rows.rank;
    if (width > NF_MAX_INDEXED)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "the last axis has size %" PRId64 "; the limit is 2^24", width);
    if (check->step->kind == NF_STEP_ROPE)
        return check_tables(check, &rows, width);
    if (width % 2 != 0)
        return nf_fail(NF_ERROR_INVALID, "the last axis has size %" PRId64 "; it must be even",
                       width);
    return NF_OK;
}

static nf_status check_loss_options(const nf_step *step)
{
    const int reduction = step->integers[NF_LOSS_REDUCTION];
    const float smoothing = step->scalars[NF_SCALAR_A];
    if (reduction < NF_NO_REDUCTION || reduction > NF_SUM)
        return nf_fail(NF_ERROR_INVALID,
                       "reduction is %d; it must be NF_NO_REDUCTION, NF_MEAN or NF_SUM", reduction);
    if (!(smoothing >= 0 && smoothing <= 1))
        return nf_fail(NF_ERROR_INVALID, "label_smoothing is %g; it must be 0 to 1", smoothing);
    return NF_OK;
}

nf_status nf_check_cross_entropy(nf_step_check *check)
{
    NF_TRY(check_loss_options(check->step));
    NF_TRY(nf_resolve_step_axes(check));
    nf_shape classes;
    nf_select_sizes(check->value, check->axes, &classes);
    if (classes.rank != 1)
        return nf_fail(NF_ERROR_INVALID, "the value has shape %s; it needs one axis of classes",
                       nf_shape_text(check->value).text);
    if (classes.size[0] > NF_MAX_INDEXED)
        return nf_fail(NF_ERROR_UNSUPPORTED, "it has %" PRId64 " classes; the limit is 2^24",
                       classes.size[0]);
    NF_TRY(nf_require_shape(check, NF_WEIGHT, &classes, "the classes"));
    if (check->step->flags & NF_SAVE_STATS)
        NF_TRY(nf_check_records(check));

    nf_select_sizes(check->value, ~check->axes, check->value);
    NF_TRY(nf_require_tensor(check, NF_INDICES));
    NF_TRY(nf_require_shape(check, NF_INDICES, check->value, "the value's without its classes"));
    if (check->step->integers[NF_LOSS_REDUCTION] != NF_NO_REDUCTION)
        check->value->rank = 0;
    return NF_OK;
}

/* The first of a host tensor's elements, from `axis` in, that is neither in range nor `ignored`. */
static bool find_outlier(const nf_tensor *indices, int axis, const char *at, int64_t count,
                         int64_t ignored, int64_t *found)
{
    if (axis == indices->rank) {
        *found = indices->dtype == NF_I32 ? *(const int32_t *)at : *(const int64_t *)at;
        return (*found < 0 || *found >= count) && *found != ignored;
    }
    const int64_t size = indices->strides[axis] == 0 ? 1 : indices->shape[axis];
    const int64_t bytes =
        size > 1 ? indices->strides[axis] * nf_element_bytes((nf_dtype)indices->dtype) : 0;
    for (int64_t i = 0; i < size; i++) {
        if (find_outlier(indices, axis + 1, at + i * bytes, count, ignored, found))
            return true;
    }
    return false;
}

nf_status nf_check_indices(const nf_chain *chain)
{
    for (uint64_t rest = chain->indexed; rest; rest &= rest - 1) {
        const int index = __builtin_ctzll(rest);
        const nf_step *step = &chain->steps[index];
        const nf_tensor *indices = step->tensors[NF_INDICES];
        if (indices->memory != NF_MEMORY_HOST || nf_elements(indices) == 0)
            continue;
        const bool is_loss = step->kind == NF_STEP_CROSS_ENTROPY;
        const int64_t count = is_loss ? chain->shapes[index].size[__builtin_ctz(chain->axes[index])]
                                      : step->tensors[NF_COS]->shape[0];
        const int64_t ignored = is_loss ? nf_long_integer(step, NF_IGNORE_INDEX) : 0;
        int64_t found;
        if (find_outlier(indices, 0, (const char *)indices->data + indices->offset, count, ignored,
                         &found))
            return nf_fail(NF_ERROR_INVALID,
                           "step %d (%s): a %s is %" PRId64 "; it must be 0 to %" PRId64 "%s",
                           index, nf_kind_of(step)->name, is_loss ? "label" : "position", found,
                           count - 1, is_loss ? ", or ignore_index" : "");
    }
    return NF_OK;
}

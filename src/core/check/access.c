/* Checks the memory of every tensor of a call, and that no output overlaps what it must not. */
#include "core/check/access.h"

#include "core/tensor/overlap.h"

#include <stdio.h>

enum { SCRATCH_ALIGNMENT = 16 };

nf_short_text nf_name_of(const nf_chain *chain, int step, int role, bool is_gradient)
{
    static const char *const fixed[] = {"x", "y", "dy", "scratch"};
    const char *suffix = is_gradient ? "'s gradient" : "";
    nf_short_text name;
    if (role < 0) {
        snprintf(name.text, sizeof name.text, "%s%s", fixed[NF_ROLE_X - role], suffix);
    } else {
        const nf_step_kind *kind = nf_kind_of(&chain->steps[step]);
        snprintf(name.text, sizeof name.text, "step %d (%s): %s%s", step, kind->name,
                 kind->roles[role].name, suffix);
    }
    return name;
}

static nf_short_text name_of(const nf_chain *chain, const nf_use *entry)
{
    return nf_name_of(chain, entry->step, entry->role, entry->mode & NF_USE_GRADIENT);
}

static unsigned mode_of(const nf_step *step, int role)
{
    const nf_category category = nf_kind_of(step)->category;
    if (role == NF_RECORDS)
        return (nf_winners_of(step) ? 0 : NF_USE_RECORDS) |
               (step->flags & NF_SAVE_STATS ? NF_USE_WRITTEN : 0);
    if (nf_kind_of(step)->roles[role].is_constant)
        return nf_kind_of(step)->roles[role].is_written ? NF_USE_WRITTEN : 0;
    if (role >= NF_RUNNING_MEAN && category == NF_CATEGORY_BATCH_NORM)
        return NF_USE_WRITTEN;
    if (role == NF_WEIGHT && category == NF_CATEGORY_PRODUCT)
        return 0;
    return category == NF_CATEGORY_STORE ? NF_USE_ELEMENTWISE | NF_USE_WRITTEN : NF_USE_ELEMENTWISE;
}

static void list_accesses(nf_use_list *list)
{
    const nf_chain *chain = list->chain;
    const bool merges = nf_chain_merges(chain);
    const bool only_stats = nf_chain_computes_stats(chain); /* that step uses no tensor */

    nf_add_use(list, chain->x, -1, NF_ROLE_X, merges ? NF_USE_RECORDS : NF_USE_ELEMENTWISE);
    for (int i = 0; i < chain->count - only_stats; i++) {
        const nf_step *step = &chain->steps[i];
        for (int role = 0; role < NF_STEP_TENSORS; role++) {
            if (step->tensors[role] && !nf_is_kept(step->tensors[role]))
                nf_add_use(list, step->tensors[role], i, role, mode_of(step, role));
        }
    }
    nf_add_use(list, chain->y, chain->count, NF_ROLE_Y,
               NF_USE_WRITTEN | (merges || only_stats ? NF_USE_RECORDS : NF_USE_ELEMENTWISE));
}

static unsigned dtypes_of(const nf_chain *chain, const nf_use *entry)
{
    if (entry->mode & NF_USE_RECORDS)
        return NF_ALL_DTYPES;
    if (entry->mode & NF_USE_GRADIENT || entry->role == NF_ROLE_DY)
        return NF_FLOATING_DTYPES;
    if (entry->role >= 0)
        return nf_kind_of(&chain->steps[entry->step])->roles[entry->role].dtypes;
    if (entry->role != NF_ROLE_Y || chain->count == 0)
        return NF_ALL_DTYPES;
    const nf_step *last = &chain->steps[chain->count - 1];
    return nf_kind_of(last)->category == NF_CATEGORY_QUANTIZE
               ? 1U << last->integers[NF_QUANTIZED_DTYPE]
               : NF_ALL_DTYPES;
}

/* Kernels hold the distance between the elements that an index chooses in 32 bits. */
static bool has_small_strides(const nf_tensor *tensor)
{
    bool small = true;
    for (int axis = 0; axis < tensor->rank; axis++)
        small =
            small && (tensor->shape[axis] <= 1 || nf_magnitude(tensor->strides[axis]) <= INT32_MAX);
    return small;
}

static nf_status check_entry(const nf_stream *stream, const nf_chain *chain, nf_located *located,
                             nf_use *entry)
{
    const nf_tensor *tensor = entry->tensor;
    NF_TRY(nf_check_memory(stream, tensor, located, &entry->extent));
    if (!(dtypes_of(chain, entry) >> tensor->dtype & 1))
        return nf_fail(NF_ERROR_INVALID, "has dtype %s; it must be %s",
                       nf_dtype_name(tensor->dtype), nf_dtypes_text(dtypes_of(chain, entry)).text);
    if (entry->role >= 0 && entry->role < NF_INDICES && chain->indexed >> entry->step & 1 &&
        !has_small_strides(tensor))
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "has strides %s; the limit for a table that is indexed is 2^31",
                       nf_sizes_text(tensor->rank, tensor->strides).text);
    if (entry->mode & NF_USE_RECORDS && tensor->dtype != NF_F32)
        return nf_fail(NF_ERROR_INVALID, "has dtype %s; records must be f32",
                       nf_dtype_name(tensor->dtype));
    if ((entry->mode & NF_USE_RECORDS || entry->role == NF_ROLE_SCRATCH) &&
        !nf_is_row_major(tensor))
        return nf_fail(NF_ERROR_INVALID, "has shape %s and strides %s; it must be contiguous",
                       nf_sizes_text(tensor->rank, tensor->shape).text,
                       nf_sizes_text(tensor->rank, tensor->strides).text);
    if (entry->role == NF_ROLE_SCRATCH && entry->extent.first % SCRATCH_ALIGNMENT != 0)
        return nf_fail(NF_ERROR_INVALID, "is not aligned to %d bytes", SCRATCH_ALIGNMENT);
    if (entry->mode & NF_USE_WRITTEN && entry->extent.end != 0 && located->location.read_only)
        return nf_fail(NF_ERROR_INVALID, "is written, and its buffer is read-only");
    /* A later launch may read back any other output. */
    if (entry->role != NF_ROLE_Y && entry->extent.end != 0 && located->location.write_only)
        return nf_fail(NF_ERROR_INVALID, "has a write-only buffer, which only y may");
    return entry->mode & NF_USE_WRITTEN ? nf_check_writable(tensor) : NF_OK;
}

/* Whether a program's step leaves each position of the tensor where it was, so that the value can
 * come back to the tensor's shape, which it never exceeds. */
static bool stays_within(const nf_chain *chain, int index, const nf_tensor *tensor)
{
    const nf_step *step = &chain->steps[index];
    const nf_category category = nf_kind_of(step)->category;
    if (!chain->is_program || category == NF_CATEGORY_GATE || category == NF_CATEGORY_PRODUCT ||
        category == NF_CATEGORY_CROSS_ENTROPY ||
        ((category == NF_CATEGORY_REDUCTION || category == NF_CATEGORY_EXTREME) &&
         !(step->flags & NF_KEEP_AXES)))
        return false;
    nf_shape both = chain->shapes[index + 1];
    return nf_broadcast_shape(&both, tensor->rank, tensor->shape) &&
           nf_has_shape(&both, tensor->rank, tensor->shape);
}

/* The first step that changes the shape after one access and up to another, or -1. */
static int find_shape_change(const nf_chain *chain, const nf_use *a, const nf_use *b)
{
    const int from = a->step < b->step ? a->step : b->step;
    const int to = a->step < b->step ? b->step : a->step;
    for (int i = from + 1; i <= to && i < chain->count; i++) {
        const nf_shape *after = &chain->shapes[i + 1];
        if (nf_kind_of(&chain->steps[i])->category == NF_CATEGORY_POOL)
            return i;
        if (!nf_has_shape(&chain->shapes[i], after->rank, after->size) &&
            !stays_within(chain, i, a->tensor))
            return i;
    }
    return -1;
}

static nf_status allow_in_place(nf_chain *chain, const nf_use *output, const nf_use *input)
{
    const int change = find_shape_change(chain, output, input);
    if (change >= 0)
        return nf_fail(
            NF_ERROR_INVALID, "%s overlaps %s, but step %d (%s) %s, so it can't be in place",
            name_of(chain, output).text, name_of(chain, input).text, change,
            nf_kind_of(&chain->steps[change])->name,
            nf_kind_of(&chain->steps[change])->category == NF_CATEGORY_POOL ? "reads neighbours"
                                                                            : "changes the shape");
    const bool of_x = input->role == NF_ROLE_X || output->role == NF_ROLE_X;
    chain->is_y_free = false;
    chain->overwrites_x |= of_x || chain->is_program;
    if (nf_elements(input->tensor) < chain->least_overwritten)
        chain->least_overwritten = nf_elements(input->tensor);
    if (!of_x && input->step > output->step)
        chain->late_stores |= nf_step_bit(output->step);
    return NF_OK;
}

static nf_status check_pair(nf_chain *chain, const nf_use *output, const nf_use *other)
{
    const bool may_be_same =
        output->mode & other->mode & NF_USE_ELEMENTWISE && !(other->mode & NF_USE_WRITTEN);
    if (may_be_same &&
        nf_is_same_view(output->tensor, &output->extent, other->tensor, &other->extent))
        return allow_in_place(chain, output, other);

    const nf_overlap found =
        nf_find_overlap(output->tensor, &output->extent, other->tensor, &other->extent);
    if (found == NF_DISJOINT)
        return NF_OK;
    if (found == NF_UNDECIDED)
        return nf_fail(NF_ERROR_UNSUPPORTED,
                       "%s may overlap %s; their strides are too irregular to tell",
                       name_of(chain, output).text, name_of(chain, other).text);
    return nf_fail(NF_ERROR_INVALID, "%s overlaps %s; %s", name_of(chain, output).text,
                   name_of(chain, other).text,
                   may_be_same ? "an output must be the identical view of an input, or disjoint"
                               : "these two must be disjoint");
}

static nf_status check_overlaps(const nf_use_list *list)
{
    for (int i = 0; i < list->count; i++) {
        const nf_use *output = &list->entries[i];
        if (!(output->mode & NF_USE_WRITTEN))
            continue;
        for (int j = 0; j < list->count; j++) {
            const nf_use *other = &list->entries[j];
            const bool comes_later = other->mode & NF_USE_WRITTEN && j >= i;
            if (nf_extents_meet(&output->extent, &other->extent) && !comes_later)
                NF_TRY(check_pair(list->chain, output, other));
        }
    }
    return NF_OK;
}

nf_status nf_check_uses(const nf_stream *stream, nf_use_list *list, const nf_tensor *scratch)
{
    nf_chain *chain = list->chain;
    if (scratch) {
        NF_TRY(nf_named("scratch", nf_check_shape(scratch)));
        nf_add_use(list, scratch, chain->count, NF_ROLE_SCRATCH, NF_USE_WRITTEN);
    }

    nf_located located = {0};
    chain->late_stores = 0;
    chain->overwrites_x = false;
    chain->least_overwritten = INT64_MAX;
    chain->is_y_free = chain->writes_nothing = true;
    for (int i = 0; i < list->count; i++) {
        nf_use *entry = &list->entries[i];
        const nf_status status = check_entry(stream, chain, &located, entry);
        if (status != NF_OK)
            return nf_named(name_of(chain, entry).text, status);
        if (entry->mode & NF_USE_WRITTEN && entry->role != NF_ROLE_SCRATCH &&
            entry->extent.end != 0)
            chain->writes_nothing = false;
        chain->is_y_free &= !located.location.write_only;
    }
    return check_overlaps(list);
}

nf_status nf_check_access(const nf_stream *stream, nf_chain *chain, const nf_tensor *scratch)
{
    nf_use_list list;
    list.chain = chain;
    list.count = 0;
    list_accesses(&list);
    return nf_check_uses(stream, &list, scratch);
}

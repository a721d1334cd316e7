/* Checks the memory of every tensor of a call, and that no output overlaps what it must not. */
#include "core/chain.h"
#include "core/overlap.h"

#include <stdio.h>

enum { MAX_ACCESSES = NF_MAX_STEPS * NF_STEP_TENSORS + 3, SCRATCH_ALIGNMENT = 16 };

/* An access that belongs to no step has one of these in place of a step's slot. */
enum { SLOT_X = -1, SLOT_Y = -2, SLOT_SCRATCH = -3 };

enum {
    WRITTEN = 1,
    ELEMENTWISE = 2, /* each element belongs to the value at its position, so it can be in place */
    RECORDS = 4
};

typedef struct tensor_use {
    const nf_tensor *tensor;
    nf_extent extent;
    int16_t step; /* -1 for x, the count of steps for y and scratch */
    int16_t slot;
    unsigned mode;
} tensor_use;

typedef struct access_list {
    nf_chain *chain;
    int count;
    tensor_use entries[MAX_ACCESSES]; /* in the order of the chain */
} access_list;

static nf_short_text name_of(const nf_chain *chain, const tensor_use *entry)
{
    static const char *const fixed[] = {"x", "y", "scratch"};
    nf_short_text name;
    if (entry->slot < 0) {
        snprintf(name.text, sizeof name.text, "%s", fixed[SLOT_X - entry->slot]);
    } else {
        const nf_step_kind *kind = nf_kind_of(&chain->steps[entry->step]);
        snprintf(name.text, sizeof name.text, "step %d (%s): %s", entry->step, kind->name,
                 kind->tensor_names[entry->slot]);
    }
    return name;
}

static void add(access_list *list, const nf_tensor *tensor, int step, int slot, unsigned mode)
{
    tensor_use *entry = &list->entries[list->count++];
    entry->tensor = tensor;
    entry->step = (int16_t)step;
    entry->slot = (int16_t)slot;
    entry->mode = mode;
}

static unsigned mode_of(const nf_step *step, int slot)
{
    const nf_form form = nf_kind_of(step)->form;
    if (slot == NF_RECORDS)
        return step->flags & NF_SAVE_STATS ? RECORDS | WRITTEN : RECORDS;
    if (slot >= NF_RUNNING_MEAN && form == NF_FORM_BATCH_NORM)
        return WRITTEN;
    if (slot == NF_WEIGHT && form == NF_FORM_PRODUCT)
        return 0;
    return form == NF_FORM_STORE ? ELEMENTWISE | WRITTEN : ELEMENTWISE;
}

static void list_accesses(access_list *list, const nf_tensor *scratch)
{
    const nf_chain *chain = list->chain;
    const bool merges = nf_chain_merges(chain);
    const bool only_stats = nf_chain_computes_stats(chain); /* that step uses no tensor */

    add(list, chain->x, -1, SLOT_X, merges ? RECORDS : ELEMENTWISE);
    for (int i = 0; i < chain->count - only_stats; i++) {
        const nf_step *step = &chain->steps[i];
        for (int slot = 0; slot < NF_STEP_TENSORS; slot++) {
            if (step->tensors[slot])
                add(list, step->tensors[slot], i, slot, mode_of(step, slot));
        }
    }
    add(list, chain->y, chain->count, SLOT_Y,
        WRITTEN | (merges || only_stats ? RECORDS : ELEMENTWISE));
    if (scratch)
        add(list, scratch, chain->count, SLOT_SCRATCH, WRITTEN);
}

static nf_status check_entry(const nf_context *context, nf_located *located, tensor_use *entry)
{
    const nf_tensor *tensor = entry->tensor;
    NF_TRY(nf_check_memory(context, tensor, located, &entry->extent));
    if (entry->mode & RECORDS && tensor->dtype != NF_F32)
        return nf_fail(NF_ERROR_INVALID, "has dtype %s; records must be f32",
                       nf_dtype_name(tensor->dtype));
    if ((entry->mode & RECORDS || entry->slot == SLOT_SCRATCH) && !nf_is_row_major(tensor))
        return nf_fail(NF_ERROR_INVALID, "has shape %s and strides %s; it must be contiguous",
                       nf_sizes_text(tensor->rank, tensor->shape).text,
                       nf_sizes_text(tensor->rank, tensor->strides).text);
    if (entry->slot == SLOT_SCRATCH && entry->extent.first % SCRATCH_ALIGNMENT != 0)
        return nf_fail(NF_ERROR_INVALID, "is not aligned to %d bytes", SCRATCH_ALIGNMENT);
    if (entry->mode & WRITTEN && entry->extent.end != 0 && located->location.read_only)
        return nf_fail(NF_ERROR_INVALID, "is written, and its buffer is read-only");
    return entry->mode & WRITTEN ? nf_check_writable(tensor) : NF_OK;
}

/* The first step that changes the shape after one access and up to another, or -1. */
static int find_shape_change(const nf_chain *chain, const tensor_use *a, const tensor_use *b)
{
    const int from = a->step < b->step ? a->step : b->step;
    const int to = a->step < b->step ? b->step : a->step;
    for (int i = from + 1; i <= to && i < chain->count; i++) {
        const nf_shape *after = &chain->shapes[i + 1];
        if (!nf_has_shape(&chain->shapes[i], after->rank, after->size))
            return i;
    }
    return -1;
}

static nf_status allow_in_place(nf_chain *chain, const tensor_use *output, const tensor_use *input)
{
    const int change = find_shape_change(chain, output, input);
    if (change >= 0)
        return nf_fail(
            NF_ERROR_INVALID,
            "%s overlaps %s, but step %d (%s) changes the shape, so it can't be in place",
            name_of(chain, output).text, name_of(chain, input).text, change,
            nf_kind_of(&chain->steps[change])->name);
    if (input->slot == SLOT_X)
        chain->overwrites_x = true;
    if (input->step > output->step)
        chain->late_stores |= UINT64_C(1) << output->step;
    return NF_OK;
}

static nf_status check_pair(nf_chain *chain, const tensor_use *output, const tensor_use *other)
{
    const bool may_be_same = output->mode & other->mode & ELEMENTWISE && !(other->mode & WRITTEN);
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

static nf_status check_overlaps(const access_list *list)
{
    for (int i = 0; i < list->count; i++) {
        const tensor_use *output = &list->entries[i];
        for (int j = 0; output->mode & WRITTEN && j < list->count; j++) {
            const tensor_use *other = &list->entries[j];
            const bool comes_later = other->mode & WRITTEN && j >= i;
            if (!comes_later && nf_extents_meet(&output->extent, &other->extent))
                NF_TRY(check_pair(list->chain, output, other));
        }
    }
    return NF_OK;
}

nf_status nf_check_access(const nf_context *context, nf_chain *chain, const nf_tensor *scratch)
{
    if (scratch)
        NF_TRY(nf_named("scratch", nf_check_shape(scratch)));

    access_list list;
    list.chain = chain;
    list.count = 0;
    list_accesses(&list, scratch);

    nf_located located = {0};
    chain->late_stores = 0;
    chain->overwrites_x = false;
    chain->writes_nothing = true;
    for (int i = 0; i < list.count; i++) {
        tensor_use *entry = &list.entries[i];
        const nf_status status = check_entry(context, &located, entry);
        if (status != NF_OK)
            return nf_named(name_of(chain, entry).text, status);
        if (entry->mode & WRITTEN && entry->slot != SLOT_SCRATCH && entry->extent.end != 0)
            chain->writes_nothing = false;
    }
    return check_overlaps(&list);
}

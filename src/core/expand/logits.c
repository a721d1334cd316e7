/* What a cross entropy needs to know of each row of logits. */
#include "core/expand/loss.h"

#include <float.h>
#include <stddef.h>

static const nf_tensor *field_of(const nf_loss *l, const nf_tensor *records, size_t offset)
{
    nf_tensor *view = nf_copy_view(l->e, records);
    view->rank--;
    view->offset += offset;
    return view;
}

static nf_status add_up_weights(nf_loss *l)
{
    if (!l->weight || l->smoothing == 0)
        return NF_OK;
    NF_TRY(nf_side_tensor(l->e, &(nf_shape){0}, &l->total_weight));
    NF_PUT(nf_begin_side(l->e, l->weight), nf_sum(nf_all_axes(), false));
    return nf_emit_list(l->e, &l->e->side, l->total_weight);
}

/* Whole rows ----------------------------------------------------------------------------------- */

static nf_status write_records(const nf_loss *l, const nf_tensor *records)
{
    nf_step step = nf_compute_stats(nf_log_softmax(nf_axis(l->axis)));
    step.kind = NF_STEP_MEASURE_LOGITS;
    NF_PUT(nf_repeat_main(l->e), step);
    return nf_emit_list(l->e, &l->e->side, records);
}

static nf_status add_up_logits(const nf_loss *l)
{
    nf_step_list *list = nf_repeat_main(l->e);
    NF_PUT(list, nf_sub(nf_for_each_class(l, l->maximum)));
    if (l->weight)
        NF_PUT(list, nf_mul(l->weight));
    NF_PUT(list, nf_sum(nf_axis(l->axis), false));
    return nf_emit_list(l->e, list, l->shifted_sum);
}

/* Rows in chunks -------------------------------------------------------------------------------
 * These give the records and the shifted sum from one read. A maximum is made finite before it is
 * subtracted, so that values which are all -inf have a sum of 0. */

typedef struct partials {
    const nf_tensor *maximum, *sum; /* as in a record */
    const nf_tensor *distance;      /* sum(weight * (maximum - v)) */
    const nf_tensor *weight;        /* of the chunk's classes */
} partials;

static nf_status measure_chunks(const nf_loss *l, const partials *p, nf_chunks run)
{
    nf_expansion *e = l->e;
    const nf_axes last = nf_axis(-1);
    const nf_tensor *weight = nf_split_tensor(e, l->weight, run);
    const nf_tensor *total = nf_results_of(e, p->weight, run);
    const int values = nf_spare_number(e, 0), distances = nf_spare_number(e, 1);
    if (weight) {
        NF_PUT(nf_begin_side(e, weight), nf_sum(last, true));
        NF_TRY(nf_emit_list(e, &e->side, total));
    }

    nf_step_list *list = nf_repeat_main(e);
    nf_split_list(e, list, run);
    NF_PUT(list, nf_keep(values), nf_amax(last, true), nf_store(nf_results_of(e, p->maximum, run)),
           nf_maximum_scalar(-FLT_MAX), nf_sub(nf_kept(values)), nf_keep(distances));
    NF_PUT(list, nf_neg(), nf_exp(), nf_sum(last, true), nf_store(nf_results_of(e, p->sum, run)));
    if (!weight)
        NF_PUT(list, nf_pow(0), nf_mul_scalar((float)run.size), nf_store(total));
    NF_PUT(list, nf_load(nf_kept(distances)));
    if (weight)
        NF_PUT(list, nf_mul(weight));
    NF_PUT(list, nf_sum(last, true));
    return nf_emit_list(e, list, nf_results_of(e, p->distance, run));
}

static nf_step store_field(const nf_loss *l, const nf_tensor *records, size_t offset)
{
    return nf_store(nf_for_each_class(l, field_of(l, records, offset)));
}

static nf_status combine_chunks(const nf_loss *l, const partials *p, const nf_tensor *records)
{
    nf_expansion *e = l->e;
    const nf_axes last = nf_axis(-1);
    const int distances = nf_spare_number(e, 0);
    nf_step_list *list = nf_begin_side(e, p->maximum);
    NF_PUT(list, nf_amax(last, true), store_field(l, records, offsetof(nf_stats, mean)),
           nf_maximum_scalar(-FLT_MAX), nf_sub(p->maximum), nf_keep(distances));
    NF_PUT(list, nf_neg(), nf_exp(), nf_mul(p->sum), nf_sum(last, true),
           store_field(l, records, offsetof(nf_stats, m2)));
    NF_PUT(list, nf_pow(0), nf_mul_scalar(l->classes),
           store_field(l, records, offsetof(nf_stats, count)), nf_mul_scalar(0),
           store_field(l, records, offsetof(nf_stats, mean_low)));
    NF_PUT(list, nf_load(nf_kept(distances)), nf_mul(p->weight), nf_add(p->distance), nf_neg(),
           nf_sum(last, false));
    return nf_emit_list(e, list, l->shifted_sum);
}

static nf_status measure_in_chunks(const nf_loss *l, const nf_tensor *records)
{
    const nf_chunking chunking = nf_chunking_of(l->logits);
    const nf_shape *each = &chunking.results, one_row = {1, {each->size[l->axis]}};
    partials p;
    NF_TRY(nf_side_tensor(l->e, each, &p.maximum));
    NF_TRY(nf_side_tensor(l->e, each, &p.sum));
    NF_TRY(nf_side_tensor(l->e, each, &p.distance));
    NF_TRY(nf_side_tensor(l->e, l->weight ? &one_row : each, &p.weight));
    for (int i = 0; i < chunking.count; i++)
        NF_TRY(measure_chunks(l, &p, chunking.runs[i]));
    return combine_chunks(l, &p, records);
}

/* Backward, records that the caller saved are there already. */
nf_status nf_measure_logits(nf_loss *l)
{
    nf_expansion *e = l->e;
    const nf_tensor *saved = e->given.steps[l->index].tensors[NF_RECORDS], *records = saved;
    if (!saved) {
        nf_shape shape = l->rows;
        shape.size[shape.rank++] = NF_RECORD_FLOATS;
        NF_TRY(nf_side_tensor(e, &shape, &records));
    }
    l->maximum = field_of(l, records, offsetof(nf_stats, mean));
    l->sum = field_of(l, records, offsetof(nf_stats, m2));
    NF_TRY(add_up_weights(l));
    if (e->is_backward || l->smoothing == 0)
        return saved && e->is_backward ? NF_OK : write_records(l, records);

    NF_TRY(nf_side_tensor(e, &l->rows, &l->shifted_sum));
    if (nf_suits_chunks(e, l->index) && nf_can_repeat_in_chunks(e, l->index))
        return measure_in_chunks(l, records);
    NF_TRY(write_records(l, records));
    return add_up_logits(l);
}

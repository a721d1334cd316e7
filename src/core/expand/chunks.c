/* The last axis as two: chunks, and the values of each.
 *
 * A pass with several statistics needs its groups on chip. So a long row gets them for each chunk,
 * and a small second pass combines those. The chunks depend only on the row's length. */
#include "core/expand/expansion.h"
#include "core/plan/lowering.h"

/* Long enough to make the second pass small, and short enough for a GPU's registers. */
enum { SHORTEST_CHUNK = 1024, USUAL_CHUNK = 4096, LONGEST_CHUNK = 8192, CHUNK_UNIT = 8 };

/* So that the steps and views that are made of them are sure to have room. */
enum { MOST_STEPS = 16 };

/* The views ------------------------------------------------------------------------------------ */

const nf_tensor *nf_split_tensor(nf_expansion *e, const nf_tensor *tensor, nf_chunks chunks)
{
    if (!tensor || nf_is_kept(tensor) || tensor->rank == 0)
        return tensor;
    const int last = tensor->rank - 1;
    const int64_t stride = tensor->strides[last];
    nf_tensor *view = nf_with_axis(e, tensor, last);
    if (tensor->shape[last] > 1) {
        view->offset += (uint64_t)(chunks.start * stride * nf_element_bytes((nf_dtype)view->dtype));
        view->shape[last] = chunks.count ? chunks.count : tensor->shape[last] / chunks.size;
        view->strides[last] = stride * chunks.size;
        view->shape[last + 1] = chunks.size;
    }
    return view;
}

void nf_split_list(nf_expansion *e, nf_step_list *list, nf_chunks chunks)
{
    list->x = nf_split_tensor(e, list->x, chunks);
    for (nf_step *step = list->steps; step < list->steps + list->count; step++) {
        for (int role = 0; role <= NF_BIAS; role++)
            step->tensors[role] = nf_split_tensor(e, step->tensors[role], chunks);
        if (nf_kind_of(step)->category == NF_CATEGORY_GATE && step->integers[NF_GATE_AXIS] < 0)
            step->integers[NF_GATE_AXIS]--;
    }
}

const nf_tensor *nf_results_of(nf_expansion *e, const nf_tensor *results, nf_chunks chunks)
{
    const int last = results->rank - 1;
    nf_tensor *view = nf_with_axis(e, results, results->rank);
    view->offset += (uint64_t)(chunks.first * results->strides[last]) * sizeof(float);
    view->shape[last] = chunks.count;
    return view;
}

/* Long rows ------------------------------------------------------------------------------------ */

/* Equal chunks of whole vectors if there are any, which spares the pass over a remainder. */
static int64_t chunk_size(int64_t length)
{
    if (length <= LONGEST_CHUNK)
        return length;
    const int64_t units = length % CHUNK_UNIT == 0 ? length / CHUNK_UNIT : 0;
    const int64_t fewest = (length + LONGEST_CHUNK - 1) / LONGEST_CHUNK;
    for (int64_t count = fewest; units && count * SHORTEST_CHUNK <= length; count++) {
        if (units % count == 0)
            return length / count;
    }
    return USUAL_CHUNK;
}

nf_chunking nf_chunking_of(const nf_shape *value)
{
    const int64_t length = value->size[value->rank - 1], size = chunk_size(length);
    const int64_t whole = length / size, rest = length % size;
    nf_chunking chunking = {
        1 + (rest > 0), {{0, 0, whole, size}, {whole, whole * size, 1, rest}}, *value};
    chunking.results.size[value->rank - 1] = whole + (rest > 0);
    return chunking;
}

/* A device with small passes would cut the pass over the chunks, and copy the rows. */
bool nf_suits_chunks(const nf_expansion *e, int index)
{
    const nf_shape *value = &e->given.shapes[index];
    const nf_tensor *x = e->main.x;
    return !e->is_backward && !e->plan->stream->queue->device->takes_small_passes &&
           value->rank < NF_MAX_RANK && e->given.axes[index] == 1U << (value->rank - 1) &&
           !nf_is_empty(value) && x->rank > 0 && x->strides[x->rank - 1] == 1;
}

static bool lies_along(const nf_tensor *tensor, int64_t length)
{
    if (!tensor || nf_is_kept(tensor) || tensor->rank == 0)
        return true;
    const int64_t width = tensor->shape[tensor->rank - 1];
    return tensor->rank < NF_MAX_RANK && (width == 1 || width == length);
}

bool nf_can_repeat_in_chunks(const nf_expansion *e, int index)
{
    const nf_shape *value = &e->given.shapes[index];
    const int64_t length = value->size[value->rank - 1];
    bool can = e->main.count <= MOST_STEPS && lies_along(e->main.x, length);
    for (const nf_step *step = e->main.steps; can && step < e->main.steps + e->main.count; step++) {
        const nf_category category = nf_kind_of(step)->category;
        can = (category <= NF_CATEGORY_LOAD || category == NF_CATEGORY_DROP) &&
              category != NF_CATEGORY_PRELU && category != NF_CATEGORY_STORE &&
              lies_along(step->tensors[NF_WEIGHT], length) &&
              lies_along(step->tensors[NF_BIAS], length);
    }
    return can;
}

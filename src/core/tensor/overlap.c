/* Each question becomes: do whole numbers 0 <= n[i] <= most[i] exist, such that the sum of
 * n[i] * stride[i] is a target? That is hard in general, but a search from the largest stride down
 * has only a choice or two per axis when the views were cut from one array. */
#include "core/tensor/overlap.h"

enum {
    MAX_TERMS = 2 * NF_MAX_RANK + 1,
    SEARCH_BUDGET = 1 << 20 /* some milliseconds */
};

typedef struct term {
    int64_t stride, most;
} term;

typedef struct equation {
    int count;
    term terms[MAX_TERMS];        /* by rising stride */
    int64_t reach[MAX_TERMS + 1]; /* the largest sum of the first i terms */
} equation;

static void add_term(equation *sum, int64_t stride, int64_t most)
{
    int at = sum->count++;
    for (; at > 0 && sum->terms[at - 1].stride > stride; at--)
        sum->terms[at] = sum->terms[at - 1];
    sum->terms[at] = (term){stride, most};
}

static void add_axes(equation *sum, const nf_tensor *tensor, int64_t unit)
{
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != 0)
            add_term(sum, nf_magnitude(tensor->strides[axis]) * unit, tensor->shape[axis] - 1);
    }
}

/* A term joins the one before it if that one can fill the gaps between its multiples. */
static void join_terms(equation *sum)
{
    int count = 0;
    sum->reach[0] = 0;
    for (int i = 0; i < sum->count; i++) {
        const term next = sum->terms[i];
        term *last = &sum->terms[count ? count - 1 : 0];
        if (count && next.stride <= (last->most + 1) * last->stride &&
            next.stride % last->stride == 0) {
            last->most += next.stride / last->stride * next.most;
        } else {
            sum->terms[count++] = next;
            sum->reach[count] = sum->reach[count - 1];
        }
        sum->reach[count] += next.stride * next.most;
    }
    sum->count = count;
}

/* The larger terms give only multiples of their divisor, so the smaller must cover the remainder.
 * This settles, say, every fourth row against every sixth without trying each. */
static bool remainders_allow(const equation *sum, int64_t target)
{
    int64_t divisor = 0;
    for (int i = sum->count - 1; i >= 0; i--) {
        divisor = nf_common_divisor(sum->terms[i].stride, divisor);
        if (divisor > 0 && target % divisor > sum->reach[i])
            return false;
    }
    return true;
}

/* With the first `count` terms. The depth is at most MAX_TERMS. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static nf_overlap search(const equation *sum, int count, int64_t target, int *budget)
{
    if (count == 0)
        return target == 0 ? NF_OVERLAPPING : NF_DISJOINT;

    const term *largest = &sum->terms[count - 1];
    const int64_t fits = target / largest->stride;
    for (int64_t n = fits < largest->most ? fits : largest->most; n >= 0; n--) {
        const int64_t rest = target - n * largest->stride;
        if (rest > sum->reach[count - 1])
            break;
        if (--*budget < 0)
            return NF_UNDECIDED;
        const nf_overlap found = search(sum, count - 1, rest, budget);
        if (found != NF_DISJOINT)
            return found;
    }
    return NF_DISJOINT;
}

static nf_overlap solve(equation *sum, int64_t target)
{
    int budget = SEARCH_BUDGET;
    join_terms(sum);
    return remainders_allow(sum, target) ? search(sum, sum->count, target, &budget) : NF_DISJOINT;
}

nf_overlap nf_find_overlap(const nf_tensor *a, const nf_extent *a_extent, const nf_tensor *b,
                           const nf_extent *b_extent)
{
    if (!nf_extents_meet(a_extent, b_extent))
        return NF_DISJOINT;

    /* A shared byte is reached forwards from a's first byte and backwards from b's last. */
    const int64_t a_element = nf_element_bytes(a->dtype);
    const int64_t b_element = nf_element_bytes(b->dtype);
    equation sum;
    sum.count = 0;
    add_term(&sum, 1, (a_element - 1) + (b_element - 1));
    add_axes(&sum, a, a_element);
    add_axes(&sum, b, b_element);
    return solve(&sum, (int64_t)(b_extent->end - 1 - a_extent->first));
}

/* Whether a move along axes->terms[last] can be undone along those before it, which together
 * span `reach` and may each move either way. */
static nf_overlap find_repeat(const equation *axes, int last, int64_t reach)
{
    const term *moved = &axes->terms[last];
    equation sum;
    sum.count = 0;
    for (int i = 0; i < last; i++)
        add_term(&sum, axes->terms[i].stride, 2 * axes->terms[i].most);
    add_term(&sum, moved->stride, moved->most - 1);
    return solve(&sum, reach - moved->stride);
}

static nf_overlap find_self_overlap(const nf_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] > 1 && tensor->strides[axis] == 0)
            return NF_OVERLAPPING;
    }

    equation axes;
    axes.count = 0;
    add_axes(&axes, tensor, 1);
    int64_t reach = 0;
    for (int i = 0; i < axes.count; i++) {
        if (axes.terms[i].stride <= reach) {
            const nf_overlap found = find_repeat(&axes, i, reach);
            if (found != NF_DISJOINT)
                return found;
        }
        reach += axes.terms[i].stride * axes.terms[i].most;
    }
    return NF_DISJOINT;
}

nf_status nf_check_writable(const nf_tensor *tensor)
{
    if (tensor->flags & NF_READ_ONLY)
        return nf_fail(NF_ERROR_INVALID, "is read-only, so it can't be written");
    if (nf_is_row_major(tensor))
        return NF_OK;
    const nf_overlap found = find_self_overlap(tensor);
    if (found == NF_DISJOINT)
        return NF_OK;
    return nf_fail(found == NF_OVERLAPPING ? NF_ERROR_INVALID : NF_ERROR_UNSUPPORTED,
                   "%s itself, with shape %s and strides %s; each element that is written needs "
                   "memory of its own",
                   found == NF_OVERLAPPING ? "overlaps" : "may overlap",
                   nf_sizes_text(tensor->rank, tensor->shape).text,
                   nf_sizes_text(tensor->rank, tensor->strides).text);
}

bool nf_is_same_view(const nf_tensor *a, const nf_extent *a_extent, const nf_tensor *b,
                     const nf_extent *b_extent)
{
    if (a_extent->space != b_extent->space || a_extent->first != b_extent->first ||
        a->dtype != b->dtype)
        return false;

    for (int i = 0, j = 0;; i++, j++) {
        while (i < a->rank && a->shape[i] == 1)
            i++;
        while (j < b->rank && b->shape[j] == 1)
            j++;
        if (i == a->rank || j == b->rank)
            return i == a->rank && j == b->rank;
        if (a->shape[i] != b->shape[j] || a->strides[i] != b->strides[j])
            return false;
    }
}

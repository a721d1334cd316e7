/* One step under examination, and the checks of each category. Each changes `value` to the result's
 * shape. */
#ifndef NF_CORE_CHECK_STEP_CHECK_H
#define NF_CORE_CHECK_STEP_CHECK_H

#include "core/check/chain.h"

typedef struct nf_step_check {
    const nf_step *step;
    const nf_step_kind *kind;
    nf_shape *value;
    unsigned axes, weight_axes;
} nf_step_check;

/* f32 holds every position along an axis of up to this size. */
enum { NF_MAX_INDEXED = 1 << 24 };

static inline nf_short_text nf_shape_text(const nf_shape *shape)
{
    return nf_sizes_text(shape->rank, shape->size);
}

/* step_check.c. `chosen` may be `shape` itself. An absent tensor has any shape, and broadcasts. */
void nf_select_sizes(const nf_shape *shape, unsigned axes, nf_shape *chosen);
nf_status nf_require_tensor(const nf_step_check *check, int role);
nf_status nf_require_shape(const nf_step_check *check, int role, const nf_shape *shape,
                           const char *rule);
nf_status nf_resolve_step_axes(nf_step_check *check);
nf_status nf_check_broadcast(const nf_step_check *check, int role, bool may_grow);

/* statistics.c */
nf_status nf_check_norm(nf_step_check *check);
nf_status nf_check_records(const nf_step_check *check);
nf_status nf_check_reduction(nf_step_check *check);
nf_status nf_check_extreme(nf_step_check *check);
nf_status nf_check_merge(const nf_step_check *check);

/* selections.c */
nf_status nf_check_causal_mask(const nf_step_check *check);
nf_status nf_check_dropout(const nf_step_check *check);
nf_status nf_check_quantize(const nf_step_check *check);

/* indexed.c */
nf_status nf_check_rotation(nf_step_check *check);
nf_status nf_check_cross_entropy(nf_step_check *check);

/* pooling.c */
nf_status nf_check_pool(const nf_step_check *check);

#endif

/* Seeded random chains on random shapes, strides and dtypes. Chain n is the same on every target,
 * and `--seed n --count 1 random/` runs it alone. */
#include "forward/generator.h"
#include "harness/compiled.h"
#include "harness/routes.h"

#include <inttypes.h>

enum { DEFAULT_COUNT = 800, QUICK_COUNT = 30, PRODUCT_SHARE = 4, BACKWARD_SHARE = 2 };

static bool has_finite_bounds(const ref_array *want)
{
    for (int64_t i = 0, count = ref_count(&want->shape); want->bound && i < count; i++) {
        if (!isfinite(want->bound[i]) || !isfinite(want->value[i]))
            return false;
    }
    return true;
}

/* A chain that blows up, or whose bounds have grown to the size of its values, proves nothing. */
static bool is_telling(const trial *t)
{
    bool writes = false;
    for (int i = 0; i < t->buffer_count; i++) {
        if (!has_finite_bounds(&t->buffers[i]->want))
            return false;
        writes |= t->buffers[i]->is_written;
    }
    return writes && t->peak < 1e4 && t->looseness < 0.01;
}

static void check_chain(uint64_t seed, int length, chain_kind kind)
{
    draft d;
    generator g = {.state = seed, .draft = &d, .kind = kind};
    snprintf(d.name, sizeof d.name, "--seed %" PRIu64, seed);
    if (length == 0)
        length = 1 + below(&g, one_in(&g, 8) ? NF_MAX_STEPS : kind.with_kept_values ? 12 : 6);
    for (bool done = false; !done;) {
        draw_case(&g, length);
        trial *t = trial_plan(&d.c);
        trial_fill(t);
        trial_predict(t);
        done = is_telling(t);
        for (int route = 0; done && trial_take_route(t, route); route++) {
            if (trial_load(t))
                trial_run(t);
        }
        trial_close(t);
    }
}

static void chains_meet_their_bounds(const void *row)
{
    const chain_kind *kind = row;
    int64_t count =
        target.quick ? QUICK_COUNT : DEFAULT_COUNT / (kind->backward ? BACKWARD_SHARE : 1);
    count /= kind->with_products ? PRODUCT_SHARE : 1;
    for (int64_t i = 0; i < (target.random_count ? target.random_count : count); i++)
        check_chain(target.seed + (uint64_t)i, 0, *kind);
}

static void longest_chains_meet_their_bounds(const void *row)
{
    for (uint64_t i = 0; i < (target.quick ? 1 : 6); i++)
        check_chain(target.seed + i, NF_MAX_STEPS, *(const chain_kind *)row);
}

/* Compiled kernels ----------------------------------------------------------------------------- */

/* A GPU's compiler takes about a second for each kernel, and PoCL's longer. */
enum { COMPILED_COUNT = 12, QUICK_COMPILED_COUNT = 2 };

/* Every third seed is any chain on any strides, and the others are layers. */
static void check_compiled_chain(uint64_t seed, chain_kind kind)
{
    draft d;
    char name[sizeof d.name];
    generator g = {.state = seed, .draft = &d, .kind = kind};
    snprintf(name, sizeof name, "--seed %" PRIu64, seed);
    for (bool done = false; !done;) {
        memcpy(d.name, name, sizeof name);
        if (seed % 3 == 2)
            draw_case(&g, 1 + below(&g, 6));
        else
            draw_layer(&g);
        trial *t = trial_plan(&d.c);
        trial_fill(t);
        trial_predict(t);
        done = is_telling(t) && (check_compiled(t) || test_has_failed());
        trial_close(t);
    }
}

static void compiled_kernels_give_the_interpreters_bits(const void *row)
{
    const int64_t count = target.random_count ? target.random_count
                          : target.quick      ? QUICK_COMPILED_COUNT
                                              : COMPILED_COUNT;
    compiling_context();
    for (int64_t i = 0; i < count; i++)
        check_compiled_chain(target.seed + (uint64_t)i, *(const chain_kind *)row);
}

void add_random_tests(void)
{
    static const chain_kind plain[] = {{.backward = false}, {.backward = true}};
    static const chain_kind products[] = {{.with_products = true}, {true, .with_products = true}};
    static const chain_kind programs[] = {{.with_kept_values = true},
                                          {true, .with_kept_values = true}};
    static const chain_kind both[] = {{false, true, true}, {true, true, true}};
    for (int i = 0; i < 2; i++) {
        const char *direction = plain[i].backward ? "backward" : NULL;
        add_row_test(direction, "chains_meet_their_bounds", chains_meet_their_bounds, &plain[i],
                     QUICK);
        add_row_test(direction, "chains_with_products_meet_their_bounds", chains_meet_their_bounds,
                     &products[i], QUICK);
        add_row_test(direction, "programs_meet_their_bounds", chains_meet_their_bounds,
                     &programs[i], QUICK);
        add_row_test(direction, "programs_with_products_meet_their_bounds",
                     chains_meet_their_bounds, &both[i], QUICK);
        add_row_test(direction, "longest_chains_meet_their_bounds",
                     longest_chains_meet_their_bounds, &plain[i], QUICK);
        if (target.device.backend == NF_BACKEND_CPU)
            continue;
        add_row_test(direction, "compiled_kernels_give_the_interpreters_bits",
                     compiled_kernels_give_the_interpreters_bits, &plain[i], QUICK);
        add_row_test(direction, "compiled_programs_give_the_interpreters_bits",
                     compiled_kernels_give_the_interpreters_bits, &programs[i], QUICK);
    }
}

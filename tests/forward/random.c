/* Seeded random chains on random shapes, strides and dtypes. Chain n is the same on every target,
 * and `--seed n --count 1 random/` runs it alone. */
#include "core/runtime/context.h"
#include "forward/generator.h"
#include "harness/compiled.h"
#include "harness/routes.h"

#include <inttypes.h>

enum { DEFAULT_COUNT = 800, QUICK_COUNT = 30, PRODUCT_SHARE = 4, BACKWARD_SHARE = 2 };

/* Special steps count as several. */
enum { LONGEST_SPECIAL = 14 };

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
    const int longest = kind.with_special_steps ? LONGEST_SPECIAL : NF_MAX_STEPS;
    if (length == 0)
        length = 1 + below(&g, one_in(&g, 8) ? longest : kind.with_kept_values ? 12 : 6);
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

/* As on a device whose kernels take few arguments, so that most chains are cut. */
static void chains_in_small_passes_meet_their_bounds(const void *row)
{
    bool *is_small = &target.context->device->takes_small_passes;
    *is_small = true;
    chains_meet_their_bounds(row);
    *is_small = false;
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
    const chain_kind *kind = row;
    const int64_t count = target.random_count        ? target.random_count
                          : target.quick             ? QUICK_COMPILED_COUNT
                          : kind->with_special_steps ? COMPILED_COUNT / 2 /* of more passes */
                                                     : COMPILED_COUNT;
    compiling_context();
    for (int64_t i = 0; i < count; i++)
        check_compiled_chain(target.seed + (uint64_t)i, *kind);
}

/* Forward and backward. */
#define KINDS(...)                                                                                 \
    {                                                                                              \
        {.backward = false, __VA_ARGS__},                                                          \
        {                                                                                          \
            .backward = true, __VA_ARGS__                                                          \
        }                                                                                          \
    }

void add_random_tests(void)
{
    static const struct {
        const char *name;
        void (*run)(const void *row);
        chain_kind kinds[2];
    } tests[] = {
        {"chains_meet_their_bounds", chains_meet_their_bounds, KINDS()},
        {"chains_with_products_meet_their_bounds", chains_meet_their_bounds,
         KINDS(.with_products = true)},
        {"programs_meet_their_bounds", chains_meet_their_bounds, KINDS(.with_kept_values = true)},
        {"programs_with_products_meet_their_bounds", chains_meet_their_bounds,
         KINDS(.with_products = true, .with_kept_values = true)},
        {"special_chains_meet_their_bounds", chains_meet_their_bounds,
         KINDS(.with_special_steps = true)},
        {"special_programs_meet_their_bounds", chains_meet_their_bounds,
         KINDS(.with_special_steps = true, .with_products = true, .with_kept_values = true)},
        {"chains_in_small_passes_meet_their_bounds", chains_in_small_passes_meet_their_bounds,
         KINDS(.with_special_steps = true, .with_kept_values = true)},
        {"longest_chains_meet_their_bounds", longest_chains_meet_their_bounds, KINDS()},
        {"compiled_kernels_give_the_interpreters_bits", compiled_kernels_give_the_interpreters_bits,
         KINDS()},
        {"compiled_programs_give_the_interpreters_bits",
         compiled_kernels_give_the_interpreters_bits, KINDS(.with_kept_values = true)},
        {"compiled_special_chains_give_the_interpreters_bits",
         compiled_kernels_give_the_interpreters_bits, KINDS(.with_special_steps = true)},
    };
    const bool is_cpu = target.device.backend == NF_BACKEND_CPU;
    for (size_t i = 0; i < COUNT(tests); i++) {
        if (tests[i].run == (is_cpu ? compiled_kernels_give_the_interpreters_bits
                                    : chains_in_small_passes_meet_their_bounds))
            continue;
        add_row_test(NULL, tests[i].name, tests[i].run, &tests[i].kinds[0], QUICK);
        add_row_test("backward", tests[i].name, tests[i].run, &tests[i].kinds[1], QUICK);
    }
}

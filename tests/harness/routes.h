/* Products take one of two routes: the target's outside library, or the built-in kernels. */
#ifndef NF_TESTS_ROUTES_H
#define NF_TESTS_ROUTES_H

#include "harness/trial.h"

/* The target's context, then one that forces the built-in kernels if the target's has an outside
 * library, then NULL. Only the main thread may call this. */
nf_context *route_context(int route);
void close_routes(void);

/* Moves the trial to a route, without loading it. Returns false if there is no such route;
 * a chain without a product has only the first. */
bool trial_take_route(trial *t, int route);

/* Runs the case on each route and checks it, and that it gives the same bits again. */
void check_product(const test_case *c);

/* For tables: check_product, in each dtype unless the case has its own. */
void add_product_cases(const test_case *table, size_t count, tier tier);

/* Scale a matrix's columns from 1e12 down to 1e-12, or the other way. */
void falling(ref_array *array);
void rising(ref_array *array);

#endif

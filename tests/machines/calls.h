/* The library's calls as one list, which the sweeps over faults and over launch limits both run. */
#ifndef NF_TESTS_MACHINES_CALLS_H
#define NF_TESTS_MACHINES_CALLS_H

#include "harness/trial.h"
#include "machines/machine.h"

/* What a call works on: a case whose tensors are allocated on the stream's device, without data. */
typedef struct call_site {
    const char *backend;
    trial *t;
} call_site;

typedef struct library_call {
    const char *name;
    nf_status (*make)(const call_site *site); /* frees whatever it creates */
    bool runs_the_chain;                      /* so that what it does depends on the case */
    bool closes_a_stream;
    nf_status (*prepare)(const call_site *site); /* after which it can be captured; or NULL */
} library_call;

extern const library_call library_calls[];
extern const size_t library_call_count;

/* Ends the test if that fails. `backend` must outlive the context. */
nf_context *open_context(const char *backend);

call_site open_site(nf_context *context, const char *backend, const test_case *c);
void close_site(call_site *site);

/* Chains that between them take every route to a kernel, at sizes that real models have. */
extern const test_case routes[];
extern const size_t route_count;

/* The CPU really computes, so it takes only the routes that are quick. */
bool suits_the_cpu(const test_case *route);

#endif

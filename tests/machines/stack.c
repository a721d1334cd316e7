/* How much of its thread's stack a call takes, with its back end but without a real driver. */
#include "machines/calls.h"
#include "machines/gpus.h"

#include <pthread.h>
#include <sys/mman.h>

/* As docs/api.md states them. */
enum { FORWARD_BYTES = 48 << 10, BACKWARD_BYTES = 64 << 10 };

enum { STACK_BYTES = 1 << 20, PAINT = 0xa5 };

typedef struct probe {
    const char *backend;
    bool backward;
    nf_context *context;
    const char *top; /* of the stack, above the library's frames */
} probe;

static void call_with(const probe *p, test_case c)
{
    c.backward = p->backward;
    call_site site = open_site(p->context, p->backend, &c);
    if (trial_call(site.t, NULL) != NF_OK)
        trial_report(site.t, nf_last_error());
    close_site(&site);
}

static void *make_calls(void *argument)
{
    probe *p = argument;
    p->top = __builtin_frame_address(0);
    for (size_t i = 0; i < case_count; i++)
        call_with(p, cases[i]);
    for (size_t i = 0; i < route_count; i++) {
        if (routes[i].backward == p->backward &&
            (strcmp(p->backend, "cpu") != 0 || suits_the_cpu(&routes[i])))
            call_with(p, routes[i]);
    }
    return NULL;
}

static size_t deepest_call(probe p)
{
    unsigned char *stack =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(stack != MAP_FAILED);
    memset(stack, PAINT, STACK_BYTES);
    pthread_attr_t attributes;
    pthread_t thread;
    p.context = open_context(p.backend);
    require(!pthread_attr_init(&attributes) &&
            !pthread_attr_setstack(&attributes, stack, STACK_BYTES) &&
            !pthread_create(&thread, &attributes, make_calls, &p) && !pthread_join(thread, NULL));
    nf_context_destroy(p.context);

    const unsigned char *lowest = stack;
    while (*lowest == PAINT)
        lowest++;
    munmap(stack, STACK_BYTES);
    return (size_t)(p.top - (const char *)lowest);
}

static void calls_keep_to_the_stated_stack(const void *backend)
{
    if (!IS_PLAIN_BUILD)
        skip_in_child("a sanitizer or the lack of optimization enlarges every frame");
    if (strcmp(backend, "cuda") == 0)
        add_cuda_gpu(NULL);
    if (strcmp(backend, "opencl") == 0)
        add_opencl_gpu(NULL);
    const size_t forward = deepest_call((probe){.backend = backend});
    const size_t backward = deepest_call((probe){.backend = backend, .backward = true});
    fprintf(stderr, "nf_run takes %zu bytes of stack, and nf_backward %zu\n", forward, backward);
    require(forward <= FORWARD_BYTES && backward <= BACKWARD_BYTES);
}

void add_stack_tests(void)
{
    static const char *const backends[] = {"cuda", "opencl", "cpu"};
    for (size_t i = 0; i < COUNT(backends); i++)
        ADD_MACHINE_ROW(calls_keep_to_the_stated_stack, backends[i], backends[i]);
}

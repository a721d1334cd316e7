#include "machines/unusual.h"

#include <sys/wait.h>
#include <unistd.h>

/* clang-format off */
#define UNUSUAL CHAIN(OP(TANH), LAYER_NORM(LAST), OP(SOFTSIGN))
const test_case forward_chain = {"forward", .x = {SHAPE(8, 768)}, .dtype = NF_BF16, UNUSUAL};
const test_case backward_chain = {"backward", .x = {SHAPE(8, 768)}, .dtype = NF_BF16, .backward = true, UNUSUAL};
/* clang-format on */

void add_gpu_with_nvrtc(const char *compile)
{
    add_cuda_gpu(NULL);
    add_nvrtc();
    setenv("NORMFUSE_COMPILE", compile, 1);
}

call_site open_chain(const test_case *c)
{
    return open_site(open_context("cuda"), "cuda", c);
}

void close_chain(call_site *site)
{
    nf_context *context = site->t->context;
    close_site(site);
    nf_context_destroy(context);
}

bool runs_compiled(const call_site *site)
{
    const long launches = machine.launches, compiled = machine.compiled_launches;
    assert_ok(trial_call(site->t, NULL));
    require(machine.launches > launches);
    return machine.compiled_launches > compiled;
}

void expect_explanation(const call_site *site, const char *words)
{
    char text[EXPLAIN_TEXT];
    assert_ok(trial_explain(site->t, text, sizeof text));
    if (!strstr(text, words))
        report_failure("nf_explain lacks \"%s\":\n%s", words, text);
}

void expect_success_of(pid_t child)
{
    int status = -1;
    require(child > 0 && waitpid(child, &status, 0) == child);
    assert_int_equal(status, 0);
}

pid_t fork_quietly(void)
{
    fflush(NULL);
    return fork();
}

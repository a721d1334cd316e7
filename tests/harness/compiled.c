#include "harness/compiled.h"

#include "core/runtime/context.h"

static nf_context *compiling, *interpreting;

static nf_context *open_once(nf_context **context, const char *compile)
{
    nf_context_options options = target.options;
    options.compile = compile;
    if (!*context)
        assert_ok(nf_context_create(&options, context));
    return *context;
}

nf_context *compiling_context(void)
{
    char compiler[512] = "none";
    const nf_context *context = target.context;
    if (context->table->describe_compiler)
        context->table->describe_compiler(
            context->device, &(nf_text){.data = compiler, .capacity = sizeof compiler});
    if (strncmp(compiler, "none", 4) == 0 || target_is_llvmpipe())
        end_skipped("this device has no compiler for chains");
    return open_once(&compiling, "always");
}

nf_context *interpreting_context(void)
{
    return open_once(&interpreting, "never");
}

void close_compiling_contexts(void)
{
    nf_context_destroy(compiling);
    nf_context_destroy(interpreting);
    compiling = interpreting = NULL;
}

/* Gives the digest, or 0 after a failure, and the kernels in `text`. */
static uint64_t run_in(nf_context *context, trial *t, char text[EXPLAIN_TEXT])
{
    for (int i = 0; i < t->buffer_count; i++)
        buffer_release(t->buffers[i], t->context);
    t->context = context;
    t->stream = nf_default_stream(context);
    text[0] = '\0';
    if (!trial_load(t) || !trial_run(t))
        return 0;
    assert_ok(trial_explain(t, text, EXPLAIN_TEXT));
    return trial_digest(t);
}

bool check_compiled(trial *t)
{
    char text[EXPLAIN_TEXT];
    const uint64_t interpreted = run_in(interpreting_context(), t, text);
    const bool had_interpreter = strstr(text, "interpreted") != NULL;
    if (strstr(text, "compiled)"))
        trial_report(t, "a kernel was compiled in a context that never compiles");
    const uint64_t compiled = run_in(compiling_context(), t, text);
    if (strstr(text, "interpreted") || (had_interpreter && compiled && !strstr(text, "compiled)")))
        trial_report(t, "a kernel was not compiled");
    else if (compiled != interpreted)
        trial_report(t, "the compiled kernels and the interpreter give different bits");
    return had_interpreter;
}

/* Choosing a back end and an instruction set, in code and by the environment. */
#include "harness/suite.h"

/* Opens and closes a context with the variable set to `value`, and describes its device. */
static nf_status open_with(const char *variable, const char *value, nf_context_options options,
                           nf_device_info *info)
{
    const char *current = getenv(variable);
    char *saved = current ? strdup(current) : NULL;
    set_variable(variable, value);
    options.size = sizeof options;
    nf_context *context = (nf_context *)&options;
    nf_status status = nf_context_create(&options, &context);
    set_variable(variable, saved);
    free(saved);

    *info = (nf_device_info){.size = sizeof *info};
    if (status != NF_OK) {
        assert_null(context);
        return status;
    }
    assert_ok(nf_context_device(context, info));
    nf_context_destroy(context);
    return NF_OK;
}

static nf_status open_backend(const char *value, nf_device_info *info)
{
    return open_with("NORMFUSE_BACKEND", value, (nf_context_options){0}, info);
}

static bool is_present(nf_backend backend)
{
    int count = -1;
    nf_status status = nf_device_count(backend, &count);
    require(status == NF_OK ? count > 0 : status == NF_ERROR_UNAVAILABLE && count == 0);
    return status == NF_OK;
}

static void variable_names_a_back_end_in_any_spelling(void)
{
    static const char *const spellings[] = {"cpu", " CPU\t", "Cpu:0", "cpu,cuda", "cuda:99 , cpu"};
    nf_device_info info;
    for (size_t i = 0; i < COUNT(spellings); i++) {
        assert_ok(open_backend(spellings[i], &info));
        assert_int_equal(info.backend, NF_BACKEND_CPU);
    }
    char preference[32];
    snprintf(preference, sizeof preference, "%s,cpu", nf_backend_name(target.device.backend));
    assert_ok(open_backend(preference, &info));
    assert_int_equal(info.backend, target.device.backend);
}

static void auto_takes_cuda_then_an_opencl_gpu_then_the_cpu(void)
{
    nf_device_info info = {.size = sizeof info};
    nf_backend want = NF_BACKEND_CPU;
    if (is_present(NF_BACKEND_CUDA))
        want = NF_BACKEND_CUDA;
    else if (nf_device_query(NF_BACKEND_OPENCL, 0, &info) == NF_OK && info.is_gpu)
        want = NF_BACKEND_OPENCL;
    static const char *const spellings[] = {"", "  ", " Auto "};
    for (size_t i = 0; i < COUNT(spellings); i++) {
        assert_ok(open_backend(spellings[i], &info));
        assert_int_equal(info.backend, want);
    }
}

static void malformed_preference_is_refused(void)
{
    static const char *const values[] = {"tpu",   "cpux", "cpu:",     "cpu:-1",         "cpu:1x",
                                         "cpu,,", ",",    "cpu cuda", "cpu:9999999999", "cpu,tpu"};
    nf_device_info info;
    for (size_t i = 0; i < COUNT(values); i++) {
        expect_invalid(open_backend(values[i], &info), values[i]);
        expect_invalid(open_backend(values[i], &info), "NORMFUSE_BACKEND");
    }
}

static void absent_back_end_is_an_error_and_no_fall_back(void)
{
    nf_device_info info;
    expect_error(open_backend("cpu:7", &info), NF_ERROR_UNAVAILABLE, "cpu:7");
    for (nf_backend backend = NF_BACKEND_CUDA; backend <= NF_BACKEND_OPENCL; backend++) {
        char name[32];
        snprintf(name, sizeof name, "%s%s", nf_backend_name(backend),
                 is_present(backend) ? ":99" : "");
        expect_error(open_backend(name, &info), NF_ERROR_UNAVAILABLE, name);
    }
}

static void options_win_over_variables(void)
{
    nf_context_options options = {.backend = "cpu", .cpu_isa = "portable", .cpu_threads = 3};
    nf_device_info info;
    assert_ok(open_with("NORMFUSE_BACKEND", "nonsense", options, &info));
    assert_ok(open_with("NORMFUSE_CPU_ISA", "nonsense", options, &info));
    assert_string_equal(info.features, "portable");
}

static void variable_caps_the_instruction_set(void)
{
    nf_context_options cpu = {.backend = "cpu"};
    nf_device_info best, info;
    assert_ok(open_with("NORMFUSE_CPU_ISA", "", cpu, &best));
    assert_ok(open_with("NORMFUSE_CPU_ISA", best.features, cpu, &info));
    assert_string_equal(info.features, best.features);
    assert_ok(open_with("NORMFUSE_CPU_ISA", " Portable ", cpu, &info));
    assert_string_equal(info.features, "portable");
    if (strcmp(best.features, "avx512") == 0) {
        assert_ok(open_with("NORMFUSE_CPU_ISA", "AVX2", cpu, &info));
        assert_string_equal(info.features, "avx2");
    }
    expect_invalid(open_with("NORMFUSE_CPU_ISA", "sse9", cpu, &info), "sse9");
}

static void compile_takes_three_words_in_any_spelling(void)
{
    static const char *const right[] = {"", " ", "auto", "ALWAYS", " Never\t"};
    nf_context_options cpu = {.backend = "cpu"};
    nf_device_info info;
    for (size_t i = 0; i < COUNT(right); i++)
        assert_ok(open_with("NORMFUSE_COMPILE", right[i], cpu, &info));
    expect_invalid(open_with("NORMFUSE_COMPILE", "1", cpu, &info), "NORMFUSE_COMPILE is \"1\"");
    cpu.compile = "never";
    assert_ok(open_with("NORMFUSE_COMPILE", "1", cpu, &info));
    cpu.compile = "al ways";
    expect_invalid(open_with("NORMFUSE_COMPILE", "auto", cpu, &info), "options->compile");
}

static void prefer_takes_two_words_in_any_spelling(void)
{
    static const char *const right[] = {"", "speed", " Memory\t"};
    nf_context_options cpu = {.backend = "cpu"};
    nf_device_info info;
    for (size_t i = 0; i < COUNT(right); i++)
        assert_ok(open_with("NORMFUSE_PREFER", right[i], cpu, &info));
    expect_invalid(open_with("NORMFUSE_PREFER", "1", cpu, &info), "NORMFUSE_PREFER is \"1\"");
    cpu.prefer = "size";
    expect_invalid(open_with("NORMFUSE_PREFER", "speed", cpu, &info), "options->prefer");
}

static void overlong_path_of_nvrtc_is_refused(void)
{
    char path[4096] = "";
    nf_device_info info;
    memset(path, 'a', sizeof path - 1);
    expect_invalid(
        open_with("NORMFUSE_NVRTC_PATH", path, (nf_context_options){.backend = "cpu"}, &info),
        "NORMFUSE_NVRTC_PATH");
}

static void fields_beyond_an_older_struct_are_not_read(void)
{
    const nf_context_options options = {.size = offsetof(nf_context_options, pipes),
                                        .backend = "cpu",
                                        .pipes = "nonsense",
                                        .compile = "nonsense"};
    nf_context *context;
    assert_ok(nf_context_create(&options, &context));
    nf_context_destroy(context);
}

static void context_says_why_it_passed_over_the_others(void)
{
    for (nf_backend backend = NF_BACKEND_CPU; backend <= NF_BACKEND_OPENCL; backend++) {
        const char *reason = nf_context_passed_over(target.context, backend);
        require((int)backend == target.device.backend ? !reason : reason && reason[0]);
    }
}

static void query_describes_the_device_without_opening_it(void)
{
    nf_device_info info = {.size = sizeof info};
    assert_ok(nf_device_query(target.device.backend, target.device.index, &info));
    assert_string_equal(info.name, target.device.name);
    require(info.name[0] && info.compute_units > 0 && info.memory_bytes > 0);
    expect_error(nf_device_query(target.device.backend, 99, &info), NF_ERROR_UNAVAILABLE, "99");
    expect_invalid(nf_device_query((nf_backend)9, 0, &info), "backend");
    expect_invalid(nf_device_query(NF_BACKEND_CPU, 0, &(nf_device_info){0}), "size");
}

static void the_size_of_a_pointer_is_no_size_of_options(void)
{
    const nf_context_options options = {.size = sizeof(void *), .backend = "cpu"};
    nf_context *context;
    expect_invalid(nf_context_create(&options, &context), "sizeof");
    expect_invalid(nf_context_device(target.context, &(nf_device_info){.size = sizeof(void *)}),
                   "sizeof");
}

static void newer_options_pass_only_while_their_new_fields_are_zero(void)
{
    struct {
        nf_stream_options known;
        int64_t added;
    } newer = {{.size = sizeof newer}, 0};
    nf_stream *stream;
    assert_ok(nf_stream_create(target.context, &newer.known, &stream));
    nf_stream_destroy(stream);
    newer.added = 1;
    expect_invalid(nf_stream_create(target.context, &newer.known, &stream), "zero");
    assert_null(stream);
}

void add_selection_tests(void)
{
    ADD_TEST(variable_names_a_back_end_in_any_spelling, FULL_RUN);
    ADD_TEST(auto_takes_cuda_then_an_opencl_gpu_then_the_cpu, FULL_RUN);
    ADD_TEST(malformed_preference_is_refused, QUICK);
    ADD_TEST(absent_back_end_is_an_error_and_no_fall_back, FULL_RUN);
    ADD_TEST(options_win_over_variables, QUICK);
    ADD_TEST(variable_caps_the_instruction_set, QUICK);
    ADD_TEST(compile_takes_three_words_in_any_spelling, QUICK);
    ADD_TEST(prefer_takes_two_words_in_any_spelling, QUICK);
    ADD_TEST(overlong_path_of_nvrtc_is_refused, QUICK);
    ADD_TEST(fields_beyond_an_older_struct_are_not_read, QUICK);
    ADD_TEST(context_says_why_it_passed_over_the_others, QUICK);
    ADD_TEST(query_describes_the_device_without_opening_it, QUICK);
    ADD_TEST(the_size_of_a_pointer_is_no_size_of_options, QUICK);
    ADD_TEST(newer_options_pass_only_while_their_new_fields_are_zero, QUICK);
}

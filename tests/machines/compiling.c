/* nf_run on CUDA, for chains without a built-in kernel: when it compiles, and what may go wrong. */
#include "machines/unusual.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SLOW_MS = 200, NOBODY = 65534 };

/* Runs the chain in a context that waits for its kernel, and gives whether NVRTC was called. */
static bool compiles(void)
{
    const long before = machine.nvrtc.begun;
    call_site site = open_chain(&forward_chain);
    require(runs_compiled(&site));
    close_chain(&site);
    return machine.nvrtc.begun > before;
}

/* Leaves a compilation under way, until the machine lets it end. */
static call_site begin_compiling(void)
{
    call_site site = open_chain(&forward_chain);
    require(!runs_compiled(&site) && !runs_compiled(&site));
    WAIT_UNTIL(machine.nvrtc.begun == 1);
    return site;
}

static void run_on_thread(void *(*function)(void *), void *argument, size_t stack_bytes)
{
    pthread_attr_t attributes;
    pthread_t thread;
    require(
        !pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, stack_bytes) &&
        !pthread_create(&thread, &attributes, function, argument) && !pthread_join(thread, NULL));
}

/* When it compiles ----------------------------------------------------------------------------- */

MACHINE_TEST(by_default_the_interpreter_runs_until_the_kernel_is_there)
{
    add_gpu_with_nvrtc("");
    machine.nvrtc.is_held = true;
    call_site site = begin_compiling();
    require(!runs_compiled(&site));
    expect_explanation(&site, "interpreted: not compiled yet");
    machine.nvrtc.is_held = false;
    WAIT_UNTIL(runs_compiled(&site));
    expect_explanation(&site, ", compiled)");
    assert_int_equal(machine.nvrtc.begun, 1);
    close_chain(&site);
}

static void always_compiles_at_the_first_use(const void *c)
{
    add_gpu_with_nvrtc(" Always ");
    call_site site = open_chain(c);
    require(runs_compiled(&site));
    close_chain(&site);
}

MACHINE_TEST(never_opens_no_compiler)
{
    add_gpu_with_nvrtc("never");
    call_site site = open_chain(&forward_chain);
    assert_ok(trial_prepare(site.t));
    require(!runs_compiled(&site) && !runs_compiled(&site));
    expect_explanation(&site, "never");
    require(!machine.nvrtc.was_opened);
    close_chain(&site);
}

static void prepare_waits(const void *c)
{
    add_gpu_with_nvrtc("auto");
    machine.nvrtc.takes_ms = SLOW_MS;
    call_site site = open_chain(c);
    assert_ok(trial_prepare(site.t));
    require(runs_compiled(&site));
    close_chain(&site);
}

MACHINE_TEST(a_captured_call_waits)
{
    add_gpu_with_nvrtc("auto");
    machine.nvrtc.takes_ms = SLOW_MS;
    call_site site = begin_compiling();
    machine.capturing = true;
    require(runs_compiled(&site));
    machine.capturing = false;
    close_chain(&site);
}

MACHINE_TEST(loading_spares_another_threads_capture)
{
    add_gpu_with_nvrtc("auto");
    machine.another_thread_captures = true;
    call_site site = begin_compiling();
    WAIT_UNTIL(runs_compiled(&site));
    close_chain(&site);
    require(!compiles());
}

static void *compile_on_this_thread(void *unused)
{
    require(compiles() && !compiles());
    return unused;
}

MACHINE_TEST(a_thread_of_128_kib_can_wait_for_the_compiler)
{
    add_gpu_with_nvrtc("always");
    run_on_thread(compile_on_this_thread, NULL, IS_PLAIN_BUILD ? 128 << 10 : 512 << 10);
}

/* Every hundredth recurs, which is far more than the queue or the context has room for. */
MACHINE_TEST(a_million_distinct_chains_take_bounded_memory)
{
    enum { CHAINS = 1000000, STEPS = 7, MOST_BLOCKS = 5000, MOST_COMPILED = 4 };
    const nf_step choices[] = {nf_tanh(), nf_sigmoid(), nf_softsign(), nf_mish(),
                               nf_silu(), nf_gelu(),    nf_exp(),      nf_hardswish()};
    add_gpu_with_nvrtc("auto");
    setenv("NORMFUSE_CACHE_MIB", "0", 1);
    machine.nvrtc.is_held = true;
    nf_context *context = open_context("cuda");
    nf_tensor x;
    assert_ok(nf_tensor_alloc(context, NF_F32, 1, (int64_t[]){4096}, &x));
    const long blocks = live_host_blocks();
    for (size_t number = 0; number < (IS_PLAIN_BUILD ? CHAINS : CHAINS / 4); number++) {
        nf_step steps[STEPS];
        for (size_t i = 0, rest = number; i < STEPS; i++, rest /= COUNT(choices))
            steps[i] = choices[rest % COUNT(choices)];
        for (int run = 0; run < 1 + (number % 100 == 0); run++)
            assert_ok(nf_run(nf_default_stream(context), &x, steps, STEPS, &x));
    }
    require(live_host_blocks() <= blocks + MOST_BLOCKS);
    nf_context_destroy(context);
    require(machine.nvrtc.begun >= 1 && machine.nvrtc.begun <= MOST_COMPILED);
}

/* Without a compiler --------------------------------------------------------------------------- */

typedef struct bad_compiler {
    const char *name, *reason;
    bool is_missing, is_old, fails;
    const char *missing_symbol;
} bad_compiler;

static const bad_compiler bad_compilers[] = {
    {"missing", "NVRTC is missing", .is_missing = true},
    {"too_old_for_the_gpu", "NVRTC 12.8 can't compile for sm_90", .is_old = true},
    {"failing", "k(2): error: the fake's reason)", .fails = true},
    {"incomplete", "has no nvrtcGetCUBIN", .missing_symbol = "nvrtcGetCUBIN"},
};

static void the_interpreter_runs_and_explains(const void *row)
{
    const bad_compiler *bad = row;
    char path[PATH_BYTES];
    add_gpu_with_nvrtc("always");
    machine.nvrtc.installed = bad->is_missing ? NO_NVRTC : FAKE_NVRTC_12;
    machine.nvrtc.is_old = bad->is_old;
    machine.nvrtc.fails = bad->fails;
    machine.missing_symbol = bad->missing_symbol;
    call_site site = open_chain(&forward_chain);
    require(!runs_compiled(&site) && !runs_compiled(&site));
    expect_explanation(&site, bad->reason);
    assert_int_equal(machine.nvrtc.begun, bad->fails); /* it is not tried again */
    assert_int_equal(find_files("*", path), 0);
    close_chain(&site);
}

/* Every driver call and allocation fails in turn, with the kernel in the cache and without. */
static void a_fault_on_the_way_to_a_kernel_leaks_nothing(const void *fault)
{
    add_gpu_with_nvrtc("always");
    require(compiles()); /* the fake driver keeps what it has unpacked */
    machine.fault = *(const fault_kind *)fault;
    const long blocks = live_host_blocks();
    long interpreted = 0;
    for (int is_cached = 0; is_cached <= 1; is_cached++) {
        for (long turn = 1; turn == 1 || machine.failed; turn++) {
            char path[PATH_BYTES];
            if (!is_cached && find_files("*", path) > 0)
                require(unlink(path) == 0);
            call_site site = open_chain(&forward_chain);
            machine.failed = NULL;
            machine.launches = machine.compiled_launches = 0;
            machine.calls_until_fault = turn;
            const nf_status status = trial_call(site.t, NULL);
            machine.calls_until_fault = 0;
            require(status == NF_OK ? machine.launches > 0 : machine.failed != NULL);
            interpreted += status == NF_OK && machine.compiled_launches == 0;
            assert_ok(trial_call(site.t, NULL));
            close_chain(&site);
            if (any_live_object() || live_host_blocks() != blocks)
                report_failure("a leak when %s fails", machine.failed);
        }
    }
    require(interpreted > 0);
}

/* While a kernel compiles ---------------------------------------------------------------------- */

MACHINE_TEST(destroying_the_context_neither_waits_nor_leaks)
{
    char path[PATH_BYTES];
    add_gpu_with_nvrtc("never");
    call_site site = open_chain(&forward_chain);
    require(!runs_compiled(&site)); /* the fake driver keeps what it has unpacked */
    close_chain(&site);
    const long blocks = live_host_blocks();

    setenv("NORMFUSE_COMPILE", "auto", 1);
    machine.nvrtc.is_held = true;
    site = begin_compiling();
    close_chain(&site);
    machine.nvrtc.is_held = false;
    WAIT_UNTIL(live_host_blocks() == blocks);
    assert_int_equal(find_files("*.nfc", path), 1);
}

static void *begin_compiling_on_this_thread(void *site)
{
    *(call_site *)site = begin_compiling();
    return NULL;
}

/* The fake's exit handler aborts during a compilation. The main thread never calls the library. */
MACHINE_TEST(exit_lets_the_compilation_end)
{
    char path[PATH_BYTES];
    add_gpu_with_nvrtc("auto");
    machine.nvrtc.takes_ms = SLOW_MS;
    const pid_t child = fork_quietly();
    if (child == 0) {
        static call_site kept; /* so that a leak checker sees it */
        run_on_thread(begin_compiling_on_this_thread, &kept, 1 << 20);
        exit(test_has_failed());
    }
    expect_success_of(child);
    assert_int_equal(find_files("*.nfc", path), 1);
}

MACHINE_TEST(a_forked_child_can_destroy_the_context_and_exit)
{
    add_gpu_with_nvrtc("auto");
    machine.nvrtc.is_held = true;
    call_site site = begin_compiling();
    const pid_t child = fork_quietly();
    if (child == 0) {
        expect_error(trial_call(site.t, NULL), NF_ERROR_UNAVAILABLE, "fork");
        nf_context_destroy(site.t->context);
        if (!IS_PLAIN_BUILD) /* a leak checker would report what only the parent can free */
            _exit(test_has_failed());
        exit(test_has_failed());
    }
    expect_success_of(child);
    machine.nvrtc.is_held = false;
    WAIT_UNTIL(runs_compiled(&site));
    close_chain(&site);
}

#define FIND(library, name)                                                                        \
    __typeof__(name) *shared_##name = NULL;                                                        \
    *(void **)&shared_##name = dlsym(library, #name);                                              \
    require(shared_##name)

/* Off the main thread, which would keep the library loaded for its own exit handler. */
static void *compile_in_the_shared_library(void *unused)
{
    void *library = dlopen(SHARED_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    require(library);
    FIND(library, nf_context_create);
    FIND(library, nf_context_destroy);
    FIND(library, nf_tensor_alloc);
    FIND(library, nf_run);
    nf_context *context;
    nf_tensor x;
    const nf_context_options options = {.size = sizeof options, .backend = "cuda"};
    const nf_step steps[] = {nf_tanh(), nf_softsign(), nf_mish()};
    assert_ok(shared_nf_context_create(&options, &context));
    assert_ok(shared_nf_tensor_alloc(context, NF_F32, 1, (int64_t[]){4096}, &x));
    for (int i = 0; i < 2; i++)
        assert_ok(shared_nf_run(nf_default_stream(context), &x, steps, COUNT(steps), &x));
    WAIT_UNTIL(machine.nvrtc.begun == 1);
    shared_nf_context_destroy(context);
    require(dlclose(library) == 0);
    return unused;
}

MACHINE_TEST(dlclose_leaves_the_compilation_its_code)
{
    char path[PATH_BYTES];
    add_gpu_with_nvrtc("auto");
    /* The shared library's dlopen isn't wrapped. It finds the fakes because they are loaded. */
    require(dlopen(fake_cuda, RTLD_NOW));
    snprintf(path, sizeof path, "%.*s", (int)(strrchr(fake_nvrtc, '/') - fake_nvrtc), fake_nvrtc);
    setenv("NORMFUSE_NVRTC_PATH", path, 1);
    machine.nvrtc.is_held = true;
    run_on_thread(compile_in_the_shared_library, NULL, 1 << 20);
    machine.nvrtc.is_held = false;
    WAIT_UNTIL(find_files("*.nfc", path) == 1);
}

/* The cache ------------------------------------------------------------------------------------ */

/* Has another process compile the chain, and gives the entry's path. */
static void fill_cache(char path[PATH_BYTES])
{
    add_gpu_with_nvrtc("always");
    const pid_t child = fork_quietly();
    if (child == 0)
        _exit(!compiles() || test_has_failed());
    expect_success_of(child);
    assert_int_equal(find_files("*", path), 1);
}

MACHINE_TEST(a_second_process_runs_the_kernel_at_once_without_nvrtc)
{
    char path[PATH_BYTES];
    fill_cache(path);
    setenv("NORMFUSE_COMPILE", "auto", 1);
    require(!compiles() && !machine.nvrtc.was_opened);
}

MACHINE_TEST(an_entry_that_is_not_to_be_trusted_is_replaced)
{
    char path[PATH_BYTES], moved[PATH_BYTES];
    fill_cache(path);
    require(truncate(path, 100) == 0);
    require(compiles() && !compiles());
    require(chmod(path, S_IRUSR | S_IWUSR | S_IWOTH) == 0);
    require(compiles() && !compiles());
    snprintf(moved, sizeof moved, "%s/moved", scratch_folder());
    require(rename(path, moved) == 0 && symlink(moved, path) == 0);
    require(compiles() && !compiles());
    require(unlink(path) == 0 && mkfifo(path, S_IRUSR | S_IWUSR) == 0);
    require(compiles() && !compiles());
}

MACHINE_TEST(another_users_entry_or_folder_is_ignored)
{
    char path[PATH_BYTES];
    if (geteuid() != 0)
        skip_in_child("only root can give a file away");
    fill_cache(path);
    require(chown(path, NOBODY, NOBODY) == 0);
    require(compiles() && !compiles());
    require(chown(scratch_folder(), NOBODY, NOBODY) == 0);
    require(compiles());
    require(unlink(path) == 0 && compiles() && find_files("*", path) == 0);
}

/* Root may write anywhere, so it takes another user's identity once the fakes are loaded. */
MACHINE_TEST(a_read_only_cache_is_still_read)
{
    char path[PATH_BYTES];
    const bool is_root = geteuid() == 0;
    fill_cache(path);
    call_site cached = open_chain(&forward_chain), other = open_chain(&backward_chain);
    require(dlopen(fake_nvrtc, RTLD_NOW) && chmod(scratch_folder(), S_IRUSR | S_IXUSR) == 0);
    if (is_root)
        require(chown(path, NOBODY, NOBODY) == 0 && chown(scratch_folder(), NOBODY, NOBODY) == 0 &&
                seteuid(NOBODY) == 0);
    require(runs_compiled(&cached) && machine.nvrtc.begun == 0);
    require(runs_compiled(&other) && find_files("*", path) == 1);
    require((!is_root || seteuid(0) == 0) && chmod(scratch_folder(), S_IRWXU) == 0);
    close_chain(&cached);
    close_chain(&other);
}

MACHINE_TEST(eight_processes_may_compile_one_kernel_at_once)
{
    enum { PROCESSES = 8, ROUNDS = 20 };
    char path[PATH_BYTES];
    pid_t children[PROCESSES];
    add_gpu_with_nvrtc("always");
    for (int i = 0; i < PROCESSES; i++) {
        if ((children[i] = fork_quietly()) != 0)
            continue;
        for (int round = 0; round < ROUNDS; round++) {
            if (find_files("*.nfc", path) == 1)
                (void)unlink(path);
            compiles();
        }
        _exit(test_has_failed());
    }
    for (int i = 0; i < PROCESSES; i++)
        expect_success_of(children[i]);
    require(!compiles() && find_files("*", path) == 1);
}

void add_compiling_tests(void)
{
    ADD_MACHINE_TEST(by_default_the_interpreter_runs_until_the_kernel_is_there);
    ADD_MACHINE_TEST(never_opens_no_compiler);
    ADD_MACHINE_TEST(a_captured_call_waits);
    ADD_MACHINE_TEST(loading_spares_another_threads_capture);
    ADD_MACHINE_TEST(a_thread_of_128_kib_can_wait_for_the_compiler);
    ADD_MACHINE_TEST(a_million_distinct_chains_take_bounded_memory);
    ADD_MACHINE_TEST(destroying_the_context_neither_waits_nor_leaks);
    ADD_MACHINE_TEST(exit_lets_the_compilation_end);
    ADD_MACHINE_TEST(a_forked_child_can_destroy_the_context_and_exit);
    ADD_MACHINE_TEST(dlclose_leaves_the_compilation_its_code);
    ADD_MACHINE_TEST(a_second_process_runs_the_kernel_at_once_without_nvrtc);
    ADD_MACHINE_TEST(an_entry_that_is_not_to_be_trusted_is_replaced);
    ADD_MACHINE_TEST(another_users_entry_or_folder_is_ignored);
    ADD_MACHINE_TEST(a_read_only_cache_is_still_read);
    ADD_MACHINE_TEST(eight_processes_may_compile_one_kernel_at_once);
    ADD_MACHINE_ROW(always_compiles_at_the_first_use, "forward", &forward_chain);
    ADD_MACHINE_ROW(always_compiles_at_the_first_use, "backward", &backward_chain);
    ADD_MACHINE_ROW(prepare_waits, "forward", &forward_chain);
    ADD_MACHINE_ROW(prepare_waits, "backward", &backward_chain);
    static const fault_kind faults[] = {DRIVER_CALL_FAILS, ALLOCATION_FAILS};
    ADD_MACHINE_ROW(a_fault_on_the_way_to_a_kernel_leaks_nothing, "call", &faults[0]);
    ADD_MACHINE_ROW(a_fault_on_the_way_to_a_kernel_leaks_nothing, "allocation", &faults[1]);
    for (size_t i = 0; i < COUNT(bad_compilers); i++)
        ADD_MACHINE_ROW(the_interpreter_runs_and_explains, bad_compilers[i].name,
                        &bad_compilers[i]);
}

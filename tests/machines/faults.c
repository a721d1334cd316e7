/* Each call of the library, with each of the driver calls and allocations in it failing in turn. */
#include "core/runtime/message.h"
#include "machines/calls.h"
#include "machines/gpus.h"

#include <fnmatch.h>

/* What each call finds in the OpenCL cache on disk. */
typedef enum cache_state { NO_CACHE, COLD, WARM } cache_state;

typedef struct setup {
    const char *name, *backend;
    fault_kind fault;
    cache_state cache;
} setup;

static const setup setups[] = {
    {"cuda_call", "cuda", DRIVER_CALL_FAILS, NO_CACHE},
    {"cuda_lost", "cuda", DEVICE_IS_LOST, NO_CACHE},
    {"cuda_allocation", "cuda", ALLOCATION_FAILS, NO_CACHE},
    {"opencl_call", "opencl", DRIVER_CALL_FAILS, NO_CACHE},
    {"opencl_lost", "opencl", DEVICE_IS_LOST, NO_CACHE},
    {"opencl_allocation", "opencl", ALLOCATION_FAILS, NO_CACHE},
    {"cold_cache_call", "opencl", DRIVER_CALL_FAILS, COLD},
    {"cold_cache_allocation", "opencl", ALLOCATION_FAILS, COLD},
    {"warm_cache_call", "opencl", DRIVER_CALL_FAILS, WARM},
    {"warm_cache_allocation", "opencl", ALLOCATION_FAILS, WARM},
    {"cpu_allocation", "cpu", ALLOCATION_FAILS, NO_CACHE},
};

/* A kernel that fails to compile leaves the call to the interpreter; compiling.c sweeps those. */
static void build_machine(const setup *s)
{
    setenv("NORMFUSE_COMPILE", "never", 1);
    if (strcmp(s->backend, "cuda") == 0)
        add_cuda_gpu(NULL);
    if (strcmp(s->backend, "opencl") == 0)
        add_opencl_gpu(NULL)->version = "OpenCL 3.0 "; /* whose extensions are asked for */
    if (s->cache != NO_CACHE)
        machine.opencl_platform = "rusticl";
    machine.has_cublaslt = fake_cublaslt != NULL;
    machine.has_clblast = machine.has_opencl && s->cache == NO_CACHE;
    machine.fault = s->fault;
}

static void arm(long turn)
{
    machine.failed = NULL;
    machine.calls_until_fault = turn;
    nf_set_error("%s", "");
}

static void empty_the_cache(const setup *s)
{
    if (s->cache == NO_CACHE)
        return;
    remove_scratch_folder();
    setenv("NORMFUSE_CACHE_DIR", scratch_folder(), 1);
}

static bool failed_in(const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, machine.failed, 0) != 0)
        patterns++;
    return *patterns != NULL;
}

#define FAILED_IN(...) failed_in((const char *const[]){__VA_ARGS__, NULL})

/* Whether the failure need not fail the library's call. */
static bool may_go_unreported(const setup *s, bool closes_a_stream)
{
    /* There is nothing to do about a release that fails. */
    if (FAILED_IN("*Release*", "*Destroy*", "*Free*", "cuModuleUnload", "cuCtxPopCurrent_v2"))
        return true;
    /* There is another way: pushing the context, the built-in products, another platform, a blank
     * name, the interpreter in place of a built-in kernel, or the source in place of the cache. */
    return FAILED_IN("cuCtxGetCurrent", "cublasLt*", "CLBlast*", "clGetDevice*") ||
           (strcmp(s->backend, "cuda") == 0 && FAILED_IN("calloc")) ||
           (s->cache != NO_CACHE && FAILED_IN("malloc", "calloc", "realloc")) ||
           (s->cache == COLD && FAILED_IN("clGetProgramInfo")) ||
           (s->cache == WARM && FAILED_IN("clCreateProgramWithBinary", "clBuildProgram")) ||
           (closes_a_stream && FAILED_IN("cuStreamSynchronize", "clFinish"));
}

static bool gave_up_cublaslt(const setup *s, nf_context *context)
{
    return strcmp(s->backend, "cuda") == 0 && machine.has_cublaslt &&
           FAILED_IN("calloc", "cuCtxPushCurrent_v2") &&
           strcmp(nf_context_blas(context), "built-in") == 0;
}

/* Gives whether the call passed over a failure that only a release may pass over. */
static bool check_outcome(const setup *s, const library_call *call, const call_site *site,
                          const char *chain, nf_status status)
{
    /* Memory and kernels are found before anything is written. */
    if (call->runs_the_chain && status != NF_OK && machine.failed && machine.launches > 0 &&
        FAILED_IN("*[Aa]lloc*", "cuModule*", "cuFunc*", "clCreate*", "clBuild*", "clGetKernel*"))
        report_failure("%s of %s launches before %s fails", call->name, chain, machine.failed);

    const bool is_silent = status == NF_OK && machine.failed &&
                           !may_go_unreported(s, call->closes_a_stream) &&
                           !gave_up_cublaslt(s, site->t->context);
    const bool is_right = status == NF_OK
                              ? !is_silent || FAILED_IN("cuCtxPushCurrent_v2")
                              : machine.failed && status != NF_ERROR_INVALID &&
                                    status != NF_ERROR_UNSUPPORTED && nf_last_error()[0];
    if (!is_right)
        report_failure("%s of %s, when %s fails, gives %s: %s", call->name, chain,
                       machine.failed ? machine.failed : "nothing", nf_status_name(status),
                       nf_last_error());
    return is_silent;
}

/* Without its context, the driver's objects can't be released; they go when the context does. */
static void check_for_leaks(const char *call, long host_blocks)
{
    if (machine.failed && strcmp(machine.failed, "cuCtxPushCurrent_v2") == 0)
        forget_objects();
    if (any_live_object() || live_host_blocks() != host_blocks)
        report_failure("%s, when %s fails, leaks: %s", call, machine.failed,
                       any_live_object() ? any_live_object() : "host memory");
    require(!test_has_failed());
}

/* In a new context, so that the call has everything to load. Gives whether the fault was reached.
 */
static bool try_with_fault(const setup *s, const library_call *call, const test_case *c, long turn)
{
    const long host_blocks = live_host_blocks();
    arm(0);
    if (s->cache == COLD)
        empty_the_cache(s);
    nf_context *context = open_context(s->backend);
    call_site site = open_site(context, s->backend, c);
    arm(turn);
    machine.launches = 0;
    const nf_status status = call->make(&site);
    machine.calls_until_fault = 0;
    const bool was_releasing = check_outcome(s, call, &site, c->name, status);
    if (machine.failed && s->fault == DEVICE_IS_LOST) {
        expect_error(nf_stream_wait(site.t->stream), NF_ERROR_DEVICE, "failed");
        expect_error(trial_call(site.t, NULL), NF_ERROR_DEVICE, "failed");
    } else {
        assert_ok(call->make(&site));
    }
    close_site(&site);
    nf_context_destroy(context);
    if (was_releasing && !any_live_object() && !call->closes_a_stream)
        report_failure("%s of %s passes over a failure of %s", call->name, c->name, machine.failed);
    check_for_leaks(call->name, host_blocks);
    return machine.failed != NULL;
}

static void a_failing_call_reports_and_leaks_nothing(const void *row)
{
    const setup *s = row;
    build_machine(s);
    empty_the_cache(s);
    long faults = 0;
    for (size_t i = 0; i < library_call_count; i++) {
        const library_call *call = &library_calls[i];
        if (s->cache != NO_CACHE && !call->prepare)
            continue; /* all calls build their kernels alike */
        for (size_t route = 0; route < (call->runs_the_chain ? route_count : 1); route++) {
            if (strcmp(s->backend, "cpu") == 0 && !suits_the_cpu(&routes[route]))
                continue;
            if (s->cache == WARM)
                try_with_fault(s, call, &routes[route], 0);
            for (long turn = 1; try_with_fault(s, call, &routes[route], turn); turn++)
                faults++;
        }
    }
    require(faults > (long)library_call_count);
    require(machine.has_clblast == (machine.clblast_calls > 0));
}

static void a_fault_in_closing_leaks_nothing(const void *row)
{
    const setup *s = row;
    build_machine(s);
    for (long turn = 1; turn == 1 || machine.failed; turn++) {
        const long host_blocks = live_host_blocks();
        arm(0);
        nf_context *context = open_context(s->backend);
        for (size_t route = 0; route < route_count; route++) {
            call_site site = open_site(context, s->backend, &routes[route]);
            assert_ok(trial_prepare(site.t));
            close_site(&site);
        }
        nf_tensor left;
        assert_ok(nf_tensor_alloc(context, NF_F32, 0, NULL, &left));
        arm(turn);
        nf_context_destroy(context);
        check_for_leaks("closing", host_blocks);
    }
}

/* Starting the driver ---------------------------------------------------------------------------
 * That happens once, so each turn takes a process. */

typedef struct start {
    const setup *setup;
    long turn;
    bool was_reached;
} start;

static void start_with_fault(const void *row)
{
    start *shared = (start *)row;
    const setup *s = shared->setup;
    build_machine(s);
    empty_the_cache(s);
    const nf_backend gpu = machine.has_opencl ? NF_BACKEND_OPENCL : NF_BACKEND_CUDA;
    arm(shared->turn);
    nf_context *context = open_context("auto");
    machine.calls_until_fault = 0;
    shared->was_reached = machine.failed != NULL;
    const char *reason = nf_context_passed_over(context, gpu);
    if (reason ? !machine.failed || !strstr(reason, "failed")
               : machine.failed && !may_go_unreported(s, false))
        report_failure("when %s fails, the reason is: %s", machine.failed, reason);
    nf_context_destroy(context);
    if (machine.failed && strcmp(machine.failed, "cuCtxPushCurrent_v2") == 0)
        forget_objects();
}

static void auto_passes_over_a_gpu_that_fails_to_start(const void *row)
{
    build_machine(row); /* or skips */
    machine = (struct machine){0};
    start *shared = share_with_children(sizeof *shared);
    for (*shared = (start){row, 1, true}; shared->was_reached; shared->turn++)
        in_new_process(start_with_fault, shared);
    require(shared->turn > 10);
}

void add_faults_tests(void)
{
    for (const setup *s = setups; s < setups + COUNT(setups); s++) {
        ADD_MACHINE_ROW(a_failing_call_reports_and_leaks_nothing, s->name, s);
        if (s->fault == ALLOCATION_FAILS || s->cache == WARM)
            continue;
        if (s->cache == NO_CACHE)
            ADD_MACHINE_ROW(a_fault_in_closing_leaks_nothing, s->name, s);
        ADD_MACHINE_ROW(auto_passes_over_a_gpu_that_fails_to_start, s->name, s);
    }
}

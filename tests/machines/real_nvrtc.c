/* The machine's own NVRTC, under the fake driver, which reads the cubins that it makes. */
#include "machines/unusual.h"

#include "core/runtime/context.h"

#include <unistd.h>

#ifdef NF_HAVE_CUDA
#include "backend_cuda/device.h"
#endif

/* The build may lack code for this capability, so only the compiler and its keys are told of it. */
static call_site open_for(const test_case *c, int capability)
{
    call_site site = open_chain(c);
#ifdef NF_HAVE_CUDA
    nf_cuda_device *device = (nf_cuda_device *)site.t->context->device;
    device->compiler.architecture = capability;
    if (capability < NF_CUDA_RING_CAPABILITY)
        device->gpu.ring_unit_bytes = device->gpu.ring_block_bytes = 0;
#else
    (void)capability;
#endif
    return site;
}

/* A child asks, so that this process has yet to open NVRTC. */
static void add_real_nvrtc(const char *compile, int capability)
{
    char *text = share_with_children(PATH_BYTES);
    add_cuda_gpu(NULL);
    machine.nvrtc.installed = REAL_NVRTC;
    setenv("NORMFUSE_COMPILE", compile, 1);
    const pid_t child = fork_quietly();
    if (child == 0) {
        const nf_context *context = open_for(&forward_chain, capability).t->context;
        context->table->describe_compiler(context->device, &(nf_text){text, PATH_BYTES, 0});
        _exit(test_has_failed());
    }
    expect_success_of(child);
    if (strncmp(text, "none", strlen("none")) == 0)
        skip_in_child(text);
}

static void compiles_both_directions_for(const void *row)
{
    const int capability = ((const cuda_gpu *)row)->capability;
    const test_case *const chains[] = {&forward_chain, &backward_chain};
    add_real_nvrtc("always", capability);
    for (size_t i = 0; i < COUNT(chains); i++) {
        call_site site = open_for(chains[i], capability);
        expect_explanation(&site, ", compiled)");
        require(runs_compiled(&site));
        close_chain(&site);
    }
}

/* The delays fall while NVRTC is being opened, and in its front end and back end. */
MACHINE_TEST(a_process_and_its_child_may_exit_during_the_first_compilation)
{
    static const int delays_ms[] = {0, 10, 40, 150, 400};
    add_real_nvrtc("auto", cuda_gpus[0].capability);
    if (!IS_PLAIN_BUILD)
        skip_in_child("a leak checker would report the context that is left open");
    for (size_t i = 0; i < COUNT(delays_ms); i++) {
        const pid_t process = fork_quietly();
        if (process == 0) {
            call_site site = open_chain(&forward_chain);
            require(!runs_compiled(&site) && !runs_compiled(&site));
            usleep(1000 * delays_ms[i]);
            const pid_t child = fork_quietly();
            if (child != 0)
                expect_success_of(child);
            exit(test_has_failed());
        }
        expect_success_of(process);
    }
}

void add_real_nvrtc_tests(void)
{
    for (size_t i = 0; i < cuda_gpu_count; i++) {
        if (strncmp(cuda_gpus[i].name, "sm_", strlen("sm_")) == 0)
            ADD_MACHINE_ROW(compiles_both_directions_for, cuda_gpus[i].name, &cuda_gpus[i]);
    }
    ADD_MACHINE_TEST(a_process_and_its_child_may_exit_during_the_first_compilation);
}

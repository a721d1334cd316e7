/* The tests on imaginary machines. The arguments are filters, as normfuse-test's are. */
#include "machines/machine.h"

static void add_groups(void)
{
    MACHINE_GROUPS(ADD_GROUP)
}

int main(int argc, char **argv)
{
    static const char *const settings[] = {
        "NORMFUSE_BACKEND", "NORMFUSE_BLAS",       "NORMFUSE_PIPES",     "NORMFUSE_PREFER",
        "NORMFUSE_COMPILE", "NORMFUSE_NVRTC_PATH", "NORMFUSE_CACHE_MIB", "OMP_NUM_THREADS"};
    for (size_t i = 0; i < COUNT(settings); i++)
        unsetenv(settings[i]);
    setenv("NORMFUSE_CACHE_DIR", "", 1);
    const selection chosen = {.tier = FULL_RUN, .filter_count = argc - 1, .filters = argv + 1};
    return run_suite(&chosen, add_groups);
}

/* The cache of OpenCL binaries on disk. faults.c fails each driver call and allocation in it. */
#include "machines/calls.h"
#include "machines/gpus.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void add_gpu_with_a_slow_cache(void)
{
    add_opencl_gpu(NULL);
    machine.opencl_platform = "rusticl";
    setenv("NORMFUSE_CACHE_DIR", scratch_folder(), 1);
    setenv("NORMFUSE_COMPILE", "never", 1); /* so that a call builds only its interpreter */
}

/* Runs a chain of one kernel in a new context, and gives whether its source was compiled. */
static bool compiles(void)
{
    const long before = machine.compilations;
    nf_context *context = open_context("opencl");
    call_site site = open_site(context, "opencl", &routes[0]);
    assert_ok(trial_call(site.t, NULL));
    close_site(&site);
    nf_context_destroy(context);
    return machine.compilations > before;
}

static void expect_one_rebuild(void)
{
    require(compiles());
    require(!compiles());
}

MACHINE_TEST(an_entry_that_is_cut_short_or_damaged_anywhere_is_rebuilt)
{
    add_gpu_with_a_slow_cache();
    expect_one_rebuild();
    char path[PATH_BYTES];
    struct stat whole;
    require(find_files("*", path) == 1 && stat(path, &whole) == 0);
    for (off_t at = 0; at < whole.st_size; at++) {
        require(truncate(path, at) == 0);
        expect_one_rebuild();

        FILE *file = fopen(path, "r+");
        require(file && fseek(file, at, SEEK_SET) == 0);
        const int byte = fgetc(file);
        require(fseek(file, at, SEEK_SET) == 0 && fputc(byte ^ 1, file) >= 0 && fclose(file) == 0);
        expect_one_rebuild();
    }
}

MACHINE_TEST(an_update_of_the_driver_rebuilds)
{
    add_gpu_with_a_slow_cache();
    expect_one_rebuild();
    machine.driver_version++;
    expect_one_rebuild();

    /* One that keeps its version, and refuses the old binary. */
    machine.binary_format++;
    expect_one_rebuild();
}

MACHINE_TEST(eight_processes_may_start_at_once)
{
    enum { PROCESSES = 8, ROUNDS = 50 };
    add_gpu_with_a_slow_cache();
    for (int i = 0; i < PROCESSES; i++) {
        if (fork() != 0)
            continue;
        /* They race to write two entries. The fake checks each binary that it is given. */
        for (int round = 0; round < ROUNDS; round++) {
            machine.driver_version = (i + round / 2) % 2;
            compiles();
        }
        _exit(test_has_failed());
    }
    for (int i = 0, status; i < PROCESSES; i++)
        require(wait(&status) > 0 && status == 0);
    machine.driver_version = 2;
    expect_one_rebuild();
    char path[PATH_BYTES];
    assert_int_equal(find_files("*", path), 3);
}

MACHINE_TEST(the_cache_has_the_usual_place_and_may_be_off_or_unwritable)
{
    char path[PATH_BYTES];
    add_gpu_with_a_slow_cache();
    setenv("HOME", scratch_folder(), 1);
    unsetenv("XDG_CACHE_HOME");
    static const char *const nowhere[] = {"", "/dev/null/cache"};
    for (size_t i = 0; i < COUNT(nowhere); i++) {
        setenv("NORMFUSE_CACHE_DIR", nowhere[i], 1);
        require(compiles());
        require(compiles());
    }
    unsetenv("NORMFUSE_CACHE_DIR");
    require(compiles() && find_files(".cache/normfuse/*", path) == 1);
    setenv("XDG_CACHE_HOME", scratch_folder(), 1);
    require(compiles() && find_files("normfuse/*", path) == 1);
}

MACHINE_TEST(other_drivers_keep_to_their_own_cache)
{
    char path[PATH_BYTES];
    add_gpu_with_a_slow_cache();
    machine.opencl_platform = NULL;
    require(compiles() && find_files("*", path) == 0);
}

/* The disk fills up in the entry's head or in its binary, and then a folder has the entry's name.
 */
MACHINE_TEST(an_entry_that_cannot_be_written_leaves_no_file)
{
    char path[PATH_BYTES];
    struct rlimit usual;
    add_gpu_with_a_slow_cache();
    require(getrlimit(RLIMIT_FSIZE, &usual) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    for (rlim_t room = 0; room <= 48; room += 16) {
        require(setrlimit(RLIMIT_FSIZE, &(struct rlimit){room, usual.rlim_max}) == 0);
        const bool compiled = compiles();
        require(setrlimit(RLIMIT_FSIZE, &usual) == 0);
        require(compiled && find_files("*", path) == 0);
    }
    expect_one_rebuild();
    require(find_files("*", path) == 1 && unlink(path) == 0 && mkdir(path, S_IRWXU) == 0);
    require(compiles() && find_files("*", path) == 1);
}

void add_cache_tests(void)
{
    ADD_MACHINE_TEST(an_entry_that_is_cut_short_or_damaged_anywhere_is_rebuilt);
    ADD_MACHINE_TEST(an_update_of_the_driver_rebuilds);
    ADD_MACHINE_TEST(eight_processes_may_start_at_once);
    ADD_MACHINE_TEST(the_cache_has_the_usual_place_and_may_be_off_or_unwritable);
    ADD_MACHINE_TEST(other_drivers_keep_to_their_own_cache);
    ADD_MACHINE_TEST(an_entry_that_cannot_be_written_leaves_no_file);
}

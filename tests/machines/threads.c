/* How many threads the CPU takes in a container, and beside other users of OpenMP. These stay in
 * the test's own process, since the library gives a forked one a single thread. */
#include "backend_cpu/threads.h"
#include "backend_cpu/crowding.h"
#include "machines/calls.h"

#include <dirent.h>
#include <dlfcn.h>
#include <sched.h>
#include <sys/stat.h>

static int default_threads(void)
{
    nf_device_info info = {.size = sizeof info};
    assert_ok(nf_device_query(NF_BACKEND_CPU, 0, &info));
    return info.compute_units;
}

static void need_openmp(void)
{
    if (nf_cpu_max_threads() == 1)
        end_skipped("the build has no OpenMP");
}

/* Containers ----------------------------------------------------------------------------------- */

typedef struct container {
    const char *name;
    int threads;
    const char *files[5][2]; /* each a path and its text */
} container;

enum { CPUS = 16 };

#define GROUPS "/proc/self/cgroup"
#define V2 "/sys/fs/cgroup"
#define V1 "/sys/fs/cgroup/cpu"

/* clang-format off */
static const container containers[] = {
    {"no_cgroups", CPUS, {{NULL}}},
    {"no_quota", CPUS, {{GROUPS, "0::/\n"}, {V2 "/cpu.max", "max 100000\n"}}},
    {"quota", 3, {{GROUPS, "0::/\n"}, {V2 "/cpu.max", "300000 100000\n"}}},
    {"fraction_rounds_up", 2, {{GROUPS, "0::/\n"}, {V2 "/cpu.max", "60000 50000\n"}}},
    {"less_than_one_cpu", 1, {{GROUPS, "0::/\n"}, {V2 "/cpu.max", "1000 100000\n"}}},
    {"quota_above_the_mask", CPUS, {{GROUPS, "0::/\n"}, {V2 "/cpu.max", "9900000 100000\n"}}},
    {"quota_of_an_ancestor", 4, {{GROUPS, "0::/pod/job\n"}, {V2 "/pod/cpu.max", "400000 100000\n"},
                                 {V2 "/pod/job/cpu.max", "800000 100000\n"}}},
    {"mount_shows_only_the_own_group", 5, {{GROUPS, "0::/docker/f00\n"}, {V2 "/cpu.max", "500000 100000\n"}}},
    {"version_1", 6, {{GROUPS, "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/\n"},
                      {V1 "/job/cpu.cfs_quota_us", "600000\n"}, {V1 "/job/cpu.cfs_period_us", "100000\n"},
                      {V1 "/other/cpu.cfs_quota_us", "1\n"}, {V1 "/other/cpu.cfs_period_us", "1\n"}}},
    {"version_1_without_a_quota", CPUS, {{GROUPS, "4:cpu:/\n"}, {V1 "/cpu.cfs_quota_us", "-1\n"},
                                         {V1 "/cpu.cfs_period_us", "100000\n"}}},
    {"files_that_make_no_sense", CPUS, {{GROUPS, "nonsense\n:\n0::/\n"}, {V2 "/cpu.max", "7 0\n"}}},
};
/* clang-format on */

static void write_file(const char *root, const char *const file[2])
{
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s%s", root, file[0]);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
    FILE *stream = fopen(path, "w");
    require(stream && fputs(file[1], stream) >= 0 && fclose(stream) == 0);
}

static void threads_follow_the_quota(const void *row)
{
    const container *c = row;
    need_openmp();
    const char *root = scratch_folder();
    for (size_t i = 0; i < COUNT(c->files) && c->files[i][0]; i++)
        write_file(root, c->files[i]);
    machine = (struct machine){.file_root = root, .cpus = CPUS};
    const int threads = default_threads();
    setenv("OMP_NUM_THREADS", "7,2", 1);
    const int stated = default_threads();
    unsetenv("OMP_NUM_THREADS");
    machine = (struct machine){0};
    remove_scratch_folder();
    assert_int_equal(threads, c->threads);
    assert_int_equal(stated, 7);
}

static void threads_follow_the_affinity_mask(void)
{
    cpu_set_t all, one;
    need_openmp();
    require(sched_getaffinity(0, sizeof all, &all) == 0);
    if (default_threads() == 1)
        end_skipped("this process has only one CPU");
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    require(sched_setaffinity(0, sizeof one, &one) == 0);
    const int threads = default_threads();
    require(sched_setaffinity(0, sizeof all, &all) == 0);
    assert_int_equal(threads, 1);
}

/* Other users of OpenMP ------------------------------------------------------------------------ */

static const test_case threaded = {.x = {SHAPE(48, 8192)}, CHAIN(LAYER_NORM(LAST))};

static int count_threads(void)
{
    DIR *tasks = opendir("/proc/self/task");
    require(tasks);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(tasks));)
        count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void run_on_threads(void *count)
{
    trial *t = trial_plan(&threaded);
    const nf_stream_options options = {.size = sizeof options, .cpu_threads = *(int *)count};
    if (nf_stream_create(t->context, &options, &t->stream) != NF_OK)
        report_failure("creating a stream: %s", nf_last_error());
    trial_fill(t);
    trial_predict(t);
    if (trial_load(t))
        trial_run(t);
    nf_stream_destroy(t->stream);
    trial_close(t);
}

/* One of the two runtimes is the library's own, in which a nested team has a single thread. Both
 * have this entry, which is what gcc makes of a parallel region. */
static void calls_work_inside_and_beside_a_team_of(const void *file)
{
    need_openmp();
    void *runtime = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!runtime)
        end_skipped("that OpenMP runtime is not installed");
    void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
    require((*(void **)&parallel = dlsym(runtime, "GOMP_parallel")));
    target.context = open_context("cpu");
    int wanted = 3;
    parallel(run_on_threads, &wanted, 2, 0);

    /* Runtimes keep their threads, so only a team larger than all so far shows. */
    const int before = count_threads();
    wanted = before + 2;
    run_on_threads(&wanted);
    require(count_threads() >= wanted);
    nf_context_destroy(target.context);
}

/* Crowded cores -------------------------------------------------------------------------------- */

enum { JOBS = 200000 };
static const double alone = 10e-6;

/* Gives the mean time of a job on an imaginary clock, over that of one thread. A team takes `usual`
 * seconds, and `late` in one job of `period`. */
static double time_on_imaginary_cores(nf_cpu_crowding *crowding, double *now, double usual,
                                      double late, int period)
{
    const double start = *now;
    for (int job = 0; job < JOBS; job++) {
        const bool is_paused = nf_cpu_is_paused(crowding, *now);
        const double seconds = is_paused ? alone : job % period ? usual : late;
        *now += seconds;
        if (!is_paused && nf_cpu_times_team(crowding))
            nf_cpu_judge_team(crowding, seconds, alone, *now);
    }
    return (*now - start) / (JOBS * alone);
}

static void teams_pause_only_while_they_lose(void)
{
    nf_cpu_crowding crowding = {0};
    double now = 1;
    require(time_on_imaginary_cores(&crowding, &now, alone / 2, 1e-3, JOBS) < 0.51);
    require(time_on_imaginary_cores(&crowding, &now, 7 * alone, 7 * alone, 1) < 1.1);
    require(time_on_imaginary_cores(&crowding, &now, alone / 2, 4e-3, 101) < 1.2);
    time_on_imaginary_cores(&crowding, &now, alone / 2, alone / 2, 1);
    require(time_on_imaginary_cores(&crowding, &now, alone / 2, 3 * alone, 101) < 0.55);
}

void add_threads_tests(void)
{
    static const char *const runtimes[] = {"libgomp.so.1", "libomp.so.5"};
    for (size_t i = 0; i < COUNT(containers); i++)
        add_row_test("threads_follow_the_quota", containers[i].name, threads_follow_the_quota,
                     &containers[i], QUICK);
    ADD_TEST(threads_follow_the_affinity_mask, QUICK);
    ADD_TEST(teams_pause_only_while_they_lose, QUICK);
    for (size_t i = 0; i < COUNT(runtimes); i++)
        add_row_test("calls_work_inside_and_beside_a_team_of", runtimes[i],
                     calls_work_inside_and_beside_a_team_of, runtimes[i], QUICK);
}

/* Reads the command line, opens the target and runs the suite on it. */
#include "harness/compiled.h"
#include "harness/routes.h"

#include <getopt.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

/* The same on every machine, and uneven, so that the CPU splits two or four long groups. */
enum { CPU_THREADS = 3 };

static const char usage[] =
    "usage: normfuse-test TARGET [OPTION...] [FILTER...]\n"
    "\n"
    "TARGET is cuda, opencl or cpu, with an optional device index (cuda:1), or a CPU level:\n"
    "cpu:avx512, cpu:avx2, cpu:neon, cpu:portable. An absent target exits with 77.\n"
    "A FILTER keeps the tests whose group/name holds it (* is a wildcard); ^FILTER drops them.\n"
    "Failures go to stderr and progress to stdout.\n"
    "\n"
    "  --quick      a subset that still reaches every kernel, for sanitizers and emulators\n"
    "  --large      only the tests beyond 2^31 elements\n"
    "  --no-guards  allocate tensors without guard bytes, so that a sanitizer sees stray reads\n"
    "  --onnx DIR   the folder of ONNX cases\n"
    "  --seed N     the first random chain\n"
    "  --count N    how many random chains, or calls in threads/\n"
    "  --list       print the tests' names\n";

static bool parse_number(const char *text, int64_t *number)
{
    char *end;
    *number = strtoll(text, &end, 10);
    return end != text && *end == '\0' && *number >= 0;
}

static bool parse_options(int argc, char **argv, selection *chosen)
{
    static const struct option options[] = {
        {"quick", no_argument, NULL, 'q'},      {"large", no_argument, NULL, 'L'},
        {"no-guards", no_argument, NULL, 'g'},  {"onnx", required_argument, NULL, 'o'},
        {"seed", required_argument, NULL, 's'}, {"count", required_argument, NULL, 'c'},
        {"list", no_argument, NULL, 'l'},       {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        int64_t number = 0;
        if (option == 'q' || option == 'L')
            chosen->tier = option == 'q' ? QUICK : LARGE;
        else if (option == 'g')
            target.no_guards = true;
        else if (option == 'l')
            chosen->list_only = true;
        else if (option == 'o')
            target.onnx_folder = optarg;
        else if (option == 's' && parse_number(optarg, &number))
            target.seed = (uint64_t)number;
        else if (option == 'c' && parse_number(optarg, &number) && number > 0)
            target.random_count = number;
        else
            return false;
    }
    target.quick = chosen->tier == QUICK;
    chosen->filters = argv + optind + 1;
    chosen->filter_count = argc - optind - 1;
    return optind < argc;
}

static int open_target(const char *name)
{
    bool is_level = strncmp(name, "cpu:", 4) == 0 && name[4] > '9';
    target.options = (nf_context_options){.size = sizeof target.options,
                                          .backend = is_level ? "cpu" : name,
                                          .cpu_isa = is_level ? name + 4 : NULL,
                                          .cpu_threads = CPU_THREADS};
    target.device.size = sizeof target.device;
    nf_status status = nf_context_create(&target.options, &target.context);
    if (status == NF_OK)
        status = nf_context_device(target.context, &target.device);
    if (status != NF_OK) {
        fprintf(stderr, "%s: %s\n", name, nf_last_error());
        return status == NF_ERROR_UNAVAILABLE ? EXIT_SKIPPED : EXIT_FAILURE;
    }
    /* The option is only a cap, and a lower level must not pass in this one's name. */
    if (is_level && strcmp(target.device.features, name + 4) != 0) {
        fprintf(stderr, "%s: this CPU and build offer only %s\n", name, target.device.features);
        return EXIT_SKIPPED;
    }
    target.stream = nf_default_stream(target.context);
    fprintf(stderr, "%s: %s (%s)\n", name, target.device.name, target.device.features);
    return EXIT_SUCCESS;
}

static void add_groups(void)
{
    TEST_GROUPS(ADD_GROUP)
}

int main(int argc, char **argv)
{
    selection chosen = {.tier = FULL_RUN};
    if (argc == 2 && strcmp(argv[1], "--help") == 0) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    if (!parse_options(argc, argv, &chosen)) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
#ifdef __GLIBC__
    /* Reusing freed arrays avoids page faults, which would take a third of the time. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
    /* OpenBLAS is passed over unless it has one thread, or as many as the stream. */
    if (!getenv("OPENBLAS_NUM_THREADS"))
        set_variable("OPENBLAS_NUM_THREADS", "1");
    /* Nearly every case has a key of its own. The tests of compiled kernels ask for them. */
    if (!getenv("NORMFUSE_COMPILE"))
        set_variable("NORMFUSE_COMPILE", "never");
    int status = open_target(argv[optind]);
    if (status == EXIT_SUCCESS)
        status = run_suite(&chosen, add_groups);
    close_routes();
    close_compiling_contexts();
    nf_context_destroy(target.context);
    return status;
}

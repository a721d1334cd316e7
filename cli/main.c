/* The normfuse command: reads the command line and starts a subcommand. */
#include "command.h"
#include "sweep.h"

#include "core/runtime/message.h"

#include <stdarg.h>
#include <string.h>

enum { DEFAULT_REPEATS = 21, MAX_REPEATS = 100000, MAX_THREADS = 1024 };

static const char help[] =
    "Usage: normfuse info [--json] [--backend NAME]\n"
    "       normfuse bench [OPTION...] [NAME...]\n"
    "       normfuse --help | --version\n"
    "\n"
    "info   Shows each back end, its devices or why it is unavailable, and the choice.\n"
    "bench  Checks and times the named workloads, or the table that suits the device,\n"
    "       beside a plain copy of the same bytes.\n"
    "\n"
    "Options:\n"
    "  --json          write JSON instead of text\n"
    "  --backend NAME  auto, cuda, opencl or cpu, a device (cuda:1) or an order (opencl,cpu);\n"
    "                  wins over NORMFUSE_BACKEND\n"
    "Options of bench:\n"
    "  --list          describe the workloads and run nothing\n"
    "  --sweep SERIES  look for cliffs over lengths, batches, channels, chains or all\n"
    "  --small-calls   measure what a small call costs the host\n"
    "  --dtype TYPE    f32, f16 or bf16 instead of each workload's own\n"
    "  --repeats N     timings behind each median (default 21)\n"
    "  --threads N     threads of the CPU back end\n"
    "  --explain       show the kernels under each result\n"
    "  --no-check      skip the comparison with the float64 reference\n"
    "  --save-inputs FOLDER\n"
    "                  write each workload's inputs there, for other libraries to read\n"
    "\n"
    "The exit status is 0 for success, 1 for a failure and 2 for a bad command line.\n";

static bool NF_PRINTF(1) refuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("normfuse: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return false;
}

/* Whether argument *at is the option `name`, as "name value" or "name=value". */
static bool takes_value(char **argv, int *at, const char *name, const char **value)
{
    const size_t length = strlen(name);
    const char *argument = argv[*at];
    if (strncmp(argument, name, length) != 0 || (argument[length] && argument[length] != '='))
        return false;
    if (argument[length])
        *value = argument + length + 1;
    else
        *value = argv[*at + 1] ? argv[++*at] : "";
    return true;
}

static bool parse_count(const char *name, const char *text, int most, int *count)
{
    char *end;
    const long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > most)
        return refuse("%s needs a whole number from 1 to %d, not '%s'", name, most, text);
    *count = (int)value;
    return true;
}

static bool parse_dtype(const char *text, nf_dtype *dtype)
{
    for (*dtype = NF_F32; *dtype <= NF_BF16; ++*dtype)
        if (strcmp(text, dtype_name(*dtype)) == 0)
            return true;
    return refuse("--dtype needs f32, f16 or bf16, not '%s'", text);
}

static bool parse_sweep(const char *text, unsigned *series)
{
    *series |= sweep_find(text);
    return sweep_find(text) ||
           refuse("--sweep needs lengths, batches, channels, chains or all, not '%s'", text);
}

static bool parse_bench_argument(char **argv, int *at, command_options *options)
{
    const char *argument = argv[*at], *value;
    if (takes_value(argv, at, "--dtype", &value))
        return parse_dtype(value, &options->dtype);
    if (takes_value(argv, at, "--sweep", &value))
        return parse_sweep(value, &options->sweep);
    if (takes_value(argv, at, "--repeats", &value))
        return parse_count("--repeats", value, MAX_REPEATS, &options->repeats);
    if (takes_value(argv, at, "--threads", &value))
        return parse_count("--threads", value, MAX_THREADS, &options->threads);
    if (takes_value(argv, at, "--save-inputs", &options->inputs))
        return options->inputs[0] || refuse("--save-inputs needs a folder");

    if (strcmp(argument, "--list") == 0)
        options->list = true;
    else if (strcmp(argument, "--small-calls") == 0)
        options->small_calls = true;
    else if (strcmp(argument, "--explain") == 0)
        options->explain = true;
    else if (strcmp(argument, "--no-check") == 0)
        options->skip_check = true;
    else if (argument[0] == '-')
        return refuse("unknown option '%s' for bench; see 'normfuse --help'", argument);
    else if (workload_find(argument))
        options->rows[options->row_count++] = workload_find(argument);
    else
        return refuse("unknown workload '%s'; see 'normfuse bench --list'", argument);
    return true;
}

static bool parse_arguments(char **argv, bool is_bench, command_options *options)
{
    for (int at = 0; argv[at]; at++) {
        if (strcmp(argv[at], "--json") == 0) {
            options->json = true;
        } else if (takes_value(argv, &at, "--backend", &options->backend)) {
            if (!options->backend[0])
                return refuse("--backend needs a name, such as cuda, opencl or cpu");
        } else if (!is_bench) {
            return refuse("unknown argument '%s' for info; see 'normfuse --help'", argv[at]);
        } else if (!parse_bench_argument(argv, &at, options)) {
            return false;
        }
    }
    if ((options->list || options->row_count) + (options->sweep != 0) + options->small_calls > 1)
        return refuse("--sweep and --small-calls go with no workload, nor --list, nor each other");
    return true;
}

static int dispatch(int argc, char **argv, command_options *options)
{
    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    for (int at = 1; at < argc; at++) {
        if (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0) {
            fputs(help, stdout);
            return EXIT_SUCCESS;
        }
        if (strcmp(argv[at], "--version") == 0) {
            printf("normfuse %s\n", nf_version());
            return EXIT_SUCCESS;
        }
    }
    const bool is_bench = strcmp(argv[1], "bench") == 0;
    if (!is_bench && strcmp(argv[1], "info") != 0) {
        refuse("unknown %s '%s'; see 'normfuse --help'", argv[1][0] == '-' ? "option" : "command",
               argv[1]);
        return EXIT_USAGE;
    }
    if (!parse_arguments(argv + 2, is_bench, options))
        return EXIT_USAGE;
    if (!is_bench)
        return command_info(options);
    if (options->small_calls)
        return command_small_calls(options);
    return options->list ? command_list(options) : command_bench(options);
}

int main(int argc, char **argv)
{
    command_options options = {.repeats = DEFAULT_REPEATS};
    options.rows = calloc((size_t)argc + 1, sizeof(const workload *));
    if (!options.rows) {
        refuse("out of memory");
        return EXIT_FAILURE;
    }
    const int status = dispatch(argc, argv, &options);
    free(options.rows);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        refuse("cannot write to standard output");
        return EXIT_FAILURE;
    }
    return status;
}

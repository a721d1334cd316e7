/* The normfuse command. */
#include "command.h"

static const char help[] =
    "Usage: normfuse info [--json] [--backend NAME]\n"
    "       normfuse bench   [OPTION...] --shape SHAPE --chain STEPS\n"
    "       normfuse bench   [OPTION...] [WORKLOAD...]\n"
    "       normfuse explain [OPTION...] --shape SHAPE --chain STEPS\n"
    "       normfuse explain [OPTION...] WORKLOAD...\n"
    "       normfuse steps\n"
    "       normfuse cache [--clear]\n"
    "       normfuse --help | --version\n"
    "\n"
    "info     Shows each back end, its devices or why it is unavailable, and the choice.\n"
    "bench    Checks and times your chain, the named workloads, or the table that suits\n"
    "         the device, beside a plain copy of the same bytes.\n"
    "explain  Shows a chain's tensors, and the passes and kernels that run it.\n"
    "steps    Lists the steps that a chain can have, with their arguments.\n"
    "cache    Shows the cache of compiled GPU kernels, or with --clear empties it.\n"
    "\n"
    "Example:\n"
    "  normfuse bench --shape 16384x4096 --dtype bf16 --chain \"add, store, rms_norm, quantize\"\n"
    "\n"
    "Options of info, bench and explain:\n"
    "  --json           write JSON instead of text\n"
    "  --backend NAME   auto, cuda, opencl or cpu, a device (cuda:1) or an order (opencl,cpu);\n"
    "                   wins over NORMFUSE_BACKEND\n"
    "Options of bench and explain:\n"
    "  --shape SHAPE    of your chain's input\n"
    "  --chain STEPS    its steps, parted by commas\n"
    "  --channels-last  lay its tensors out with axis 1 innermost\n"
    "  --backward       take its gradients instead\n"
    "  --dtype TYPE     f32, f16 or bf16; by default f32, or a workload's own\n"
    "  --threads N      threads of the CPU back end\n"
    "Options of bench:\n"
    "  --list           describe the workloads and run nothing\n"
    "  --sweep SERIES   time a series of lengths, batches, channels, chains or all\n"
    "  --small-calls    measure what a small call costs the host\n"
    "  --repeats N      timings behind each median (default 21)\n"
    "  --explain        show the kernels under each result\n"
    "  --no-check       skip the comparison with the float64 reference\n"
    "  --save-inputs FOLDER\n"
    "                   write each workload's inputs there, for other libraries to read\n"
    "\n"
    "The exit status is 0 for success, 1 for a failure and 2 for a bad command line.\n";

static int dispatch(const command_options *options)
{
    switch (options->command) {
    case COMMAND_INFO:
        return command_info(options);
    case COMMAND_BENCH:
        if (options->small_calls)
            return command_small_calls(options);
        return options->list ? command_list(options) : command_bench(options);
    case COMMAND_EXPLAIN:
        return command_explain(options);
    case COMMAND_STEPS:
        return command_steps();
    case COMMAND_CACHE:
        return command_cache(options);
    case COMMAND_VERSION:
        printf("normfuse %s\n", nf_version());
        return EXIT_SUCCESS;
    default:
        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
}

int main(int argc, char **argv)
{
    static command_options options;
    int status = EXIT_USAGE;
    if (argc < 2)
        fputs(help, stderr);
    else if (parse_options(argc, argv, &options) != NF_OK)
        fprintf(stderr, "normfuse: %s\n", nf_last_error());
    else
        status = dispatch(&options);
    free(options.rows);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fputs("normfuse: cannot write to standard output\n", stderr);
        return EXIT_FAILURE;
    }
    return status;
}

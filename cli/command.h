/* What the command line asks for, and the subcommands that carry it out. */
#ifndef NF_CLI_COMMAND_H
#define NF_CLI_COMMAND_H

#include "json.h"
#include "workloads.h"

#include <stdlib.h>

enum { EXIT_USAGE = 2 };

typedef struct command_options {
    bool json, list, explain, skip_check, small_calls;
    unsigned sweep;      /* its series */
    const char *backend; /* NULL leaves it to NORMFUSE_BACKEND */
    const char *inputs;  /* unless NULL, the folder that gets each row's inputs */
    nf_dtype dtype;      /* 0 for each row's own */
    int threads;         /* 0 for the library's default */
    int repeats;
    const workload **rows; /* those named */
    int row_count;
} command_options;

/* Each returns the process's exit status. */
int command_info(const command_options *options);
int command_list(const command_options *options);
int command_bench(const command_options *options);
int command_small_calls(const command_options *options);

/* Opens the device that the options select, and describes it. */
nf_status open_device(const command_options *options, nf_context **context, nf_device_info *device);
void print_device(const nf_device_info *device);
void write_device(json_writer *json, const char *key, const nf_device_info *device);

#endif

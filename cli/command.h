/* What the command line asks for, and the subcommands that carry it out. */
#ifndef NF_CLI_COMMAND_H
#define NF_CLI_COMMAND_H

#include "chain_text.h"
#include "json.h"
#include "workloads.h"

#include <stdlib.h>

enum { EXIT_USAGE = 2 };

typedef enum command_kind {
    COMMAND_INFO,
    COMMAND_BENCH,
    COMMAND_EXPLAIN,
    COMMAND_STEPS,
    COMMAND_CACHE,
    COMMAND_HELP,
    COMMAND_VERSION
} command_kind;

typedef struct command_options {
    command_kind command;
    bool json, list, explain, skip_check, small_calls, clear;
    unsigned sweep;      /* its series */
    const char *backend; /* NULL leaves it to NORMFUSE_BACKEND */
    const char *inputs;  /* unless NULL, the folder that gets each row's inputs */
    nf_dtype dtype;      /* 0 for each row's own */
    int threads;         /* 0 for the library's default */
    int repeats;
    const workload **rows; /* those named, or `own_row` */
    int row_count;

    /* What --shape and --chain give. */
    workload own_row;
    own_chain own_chain;
    char own_title[2048];
} command_options;

/* `options` starts zeroed. Free its `rows`, even after a failure. */
nf_status parse_options(int argc, char **argv, command_options *options);

/* Each returns the process's exit status. */
int command_info(const command_options *options);
int command_list(const command_options *options);
int command_bench(const command_options *options);
int command_small_calls(const command_options *options);
int command_explain(const command_options *options);
int command_steps(void);
int command_cache(const command_options *options);

/* Opens the device that the options select, and describes it. */
nf_status open_device(const command_options *options, nf_context **context, nf_device_info *device);
void print_device(const nf_device_info *device);
void write_device(json_writer *json, const char *key, const nf_device_info *device);

#endif

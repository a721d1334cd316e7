/* Reads the command line. */
#include "command.h"
#include "problem.h"
#include "sweep.h"

#include "core/runtime/message.h"
#include "core/tensor/dtypes.h"

#include <ctype.h>
#include <getopt.h>
#include <string.h>

#define refuse(...) nf_fail(NF_ERROR_INVALID, __VA_ARGS__)

enum { DEFAULT_REPEATS = 21, MAX_REPEATS = 100000, MAX_THREADS = 1024 };

static const char *const command_names[] = {
    [COMMAND_INFO] = "info",      [COMMAND_BENCH] = "bench", [COMMAND_EXPLAIN] = "explain",
    [COMMAND_STEPS] = "steps",    [COMMAND_CACHE] = "cache", [COMMAND_HELP] = "help",
    [COMMAND_VERSION] = "version"};

enum {
    FOR_BENCH = 1 << COMMAND_BENCH,
    FOR_CHAINS = FOR_BENCH | 1 << COMMAND_EXPLAIN,
    FOR_DEVICES = FOR_CHAINS | 1 << COMMAND_INFO,
    FOR_CACHE = 1 << COMMAND_CACHE,
    FOR_ALL = -1
};

/* X(ID, name, whether it has a value, the commands that take it) */
#define OPTIONS(X)                                                                                 \
    X(HELP, "help", no_argument, FOR_ALL)                                                          \
    X(VERSION, "version", no_argument, FOR_ALL)                                                    \
    X(JSON, "json", no_argument, FOR_DEVICES)                                                      \
    X(BACKEND, "backend", required_argument, FOR_DEVICES)                                          \
    X(SHAPE, "shape", required_argument, FOR_CHAINS)                                               \
    X(CHAIN, "chain", required_argument, FOR_CHAINS)                                               \
    X(DTYPE, "dtype", required_argument, FOR_CHAINS)                                               \
    X(CHANNELS_LAST, "channels-last", no_argument, FOR_CHAINS)                                     \
    X(BACKWARD, "backward", no_argument, FOR_CHAINS)                                               \
    X(THREADS, "threads", required_argument, FOR_CHAINS)                                           \
    X(LIST, "list", no_argument, FOR_BENCH)                                                        \
    X(SWEEP, "sweep", required_argument, FOR_BENCH)                                                \
    X(SMALL_CALLS, "small-calls", no_argument, FOR_BENCH)                                          \
    X(REPEATS, "repeats", required_argument, FOR_BENCH)                                            \
    X(EXPLAIN, "explain", no_argument, FOR_BENCH)                                                  \
    X(NO_CHECK, "no-check", no_argument, FOR_BENCH)                                                \
    X(SAVE_INPUTS, "save-inputs", required_argument, FOR_BENCH)                                    \
    X(CLEAR, "clear", no_argument, FOR_CACHE)

/* getopt_long gives FIRST_CODE plus an option's index, which no letter can be mistaken for. */
enum { WORD = 1, FIRST_CODE = 256 };

#define ENUMERATOR(ID, name, value, commands) OPTION_##ID,
#define LONG_OPTION(ID, name, value, commands) {name, value, NULL, FIRST_CODE + OPTION_##ID},
#define NAME(ID, name, value, commands) "--" name,
#define COMMANDS(ID, name, value, commands) commands,
enum { OPTIONS(ENUMERATOR) OPTION_COUNT };
static const struct option long_options[OPTION_COUNT + 1] = {OPTIONS(LONG_OPTION)};
static const char *const option_names[] = {OPTIONS(NAME)};
static const int option_commands[] = {OPTIONS(COMMANDS)};

/* The command line, sorted but not yet understood. */
typedef struct typed_line {
    const char *values[OPTION_COUNT]; /* NULL unless given; "" for an option without a value */
    unsigned sweep;                   /* --sweep may be given again */
    const char **words;
    int word_count;
} typed_line;

static nf_status refuse_option(const char *argument)
{
    if (optopt >= FIRST_CODE)
        return refuse("%s takes no value", option_names[optopt - FIRST_CODE]);
    if (optopt != 0)
        return refuse("unknown option '-%c'; see 'normfuse --help'", optopt);
    char name[64];
    int nearest;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
    NF_TRY(find_name(name, "option", option_names, OPTION_COUNT, &nearest));
    return refuse("unknown option '%s'; it is spelled '%s'", name, option_names[nearest]);
}

static void lower_option_names(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        for (char *c = argv[i]; strncmp(argv[i], "--", 2) == 0 && *c && *c != '='; c++)
            *c = (char)tolower((unsigned char)*c);
}

static nf_status sort_arguments(int argc, char **argv, typed_line *line)
{
    lower_option_names(argc, argv);
    opterr = 0;
    for (int code; (code = getopt_long(argc, argv, "-:h", long_options, NULL)) != -1;) {
        if (code == '?')
            return refuse_option(argv[optind - 1]);
        if (code == ':')
            return refuse("%s needs a value", option_names[optopt - FIRST_CODE]);
        if (code == WORD) {
            line->words[line->word_count++] = optarg;
            continue;
        }
        const int option = code == 'h' ? OPTION_HELP : code - FIRST_CODE;
        const char *value = line->values[option] = optarg ? optarg : "";
        if (long_options[option].has_arg && !*value)
            return refuse("%s needs a value", option_names[option]);
        if (option == OPTION_SWEEP)
            NF_TRY(sweep_find(value, &line->sweep));
    }
    while (optind < argc)
        line->words[line->word_count++] = argv[optind++];
    return NF_OK;
}

static nf_status parse_count(const typed_line *line, int option, int most, int *count)
{
    const char *text = line->values[option];
    if (!text)
        return NF_OK;
    char *end;
    const long value = strtol(text, &end, 10);
    if (end[strspn(end, " ")] || value < 1 || value > most)
        return refuse("%s needs a whole number from 1 to %d, not '%.64s'", option_names[option],
                      most, text);
    *count = (int)value;
    return NF_OK;
}

static nf_status parse_words(const typed_line *line, command_options *options)
{
    for (int i = 1; i < line->word_count; i++) {
        const char *word = line->words[i];
        if (options->command == COMMAND_CACHE && is_same_name(word, "clear"))
            options->clear = true;
        else if (!(FOR_CHAINS >> options->command & 1))
            return refuse("unknown argument '%.64s' for %s; see 'normfuse --help'", word,
                          command_names[options->command]);
        else if (line->values[OPTION_SHAPE] && !line->values[OPTION_CHAIN])
            return refuse("--chain is missing before '%.64s'", word);
        else if (line->values[OPTION_CHAIN])
            return refuse("'%.64s' does not go with --chain; put the whole chain, and a shape that "
                          "has spaces, in quotes",
                          word);
        else
            NF_TRY(workload_parse(word, &options->rows[options->row_count++]));
    }
    return NF_OK;
}

static void name_own_chain(command_options *options, const char *shape)
{
    const workload *row = &options->own_row;
    nf_text text = {.data = options->own_title, .capacity = sizeof options->own_title};
    for (int s = 0; s < options->own_chain.count; s++)
        nf_text_append(&text, "%s%s", s ? ", " : "", step_name(&options->own_chain.steps[s]));
    nf_text_append(&text, " of %s%s%s", shape,
                   row->layout == LAYOUT_CHANNELS_LAST ? ", channels-last" : "",
                   row->backward ? ", backward" : "");
}

static nf_status parse_own_chain(const char *const *values, command_options *options)
{
    if (!values[OPTION_CHAIN] && !values[OPTION_SHAPE] && !values[OPTION_CHANNELS_LAST] &&
        !values[OPTION_BACKWARD])
        return NF_OK;
    if (!values[OPTION_CHAIN] || !values[OPTION_SHAPE])
        return refuse("%s is missing: a chain of your own is given as --shape 16384x4096 --chain "
                      "\"add, rms_norm\"",
                      values[OPTION_CHAIN] ? "--shape" : "--chain");
    ref_shape shape;
    NF_TRY(parse_shape(values[OPTION_SHAPE], &shape));
    NF_TRY(parse_chain(values[OPTION_CHAIN], &options->own_chain));
    if (values[OPTION_CHANNELS_LAST] && shape.rank < 3)
        return refuse("--channels-last needs a shape of at least 3 axes, as N x C x H x W");
    workload *row = &options->own_row;
    *row =
        (workload){.name = "chain",
                   .title = options->own_title,
                   .dtype = NF_F32,
                   .layout = values[OPTION_CHANNELS_LAST] ? LAYOUT_CHANNELS_LAST : LAYOUT_ROW_MAJOR,
                   .rank = shape.rank,
                   .backward = values[OPTION_BACKWARD] != NULL,
                   .own = &options->own_chain};
    memcpy(row->shape, shape.size, sizeof row->shape);
    char words[SHAPE_TEXT_BYTES];
    describe_shape(row, words, sizeof words);
    name_own_chain(options, words);
    options->rows[options->row_count++] = row;
    problem p;
    return problem_describe(&p, row, options->dtype);
}

static nf_status understand(const typed_line *line, command_options *options)
{
    const char *const *values = line->values;
    int command = values[OPTION_VERSION] ? COMMAND_VERSION : COMMAND_HELP;
    if (!values[OPTION_HELP] && !values[OPTION_VERSION]) {
        if (line->word_count == 0)
            return refuse("a command is missing; see 'normfuse --help'");
        NF_TRY(find_name(line->words[0], "command", command_names, COUNT(command_names), &command));
    }
    options->command = command;
    if (command == COMMAND_HELP || command == COMMAND_VERSION)
        return NF_OK;
    for (int option = 0; option < OPTION_COUNT; option++)
        if (values[option] && !((unsigned)option_commands[option] >> command & 1))
            return refuse("%s is no option of %s; see 'normfuse --help'", option_names[option],
                          command_names[command]);

    options->json = values[OPTION_JSON];
    options->list = values[OPTION_LIST];
    options->explain = values[OPTION_EXPLAIN];
    options->skip_check = values[OPTION_NO_CHECK];
    options->small_calls = values[OPTION_SMALL_CALLS];
    options->clear = values[OPTION_CLEAR];
    options->backend = values[OPTION_BACKEND];
    options->inputs = values[OPTION_SAVE_INPUTS];
    options->sweep = line->sweep;
    if (values[OPTION_DTYPE])
        NF_TRY(find_dtype(values[OPTION_DTYPE], NF_FLOATING_DTYPES, &options->dtype));
    NF_TRY(parse_count(line, OPTION_REPEATS, MAX_REPEATS, &options->repeats));
    NF_TRY(parse_count(line, OPTION_THREADS, MAX_THREADS, &options->threads));
    NF_TRY(parse_words(line, options));
    NF_TRY(parse_own_chain(values, options));
    if ((options->list || options->row_count) + (options->sweep != 0) + options->small_calls > 1)
        return refuse("--sweep and --small-calls go with no workload, nor --list, nor each other");
    if (command == COMMAND_EXPLAIN && options->row_count == 0)
        return refuse("explain needs --shape and --chain, or a name from 'normfuse bench --list'");
    return NF_OK;
}

nf_status parse_options(int argc, char **argv, command_options *options)
{
    options->repeats = DEFAULT_REPEATS;
    options->rows = ref_alloc(argc, sizeof(const workload *));
    typed_line line = {.words = ref_alloc(argc, sizeof(const char *))};
    nf_status status = sort_arguments(argc, argv, &line);
    if (status == NF_OK)
        status = understand(&line, options);
    free(line.words);
    return status;
}

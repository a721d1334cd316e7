/* A whole Llama-style decoder that has no kernel of its own. It continues a prompt of token ids
 * greedily, on the back end that NORMFUSE_BACKEND names. The model itself is in decoder.c. */
#include "decoder.h"
#include "fail.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

static const char usage[] =
    "Usage: llama [-n COUNT] [-o FILE] FOLDER TOKEN...\n"
    "Prints the ids of the tokens that follow the given ones.\n"
    "  FOLDER    holds config.json and model.safetensors\n"
    "  -n COUNT  how many to generate; 16 by default\n"
    "  -o FILE   gets the logits as raw f32, a row after each token but the last generated";

typedef struct request {
    const char *folder, *logits_path;
    int64_t new_tokens, prompt_length;
    char **prompt;
} request;

static int64_t parse_integer(const char *what, const char *text, int64_t least, int64_t most)
{
    char *end;
    const long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        fail("%s is '%s'; it must be an integer from %" PRId64 " to %" PRId64, what, text, least,
             most);
    return value;
}

static request parse_arguments(int argc, char **argv)
{
    request r = {.new_tokens = 16};
    for (int option; (option = getopt(argc, argv, "+n:o:")) != -1;) {
        if (option == 'n')
            r.new_tokens = parse_integer("the count", optarg, 1, MAX_SIZE);
        else if (option == 'o')
            r.logits_path = optarg;
        else
            fail("%s", usage);
    }
    if (argc - optind < 2)
        fail("%s", usage);
    r.folder = argv[optind];
    r.prompt = argv + optind + 1;
    r.prompt_length = argc - optind - 1;
    return r;
}

static int32_t *parse_prompt(const request *r, const config *c)
{
    if (r->prompt_length + r->new_tokens > c->max_positions)
        fail("%" PRId64 " tokens and %" PRId64 " new ones exceed the model's %" PRId64 " positions",
             r->prompt_length, r->new_tokens, c->max_positions);
    int32_t *tokens = allocate(r->prompt_length, sizeof *tokens);
    for (int64_t i = 0; i < r->prompt_length; i++)
        tokens[i] = (int32_t)parse_integer("a token", r->prompt[i], 0, c->vocabulary - 1);
    return tokens;
}

static void write_logits(nf_stream *stream, const nf_tensor *logits, FILE *file)
{
    const size_t bytes = nf_tensor_bytes(logits);
    void *host = allocate(1, bytes);
    check(nf_download(stream, logits, host, bytes));
    if (fwrite(host, 1, bytes, file) != bytes || fflush(file) != 0)
        fail("the logits can't be written: %s", strerror(errno));
    free(host);
}

/* Feeds the tokens in chunks, and returns the likeliest next one. `file` may be NULL. */
static int32_t predict(decoder *d, const int32_t *tokens, int64_t count, FILE *file)
{
    nf_tensor logits;
    for (int64_t done = 0; done < count; done += MAX_CHUNK) {
        decoder_feed(d, tokens + done, count - done < MAX_CHUNK ? count - done : MAX_CHUNK);
        logits = decoder_logits(d, file ? d->count : 1);
        if (file)
            write_logits(d->stream, &logits, file);
    }
    return decoder_choose(d, &logits);
}

int main(int argc, char **argv)
{
    const request r = parse_arguments(argc, argv);
    nf_context *context;
    check(nf_context_create(NULL, &context));
    model m = model_load(nf_default_stream(context), r.folder);
    int32_t *prompt = parse_prompt(&r, &m.config);
    decoder d = decoder_create(context, &m, r.prompt_length + r.new_tokens);
    FILE *file = r.logits_path ? fopen(r.logits_path, "wb") : NULL;
    if (r.logits_path && !file)
        fail("%s: %s", r.logits_path, strerror(errno));

    int32_t token = predict(&d, prompt, r.prompt_length, file);
    for (int64_t i = 1; i < r.new_tokens; i++) {
        printf("%" PRId32 " ", token);
        fflush(stdout);
        token = predict(&d, &token, 1, file);
    }
    printf("%" PRId32 "\n", token);

    if (file)
        fclose(file);
    free(prompt);
    nf_context_destroy(context);
    model_free(&m);
    return 0;
}

/* Fuzzes the parser of NORMFUSE_BACKEND against its grammar, written as regular expressions. */
#include "fuzz.h"

#include "core/runtime/preference.h"

#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES "[ \t\n\v\f\r]*"

enum { MAX_TEXT = 1024 };

static regex_t automatic, entry;

__attribute__((constructor)) static void compile_grammar(void)
{
    const int flags = REG_EXTENDED | REG_ICASE;
    if (regcomp(&automatic, "^" SPACES "(auto)?" SPACES "$", flags) != 0 ||
        regcomp(&entry,
                "^" SPACES "(cpu|cuda|opencl)" SPACES "(:" SPACES "([0-9]{1,9}))?" SPACES "$",
                flags) != 0)
        found("the grammar does not compile");
}

/* Cuts `text` up. */
static bool parse_by_grammar(char *text, nf_preference *want)
{
    if (regexec(&automatic, text, 0, NULL, 0) == 0) {
        *want = (nf_preference){
            3,
            {{NF_BACKEND_CUDA, 0, true}, {NF_BACKEND_OPENCL, 0, true}, {NF_BACKEND_CPU, 0, false}}};
        return true;
    }
    want->count = 0;
    for (const char *item; (item = strsep(&text, ","));) {
        regmatch_t parts[4];
        if (want->count == NF_MAX_CANDIDATES || regexec(&entry, item, COUNT(parts), parts, 0) != 0)
            return false;
        const char *name = item + parts[1].rm_so;
        want->candidates[want->count++] = (nf_candidate){
            .backend = strncasecmp(name, "cpu", 3) == 0    ? NF_BACKEND_CPU
                       : strncasecmp(name, "cuda", 4) == 0 ? NF_BACKEND_CUDA
                                                           : NF_BACKEND_OPENCL,
            .index = parts[3].rm_so < 0 ? 0 : (int)strtol(item + parts[3].rm_so, NULL, 10)};
    }
    return true;
}

static bool are_equal(const nf_preference *a, const nf_preference *b)
{
    bool equal = a->count == b->count;
    for (int i = 0; equal && i < a->count; i++) {
        const nf_candidate *p = &a->candidates[i], *q = &b->candidates[i];
        equal = p->backend == q->backend && p->index == q->index && p->only_gpu == q->only_gpu;
    }
    return equal;
}

/* Arbitrary bytes are almost never a list, so most texts are made of these parts. */
static void compose(input *in, char *text)
{
    static const char *const names[] = {"cpu", "cuda", "opencl", "CUDA", " OpenCL\t", "\ncPu "};
    static const char *const indices[] = {"", "", ":0", ":1", ": 007 ", ":999999999"};
    static const char *const oddities[] = {"auto", " ", ",", ":", "-1", "4294967296", "%n", "\xff"};
    const int entries = 1 + below(in, one_in(in, 8) ? NF_MAX_CANDIDATES + 2 : 3);
    for (int i = 0; i < entries; i++) {
        text = stpcpy(text, i ? "," : "");
        text = stpcpy(text, one_in(in, 16) ? PICK(in, oddities) : PICK(in, names));
        text = stpcpy(text, PICK(in, indices));
        text = stpcpy(text, one_in(in, 16) ? PICK(in, oddities) : "");
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, size};
    char draft[MAX_TEXT] = "";
    if (one_in(&in, 2))
        memcpy(draft, in.data, in.size < MAX_TEXT ? in.size : MAX_TEXT - 1);
    else
        compose(&in, draft);

    /* Of its exact size, so that a sanitizer sees a read past the end. */
    char *text = strdup(draft);
    nf_preference got, want;
    nf_set_error("%s", "");
    const nf_status status = nf_parse_preference(text, &got);
    const bool valid = parse_by_grammar(draft, &want);
    if (valid && (status != NF_OK || !are_equal(&got, &want)))
        found("\"%s\" is misread: %s", text, nf_last_error());
    if (!valid && (status != NF_ERROR_INVALID || !nf_last_error()[0]))
        found("\"%s\" should be refused with a message", text);
    record_outcome(valid ? RIGHT : REFUSED);
    free(text);
    return 0;
}

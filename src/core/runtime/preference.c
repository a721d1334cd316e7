/* Letters and spaces are ASCII's here, so that the locale has no say. */
#include "core/runtime/preference.h"

#include <string.h>

enum {
    MAX_INDEX_DIGITS = 9, /* fits an int */
    MAX_QUOTED = 64       /* of an entry, in a message */
};

typedef struct span {
    const char *begin, *end;
} span;

static bool is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

static span trimmed(const char *begin, const char *end)
{
    while (begin < end && is_space(*begin))
        begin++;
    while (begin < end && is_space(end[-1]))
        end--;
    return (span){begin, end};
}

/* `word` is all lower-case letters. */
static bool spells(span text, const char *word)
{
    if ((size_t)(text.end - text.begin) != strlen(word))
        return false;
    for (const char *at = text.begin; at < text.end; at++, word++) {
        if (*at != *word && *at != *word - 'a' + 'A')
            return false;
    }
    return true;
}

bool nf_is_word(const char *text, const char *word)
{
    return spells(trimmed(text, text + strlen(text)), word);
}

static int quoted_length(span text)
{
    return text.end - text.begin < MAX_QUOTED ? (int)(text.end - text.begin) : MAX_QUOTED;
}

static nf_status parse_backend(span name, nf_backend *backend)
{
    for (int known = NF_BACKEND_CPU; known <= NF_BACKEND_OPENCL; known++) {
        *backend = (nf_backend)known;
        if (spells(name, nf_backend_name(*backend)))
            return NF_OK;
    }
    return nf_fail(NF_ERROR_INVALID,
                   "unknown back end \"%.*s\"; use auto alone, or a list of cuda, opencl and cpu, "
                   "as in \"cuda:1,cpu\"",
                   quoted_length(name), name.begin);
}

static nf_status parse_index(span digits, int *index)
{
    bool valid = digits.begin < digits.end && digits.end - digits.begin <= MAX_INDEX_DIGITS;
    for (const char *at = digits.begin; valid && at < digits.end; at++) {
        valid = *at >= '0' && *at <= '9';
        *index = valid ? *index * 10 + (*at - '0') : 0;
    }
    if (!valid)
        return nf_fail(NF_ERROR_INVALID,
                       "the device index is \"%.*s\"; it must be a number from 0, as in \"cuda:1\"",
                       quoted_length(digits), digits.begin);
    return NF_OK;
}

static nf_status parse_candidate(const char *begin, const char *end, nf_candidate *candidate)
{
    const char *colon = memchr(begin, ':', (size_t)(end - begin));
    *candidate = (nf_candidate){0};
    NF_TRY(parse_backend(trimmed(begin, colon ? colon : end), &candidate->backend));
    return colon ? parse_index(trimmed(colon + 1, end), &candidate->index) : NF_OK;
}

nf_status nf_parse_preference(const char *text, nf_preference *preference)
{
    const char *at = text ? text : "";
    const span whole = trimmed(at, at + strlen(at));
    if (whole.begin == whole.end || spells(whole, "auto")) {
        *preference = (nf_preference){3,
                                      {{.backend = NF_BACKEND_CUDA, .only_gpu = true},
                                       {.backend = NF_BACKEND_OPENCL, .only_gpu = true},
                                       {.backend = NF_BACKEND_CPU}}};
        return NF_OK;
    }

    for (preference->count = 0; preference->count < NF_MAX_CANDIDATES;) {
        const char *end = at + strcspn(at, ",");
        NF_TRY(parse_candidate(at, end, &preference->candidates[preference->count++]));
        if (*end == '\0')
            return NF_OK;
        at = end + 1;
    }
    return nf_fail(NF_ERROR_INVALID, "the list has more than %d entries", NF_MAX_CANDIDATES);
}

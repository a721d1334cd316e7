#include "names.h"

#include "core/runtime/message.h"
#include "core/tensor/dtypes.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

enum { MAX_LETTERS = 48 }; /* more than any name has */

typedef struct letters {
    char text[MAX_LETTERS + 1];
    int count;
} letters;

static letters letters_of(const char *name)
{
    letters kept = {0};
    for (const unsigned char *c = (const unsigned char *)name; *c && kept.count < MAX_LETTERS; c++)
        if (!isspace(*c) && *c != '_' && *c != '-')
            kept.text[kept.count++] = (char)tolower(*c);
    return kept;
}

bool is_same_name(const char *a, const char *b)
{
    const letters first = letters_of(a), second = letters_of(b);
    return strcmp(first.text, second.text) == 0;
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

/* How many letters must be added, dropped, replaced or swapped with a neighbour. */
static int edit_distance(const letters *a, const letters *b)
{
    int edits[MAX_LETTERS + 1][MAX_LETTERS + 1] = {0};
    for (int i = 0; i <= a->count; i++) {
        for (int j = 0; j <= b->count; j++) {
            int best = i + j;
            if (i > 0 && j > 0)
                best = least(least(edits[i - 1][j], edits[i][j - 1]) + 1,
                             edits[i - 1][j - 1] + (a->text[i - 1] != b->text[j - 1]));
            if (i > 1 && j > 1 && a->text[i - 1] == b->text[j - 2] &&
                a->text[i - 2] == b->text[j - 1])
                best = least(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = best;
        }
    }
    return edits[a->count][b->count];
}

/* A name that was cut short, as "rms" is, counts as one edit away. */
static int distance(const letters *typed, const letters *name)
{
    const int edits = edit_distance(typed, name);
    const bool is_start = typed->count >= 3 && strncmp(typed->text, name->text, typed->count) == 0;
    return is_start ? least(edits, 1) : edits;
}

nf_status find_name(const char *text, const char *what, const char *const *names, int count,
                    int *index)
{
    const letters typed = letters_of(text);
    int nearest = INT_MAX;
    *index = 0;
    for (int i = 0; i < count; i++) {
        const letters name = letters_of(names[i] ? names[i] : "");
        if (names[i] && distance(&typed, &name) < nearest) {
            nearest = distance(&typed, &name);
            *index = i;
        }
    }
    if (nearest == 0)
        return NF_OK;
    return nf_fail(NF_ERROR_INVALID, "unknown %s '%.64s'; the nearest is '%s'", what, text,
                   names[*index]);
}

#define DTYPE_NAMES(ID, name, long_name, bytes) {ID, name}, {ID, long_name},

static const struct {
    nf_dtype dtype;
    const char *name;
} dtype_names[] = {NF_DTYPES(DTYPE_NAMES){NF_F32, "fp32"},
                   {NF_F16, "fp16"},
                   {NF_F16, "half"},
                   {NF_F8_E4M3, "fp8"}};

nf_status find_dtype(const char *text, unsigned dtypes, nf_dtype *dtype)
{
    const char *names[COUNT(dtype_names)];
    for (int i = 0; i < COUNT(names); i++)
        names[i] = nf_is_among(dtype_names[i].dtype, dtypes) ? dtype_names[i].name : NULL;
    char what[96];
    nf_text choices = {.data = what, .capacity = sizeof what};
    for (nf_dtype each = NF_F32; nf_is_dtype(each); each++)
        if (nf_is_among(each, dtypes))
            nf_text_append(&choices, "%s%s", choices.length ? ", " : "", dtype_name(each));
    int index;
    if (find_name(text, "dtype", names, COUNT(names), &index) != NF_OK)
        return nf_fail(NF_ERROR_INVALID, "the dtype '%.64s' is none of %s; the nearest is '%s'",
                       text, what, names[index]);
    *dtype = dtype_names[index].dtype;
    return NF_OK;
}

const char *dtype_name(nf_dtype dtype)
{
    int i = 0;
    while (dtype_names[i].dtype != dtype)
        i++;
    return dtype_names[i].name;
}

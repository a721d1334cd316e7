/* The parser of NORMFUSE_BACKEND and nf_context_options.backend. */
#ifndef NF_CORE_RUNTIME_PREFERENCE_H
#define NF_CORE_RUNTIME_PREFERENCE_H

#include "core/runtime/message.h"

enum { NF_MAX_CANDIDATES = 16 };

typedef struct nf_candidate {
    nf_backend backend;
    int index;
    bool only_gpu; /* any of its GPUs, and no other device, in place of `index` */
} nf_candidate;

/* The devices to try, in order. */
typedef struct nf_preference {
    int count;
    nf_candidate candidates[NF_MAX_CANDIDATES];
} nf_preference;

/* NULL means "auto". The message of a failure names the entry, but not where the text is from. */
nf_status nf_parse_preference(const char *text, nf_preference *preference);

/* Whether the text is `word`, which is in lower case, apart from case and surrounding spaces. */
bool nf_is_word(const char *text, const char *word);

#endif

#include "gpu/key.h"

#include "gpu/built_in.h"

#include <string.h>

const char *nf_body_name(nf_body body)
{
#define NF_NAME(name) #name,
    static const char *const names[] = {NF_BODIES(NF_NAME)};
#undef NF_NAME
    return names[body];
}

static uint64_t head_of(const nf_key *key)
{
    uint64_t head = 0;
    memcpy(&head, key, offsetof(nf_key, count) + sizeof key->count);
    return head;
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

uint64_t nf_hash_key(const nf_key *key)
{
    uint64_t hash = mix(mix(0, head_of(key)), key->traits);
    for (int i = 0; i < key->count; i++)
        hash = mix(hash, key->codes[i]);
    return hash;
}

bool nf_keys_are_equal(const nf_key *a, const nf_key *b)
{
    return head_of(a) == head_of(b) && a->traits == b->traits &&
           memcmp(a->codes, b->codes, a->count * sizeof *a->codes) == 0;
}

const char *nf_built_in_name(const nf_key *key)
{
#define NF_ROW(name, body, vector, mode, statistic, steps_before, ...)                             \
    {"nf_" #name,                                                                                  \
     {NF_BODY_##body,                                                                              \
      vector,                                                                                      \
      mode,                                                                                        \
      statistic,                                                                                   \
      steps_before,                                                                                \
      sizeof((nf_u32[]){__VA_ARGS__}) / sizeof(nf_u32),                                            \
      0,                                                                                           \
      {__VA_ARGS__}}},
    static const struct {
        const char *name;
        nf_key key;
    } rows[] = {NF_BUILT_IN_KEYS(NF_ROW)};
#undef NF_ROW
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        if (nf_keys_are_equal(&rows[i].key, key))
            return rows[i].name;
    }
    return NULL;
}

void nf_append_key(const nf_key *key, nf_text *text)
{
    nf_text_append(text, "%s, %d, %d, %d, %d", nf_body_name(key->body), key->vector, key->mode,
                   key->statistic, key->steps_before);
    for (int i = 0; i < key->count; i++)
        nf_text_append(text, ", 0x%x", key->codes[i]);
}

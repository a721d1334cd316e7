/* A model's sizes, from the config.json that Transformers writes. */
#ifndef LLAMA_CONFIG_H
#define LLAMA_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

/* The most that any size may be: nf_argmax takes no more, and a product of two can't overflow. */
enum { MAX_SIZE = 1 << 24 };

typedef struct config {
    int64_t layers, vocabulary, max_positions;
    int64_t width, mlp_width;
    int64_t heads, kv_heads, head_width; /* heads / kv_heads query heads share each key and value */
    float norm_eps;
    double rope_theta;
    bool tied; /* the embedding is the output's weight too */
} config;

config config_read(const char *path);

#endif

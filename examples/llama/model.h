/* A model's weights, in the dtypes of its file. Matrices are (out, in), as nf_linear takes them. */
#ifndef LLAMA_MODEL_H
#define LLAMA_MODEL_H

#include "config.h"
#include "safetensors.h"

typedef struct layer {
    nf_tensor attention_norm, query, key, value, output;
    nf_tensor mlp_norm, gate, up, down;
} layer;

typedef struct model {
    config config;
    safetensors file;
    nf_tensor embedding, final_norm, output;
    layer *layers;
} model;

/* Reads the folder's config.json and model.safetensors. */
model model_load(nf_stream *stream, const char *folder);

/* Destroy the context first. That frees the copies which a device has. */
void model_free(model *m);

#endif

#include "model.h"

#include "fail.h"

#include <inttypes.h>
#include <limits.h>

/* Imports the weights whose names start with `prefix`. */
typedef struct loader {
    const safetensors *file;
    nf_stream *stream;
    char prefix[40];
} loader;

static nf_tensor load(const loader *from, const char *module, int rank, const int64_t *shape)
{
    char name[96];
    snprintf(name, sizeof name, "%s%s.weight", from->prefix, module);
    return safetensors_import(from->file, from->stream, name, rank, shape);
}

static nf_tensor load_matrix(const loader *from, const char *module, int64_t out, int64_t in)
{
    return load(from, module, 2, (int64_t[]){out, in});
}

static void load_layer(const loader *from, const config *c, layer *l)
{
    const int64_t query_width = c->heads * c->head_width, kv_width = c->kv_heads * c->head_width;
    l->attention_norm = load(from, "input_layernorm", 1, &c->width);
    l->query = load_matrix(from, "self_attn.q_proj", query_width, c->width);
    l->key = load_matrix(from, "self_attn.k_proj", kv_width, c->width);
    l->value = load_matrix(from, "self_attn.v_proj", kv_width, c->width);
    l->output = load_matrix(from, "self_attn.o_proj", c->width, query_width);
    l->mlp_norm = load(from, "post_attention_layernorm", 1, &c->width);
    l->gate = load_matrix(from, "mlp.gate_proj", c->mlp_width, c->width);
    l->up = load_matrix(from, "mlp.up_proj", c->mlp_width, c->width);
    l->down = load_matrix(from, "mlp.down_proj", c->width, c->mlp_width);
}

static const char *join(char path[PATH_MAX], const char *folder, const char *file)
{
    if (snprintf(path, PATH_MAX, "%s/%s", folder, file) >= PATH_MAX)
        fail("the folder's name is too long");
    return path;
}

model model_load(nf_stream *stream, const char *folder)
{
    char path[PATH_MAX];
    model m;
    m.config = config_read(join(path, folder, "config.json"));
    m.file = safetensors_open(join(path, folder, "model.safetensors"));

    const config *c = &m.config;
    loader from = {&m.file, stream, ""};
    m.embedding = load_matrix(&from, "model.embed_tokens", c->vocabulary, c->width);
    m.final_norm = load(&from, "model.norm", 1, &c->width);
    m.output = c->tied ? m.embedding : load_matrix(&from, "lm_head", c->vocabulary, c->width);
    m.layers = allocate(c->layers, sizeof *m.layers);
    for (int64_t i = 0; i < c->layers; i++) {
        snprintf(from.prefix, sizeof from.prefix, "model.layers.%" PRId64 ".", i);
        load_layer(&from, c, &m.layers[i]);
    }
    return m;
}

void model_free(model *m)
{
    free(m->layers);
    safetensors_close(&m->file);
}

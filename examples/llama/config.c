#include "config.h"

#include "fail.h"

#include <jansson.h>

/* NULL if the key is missing or null. */
static const json_t *find(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* With a fallback of 0 the key is required. */
static int64_t read_size(const json_t *object, const char *key, int64_t fallback)
{
    const json_t *value = find(object, key);
    const int64_t size = value ? json_integer_value(value) : fallback;
    if (size < 1 || size > MAX_SIZE)
        fail("config.json: %s must be an integer from 1 to %d", key, MAX_SIZE);
    return size;
}

static double read_number(const json_t *object, const char *key, double fallback)
{
    const json_t *value = find(object, key);
    const double number = value ? json_number_value(value) : fallback;
    if (number <= 0)
        fail("config.json: %s must be a positive number", key);
    return number;
}

static bool read_flag(const json_t *object, const char *key)
{
    const json_t *value = find(object, key);
    if (value && !json_is_boolean(value))
        fail("config.json: %s must be true or false", key);
    return json_is_true(value);
}

static void require_text(const json_t *object, const char *key, const char *supported)
{
    const json_t *value = find(object, key);
    if (value && (!json_is_string(value) || strcmp(json_string_value(value), supported) != 0))
        fail("config.json: %s must be \"%s\"; no other is supported", key, supported);
}

/* These variants would load without an error, and give wrong logits. */
static void refuse_variants(const json_t *root)
{
    require_text(root, "model_type", "llama");
    require_text(root, "hidden_act", "silu");
    require_text(find(root, "rope_parameters"), "rope_type", "default");
    if (find(root, "rope_scaling"))
        fail("config.json: rope_scaling is not supported");
    if (read_flag(root, "attention_bias") || read_flag(root, "mlp_bias"))
        fail("config.json: attention_bias and mlp_bias are not supported");
}

config config_read(const char *path)
{
    json_error_t error;
    json_t *root = json_load_file(path, 0, &error);
    if (!root)
        fail("config.json: %s", error.text);
    refuse_variants(root);

    config c;
    c.layers = read_size(root, "num_hidden_layers", 0);
    c.vocabulary = read_size(root, "vocab_size", 0);
    c.max_positions = read_size(root, "max_position_embeddings", 2048);
    c.width = read_size(root, "hidden_size", 0);
    c.mlp_width = read_size(root, "intermediate_size", 0);
    c.heads = read_size(root, "num_attention_heads", 0);
    c.kv_heads = read_size(root, "num_key_value_heads", c.heads);
    c.head_width = read_size(root, "head_dim", c.width / c.heads);
    c.norm_eps = (float)read_number(root, "rms_norm_eps", 1e-6);
    /* Transformers 5 moved it into rope_parameters. */
    c.rope_theta = read_number(find(root, "rope_parameters"), "rope_theta",
                               read_number(root, "rope_theta", 10000));
    c.tied = read_flag(root, "tie_word_embeddings");
    json_decref(root);

    if (c.heads % c.kv_heads != 0)
        fail("config.json: num_key_value_heads must divide num_attention_heads");
    if (c.head_width % 2 != 0)
        fail("config.json: head_dim must be even");
    return c;
}

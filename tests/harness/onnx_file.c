#include "harness/onnx_file.h"

static bool read_token(FILE *file, char token[ONNX_TOKEN])
{
    return fscanf(file, "%95s", token) == 1;
}

static double to_number(const char *token)
{
    char *end;
    double number = strtod(token, &end);
    require(end != token && *end == '\0');
    return number;
}

static double read_number(FILE *file)
{
    char token[ONNX_TOKEN];
    require(read_token(file, token));
    return to_number(token);
}

static int read_below(FILE *file, int limit)
{
    double number = read_number(file);
    require(number >= 0 && number < limit);
    return (int)number;
}

static void read_array(FILE *file, ref_array slots[ONNX_MAX_SLOTS])
{
    ref_array *array = &slots[read_below(file, ONNX_MAX_SLOTS)];
    ref_shape shape = {.rank = read_below(file, NF_MAX_RANK + 1)};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.size[axis] = read_below(file, 1 << 20);
    *array = ref_zeros(shape);
    for (int64_t i = 0; i < ref_count(&shape); i++)
        array->value[i] = read_number(file);
}

bool onnx_read(FILE *file, onnx_case *c)
{
    *c = (onnx_case){0};
    char token[ONNX_TOKEN];
    if (!read_token(file, token))
        return false;
    require(strcmp(token, "case") == 0 && read_token(file, c->name));
    for (;;) {
        require(read_token(file, token));
        if (strcmp(token, "end") == 0)
            return true;
        if (strcmp(token, "attr") == 0) {
            require(c->attribute_count < ONNX_MAX_ATTRIBUTES);
            require(read_token(file, c->attributes[c->attribute_count].name));
            require(fscanf(file, " %95[^\r\n]", c->attributes[c->attribute_count++].value) == 1);
        } else if (strcmp(token, "op") == 0) {
            require(read_token(file, token)); /* the file is named after it */
        } else {
            require(strcmp(token, "in") == 0 || strcmp(token, "out") == 0);
            read_array(file, token[0] == 'i' ? c->in : c->out);
        }
    }
}

void onnx_free(onnx_case *c)
{
    for (int slot = 0; slot < ONNX_MAX_SLOTS; slot++) {
        ref_free(&c->in[slot]);
        ref_free(&c->out[slot]);
    }
}

const char *onnx_text(const onnx_case *c, const char *attribute, const char *otherwise)
{
    for (int i = 0; i < c->attribute_count; i++)
        if (strcmp(c->attributes[i].name, attribute) == 0)
            return c->attributes[i].value;
    return otherwise;
}

double onnx_number(const onnx_case *c, const char *attribute, double otherwise)
{
    const char *text = onnx_text(c, attribute, NULL);
    return text ? to_number(text) : otherwise;
}

void onnx_integers(const onnx_case *c, const char *attribute, int count, int *integers)
{
    const char *text = onnx_text(c, attribute, NULL);
    for (int i = 0; text && i < count; i++) {
        char *end;
        integers[i] = (int)strtol(text, &end, 10);
        require(end != text);
        text = end;
    }
}

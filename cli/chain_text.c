#include "chain_text.h"

#include "names.h"
#include "signatures.h"

#include "core/check/step_table.h"
#include "core/runtime/message.h"
#include "core/tensor/dtypes.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"
#define refuse(...) nf_fail(NF_ERROR_INVALID, __VA_ARGS__)

static const char *skip_separator(const char *at)
{
    static const char times[] = "\xc3\x97";
    at += strspn(at, SPACES);
    if (strncmp(at, times, strlen(times)) == 0)
        at += strlen(times);
    else if (*at && strchr("xX,*", *at))
        at++;
    return at + strspn(at, SPACES);
}

nf_status parse_shape(const char *text, ref_shape *shape)
{
    *shape = (ref_shape){0};
    double count = 1;
    const char *at = text + strspn(text, SPACES "([");
    while (isdigit((unsigned char)*at)) {
        if (shape->rank == NF_MAX_RANK)
            return refuse("the shape '%.64s' has more than %d axes", text, NF_MAX_RANK);
        char *end;
        shape->size[shape->rank] = strtoll(at, &end, 10);
        count *= (double)shape->size[shape->rank++];
        at = skip_separator(end);
        if (!isdigit((unsigned char)*at) && end[strspn(end, SPACES)] != ',')
            at = end; /* only a comma may come last, as in (64,) */
    }
    if (shape->rank == 0 || at[strspn(at, SPACES ")]")] != '\0')
        return refuse("'%.64s' is no shape; one is written as 16384x4096", text);
    if (count < 1 || count > MAX_ELEMENTS)
        return refuse("the shape '%.64s' has %s values", text, count < 1 ? "no" : "too many");
    return NF_OK;
}

/* Arguments ------------------------------------------------------------------------------------ */

static char *trimmed(char *text)
{
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1]))
        text[--length] = '\0';
    return text + strspn(text, SPACES);
}

/* Cuts off the text up to the next comma outside brackets. After the last item *rest is NULL. */
static char *next_item(char **rest)
{
    char *item = *rest, *end = item;
    for (int depth = 0; *end && (*end != ',' || depth > 0); end++)
        depth += (*end == '(' || *end == '[') - (*end == ')' || *end == ']');
    *rest = *end ? end + 1 : NULL;
    *end = '\0';
    return trimmed(item);
}

static nf_status parse_number(const char *text, float *number)
{
    char *end;
    *number = strtof(text, &end);
    return end == text || *end || isnan(*number) ? refuse("'%.64s' is no number", text) : NF_OK;
}

static nf_status parse_whole(const char *text, int least, int most, int *number)
{
    char *end;
    const long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        return refuse("'%.64s' is no whole number from %d to %d", text, least, most);
    *number = (int)value;
    return NF_OK;
}

static nf_status parse_kept(const char *text, ref_step *recipe)
{
    NF_TRY(parse_whole(text + (*text == '#'), 0, NF_MAX_KEPT - 1, &recipe->kept[REF_OPERAND]));
    recipe->kept[REF_OPERAND]++;
    return NF_OK;
}

static nf_status parse_operand(const char *text, own_step *step)
{
    const bool takes_number = step->recipe.op >= REF_ADD && step->recipe.op <= REF_MAXIMUM;
    const bool is_shape = isdigit((unsigned char)*text) ? strpbrk(text, "xX*\xc3") != NULL
                                                        : *text == '[' || *text == '(';
    step->operand = *text == '#'                ? OPERAND_KEPT
                    : is_shape || !takes_number ? OPERAND_SHAPE
                                                : OPERAND_NUMBER;
    if (step->operand == OPERAND_KEPT)
        return parse_kept(text, &step->recipe);
    if (step->operand == OPERAND_SHAPE)
        return parse_shape(text, &step->operand_shape);
    if (parse_number(text, &step->recipe.a) != NF_OK)
        return refuse("'%.64s' is no number, shape (1x4096) or kept value (#0)", text);
    return NF_OK;
}

static nf_status parse_axis(const char *text, ref_step *recipe)
{
    NF_TRY(parse_whole(text, -NF_MAX_RANK, NF_MAX_RANK - 1, &recipe->gate_axis));
    recipe->axes |= REF_AXIS(recipe->gate_axis);
    return NF_OK;
}

/* What models call some steps. The nearest name by its letters would mislead. */
static const struct {
    const char *word;
    int kind;
} other_words[] = {{"swish", NF_STEP_SILU}, {"residual", NF_STEP_ADD}, {"bias", NF_STEP_ADD},
                   {"scale", NF_STEP_MUL},  {"multiply", NF_STEP_MUL}, {"cast", NF_STEP_ROUND},
                   {"clip", NF_STEP_CLAMP}, {"rotary", NF_STEP_ROPE}};

static nf_status find_step(const char *text, bool only_activations, int *kind)
{
    const char *names[NF_STEP_KIND_COUNT] = {0};
    for (int each = NF_STEP_ZEROED + 1; each < NF_STEP_KIND_COUNT; each++)
        if (!only_activations || nf_step_kinds[each].category == NF_CATEGORY_ACTIVATION)
            names[each] = nf_step_kinds[each].name;
    const char *what = only_activations ? "activation" : "step";
    for (int i = 0; i < COUNT(other_words); i++)
        if (names[other_words[i].kind] && is_same_name(text, other_words[i].word))
            return refuse("unknown %s '%.64s'; the nearest is '%s'", what, text,
                          names[other_words[i].kind]);
    const size_t prefix = strncasecmp(text, "nf_", 3) == 0 ? 3 : 0;
    return find_name(text + prefix, what, names, COUNT(names), kind);
}

/* It has its usual arguments, which are all numbers. */
static nf_status parse_activation(const char *text, ref_step *recipe)
{
    int kind;
    NF_TRY(find_step(text, true, &kind));
    recipe->op = recipe_of(kind).op;
    for (const parameter *p = parameters_of(kind); p->name; p++)
        NF_TRY(parse_number(p->usual, p->type == ARGUMENT_A ? &recipe->a : &recipe->b));
    return NF_OK;
}

static nf_status parse_argument(argument_type type, const char *text, own_step *step)
{
    ref_step *recipe = &step->recipe;
    int outputs = 0;
    switch (type) {
    case ARGUMENT_A:
        return parse_number(text, &recipe->a);
    case ARGUMENT_B:
        return parse_number(text, &recipe->b);
    case ARGUMENT_AXIS:
    case ARGUMENT_AXES:
        return parse_axis(text, recipe);
    case ARGUMENT_OPERAND:
        return parse_operand(text, step);
    case ARGUMENT_GROUPS:
        return parse_whole(text, 1, INT32_MAX, &recipe->groups);
    case ARGUMENT_OUTPUTS:
        NF_TRY(parse_whole(text, 1, INT32_MAX, &outputs));
        recipe->outputs = outputs;
        return NF_OK;
    case ARGUMENT_SIZE:
        return parse_whole(text,
                           recipe->op == REF_CAUSAL_MASK || REF_IS_QUANTIZER(recipe->op) ? 0 : 1,
                           INT32_MAX, &step->size);
    case ARGUMENT_KEPT:
        return parse_kept(text, recipe);
    case ARGUMENT_FLOATING_DTYPE:
        return find_dtype(text, NF_FLOATING_DTYPES, &recipe->dtype);
    case ARGUMENT_QUANTIZED_DTYPE:
        return find_dtype(text, NF_QUANTIZED_DTYPES, &recipe->dtype);
    default:
        return parse_activation(text, recipe);
    }
}

/* If the argument is "name=value", finds that parameter and moves on to the value. */
static nf_status take_name(const parameter *parameters, char **argument, int *index)
{
    char *sign = strchr(*argument, '=');
    if (!sign)
        return NF_OK;
    *sign = '\0';
    const char *name = trimmed(*argument), *names[MAX_PARAMETERS];
    for (int i = 0; i < MAX_PARAMETERS; i++) {
        const argument_type type = parameters[i].type;
        const bool is_axis = parameters[i].name && (type == ARGUMENT_AXIS || type == ARGUMENT_AXES);
        names[i] = is_axis && is_same_name(name, "dim") ? "dim" : parameters[i].name;
    }
    if (is_same_name(name, "eps"))
        return refuse("leave out eps: it has no bearing on the time, and is 1e-5 here");
    NF_TRY(find_name(name, "argument", names, MAX_PARAMETERS, index));
    *argument = trimmed(sign + 1);
    return NF_OK;
}

/* `rest` is what stood in the parentheses, or NULL. */
static nf_status parse_arguments(char *rest, own_step *step)
{
    const parameter *parameters = parameters_of(step->kind);
    bool is_given[MAX_PARAMETERS] = {false};
    for (int index = 0; rest; index += parameters[index].type != ARGUMENT_AXES) {
        char *argument = next_item(&rest);
        if (parameters->name)
            NF_TRY(take_name(parameters, &argument, &index));
        if (index >= MAX_PARAMETERS || !parameters[index].name)
            return refuse("'%.64s' is an argument too many", argument);
        if (is_given[index] && parameters[index].type != ARGUMENT_AXES)
            return refuse("%s is given twice", parameters[index].name);
        is_given[index] = true;
        NF_TRY(parse_argument(parameters[index].type, argument, step));
    }
    for (int i = 0; i < MAX_PARAMETERS && parameters[i].name; i++)
        if (!is_given[i] && parameters[i].usual)
            NF_TRY(parse_argument(parameters[i].type, parameters[i].usual, step));
    return NF_OK;
}

/* Steps ---------------------------------------------------------------------------------------- */

const char *step_name(const own_step *step)
{
    return nf_step_kinds[step->kind].name;
}

static nf_status parse_step(char *text, own_step *step)
{
    char *arguments = strchr(text, '(');
    if (*text == '\0')
        return refuse("the chain lacks a step before or after a comma");
    if (arguments) {
        char *last = text + strlen(text) - 1;
        if (*last != ')')
            return refuse("'%.64s' does not end with ')'", text);
        *arguments = *last = '\0';
        arguments = trimmed(arguments + 1);
    }
    *step = (own_step){0};
    if (find_step(trimmed(text), false, &step->kind) != NF_OK)
        return refuse("%s. 'normfuse steps' lists them; commas part them, as in 'add, silu'",
                      nf_last_error());
    step->recipe = recipe_of(step->kind);
    if (step->recipe.op == REF_END)
        return refuse("%s takes a norm's records, which the command can't make", step_name(step));
    if (parse_arguments(arguments && *arguments ? arguments : NULL, step) == NF_OK)
        return NF_OK;
    char signature[96];
    describe_signature(step->kind, signature, sizeof signature);
    return refuse("%s: %s", signature, nf_last_error());
}

nf_status parse_chain(const char *text, own_chain *chain)
{
    char *copy = memcpy(ref_alloc(1, strlen(text) + 1), text, strlen(text) + 1);
    char *rest = trimmed(copy);
    nf_status status = *rest ? NF_OK : refuse("--chain needs steps, such as \"add, rms_norm\"");
    /* A comma may follow the last step. */
    for (chain->count = 0; status == NF_OK && rest && *rest; chain->count++)
        status = chain->count < NF_MAX_STEPS
                     ? parse_step(next_item(&rest), &chain->steps[chain->count])
                     : refuse("a chain has at most %d steps", NF_MAX_STEPS);
    free(copy);
    return status;
}

/* Writes one JSON document to a file, the same in every locale. */
#ifndef NF_CLI_JSON_H
#define NF_CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* Start with {.file = ...}. `key` names a member of an object, and is NULL anywhere else. */
typedef struct json_writer {
    FILE *file;
    int depth;
    bool needs_comma;
} json_writer;

void json_begin_object(json_writer *json, const char *key);
void json_end_object(json_writer *json);
void json_begin_array(json_writer *json, const char *key);
void json_end_array(json_writer *json);

/* NULL becomes null, and bytes that are not UTF-8 become U+FFFD. */
void json_string(json_writer *json, const char *key, const char *value);
/* Six significant digits; NaN and infinities become null. */
void json_number(json_writer *json, const char *key, double value);
void json_integer(json_writer *json, const char *key, int64_t value);
void json_integers(json_writer *json, const char *key, int count, const int64_t *values);
void json_bool(json_writer *json, const char *key, bool value);

#endif

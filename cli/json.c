#include "json.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The length of the well-formed multi-byte UTF-8 sequence at `text`, or 0. */
static int utf8_length(const unsigned char *text)
{
    static const uint32_t shortest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0xc0 || text[0] >= 0xf8)
        return 0;
    const int length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    uint32_t point = text[0] & (0x7fu >> length);
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fu);
    }
    const bool surrogate = point >= 0xd800 && point < 0xe000;
    return point < shortest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

static void write_quoted(FILE *file, const char *text)
{
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        const int length = *at < 0x80 ? 1 : utf8_length(at);
        if (*at == '"' || *at == '\\')
            fprintf(file, "\\%c", *at);
        else if (*at == '\n')
            fputs("\\n", file);
        else if (*at < 0x20)
            fprintf(file, "\\u%04x", *at);
        else if (length == 0)
            fputs("\\ufffd", file);
        else
            fwrite(at, 1, (size_t)length, file);
        at += length ? length : 1;
    }
    fputc('"', file);
}

static void new_line(const json_writer *json)
{
    fprintf(json->file, "\n%*s", 2 * json->depth, "");
}

static void begin_value(json_writer *json, const char *key)
{
    if (json->needs_comma)
        fputc(',', json->file);
    if (json->depth > 0)
        new_line(json);
    if (key) {
        write_quoted(json->file, key);
        fputs(": ", json->file);
    }
    json->needs_comma = true;
}

static void begin_container(json_writer *json, const char *key, char bracket)
{
    begin_value(json, key);
    fputc(bracket, json->file);
    json->depth++;
    json->needs_comma = false;
}

static void end_container(json_writer *json, char bracket)
{
    json->depth--;
    if (json->needs_comma)
        new_line(json);
    fputc(bracket, json->file);
    json->needs_comma = true;
    if (json->depth == 0)
        fputc('\n', json->file);
}

void json_begin_object(json_writer *json, const char *key)
{
    begin_container(json, key, '{');
}

void json_end_object(json_writer *json)
{
    end_container(json, '}');
}

void json_begin_array(json_writer *json, const char *key)
{
    begin_container(json, key, '[');
}

void json_end_array(json_writer *json)
{
    end_container(json, ']');
}

void json_string(json_writer *json, const char *key, const char *value)
{
    begin_value(json, key);
    if (value)
        write_quoted(json->file, value);
    else
        fputs("null", json->file);
}

void json_number(json_writer *json, const char *key, double value)
{
    begin_value(json, key);
    if (!isfinite(value)) {
        fputs("null", json->file);
        return;
    }
    /* A driver may have called setlocale, so whatever stands for the decimal point is replaced. */
    char text[48];
    snprintf(text, sizeof text, "%.6g", value);
    const size_t whole = strspn(text, "+-0123456789e");
    fwrite(text, 1, whole, json->file);
    if (text[whole])
        fprintf(json->file, ".%s", text + whole + strcspn(text + whole, "0123456789"));
}

void json_integer(json_writer *json, const char *key, int64_t value)
{
    begin_value(json, key);
    fprintf(json->file, "%" PRId64, value);
}

void json_integers(json_writer *json, const char *key, int count, const int64_t *values)
{
    begin_value(json, key);
    fputc('[', json->file);
    for (int i = 0; i < count; i++)
        fprintf(json->file, "%s%" PRId64, i ? ", " : "", values[i]);
    fputc(']', json->file);
}

void json_bool(json_writer *json, const char *key, bool value)
{
    begin_value(json, key);
    fputs(value ? "true" : "false", json->file);
}

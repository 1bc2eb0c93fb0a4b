/* The writing of a flat JSON object into a buffer of fixed size. */
#include "tf_json.h"

tf_writer tf_write_object(uint8_t *start, uint8_t *end) {
    *start = '{';
    return (tf_writer){start, start + 1, end - 1};
}

uint8_t *tf_write_end(tf_writer *writer) {
    *writer->at = '}';
    return writer->at + 1;
}

/* Writes a key or a value. Text that came over the network may be echoed, so whatever would need escaping is replaced.
 */
static void put(tf_writer *writer, const char *text, bool quoted) {
    if (quoted) *writer->at++ = '"';
    for (; *text; text++) {
        uint8_t c = (uint8_t)*text;
        *writer->at++ = c < ' ' || c > '~' || c == '"' || c == '\\' ? '?' : c;
    }
    if (quoted) *writer->at++ = '"';
}

/* Writes a key with its value, if both fit. */
static void pair(tf_writer *writer, const char *key, const char *value, bool quoted) {
    if (tf_length(key) + tf_length(value) + 6 > (size_t)(writer->end - writer->at)) return;
    if (writer->at > writer->start + 1) *writer->at++ = ',';
    put(writer, key, true);
    *writer->at++ = ':';
    put(writer, value, quoted);
}

/* Writes a number's digits so that they end at `end`, and returns their start. */
static char *digits(char *end, uint32_t value) {
    do {
        *--end = (char)('0' + value % 10);
        value /= 10;
    } while (value);
    return end;
}

void tf_write_text(tf_writer *writer, const char *key, const char *text) {
    if (text && *text) pair(writer, key, text, true);
}

void tf_write_digest(tf_writer *writer, const char *key, const tf_digest *digest) {
    char text[2 * sizeof *digest + 1];
    tf_digest_text(digest, text);
    if (tf_given(digest)) pair(writer, key, text, true);
}

void tf_write_switch(tf_writer *writer, const char *key, bool value) {
    pair(writer, key, value ? "true" : "false", false);
}

void tf_write_whole(tf_writer *writer, const char *key, uint32_t value) {
    char text[11] = {0};
    pair(writer, key, digits(text + 10, value), false);
}

void tf_write_real(tf_writer *writer, const char *key, float value) {
    char text[12] = {0};
    char *at = text + 11;
    int exponent = 0;
    if (!tf_finite(value) || value < 0) return;
    for (; value >= 1e5f; exponent++) value /= 10;
    for (; value > 0 && value < 1e4f; exponent--) value *= 10;
    uint32_t whole = (uint32_t)(value + 0.5f);
    for (; whole && whole % 10 == 0; exponent++) whole /= 10;
    if (exponent) {
        at = digits(at, (uint32_t)(exponent < 0 ? -exponent : exponent));
        if (exponent < 0) *--at = '-';
        *--at = 'e';
    }
    pair(writer, key, digits(at, whole), false);
}

/* Flat JSON objects. They are read a byte at a time, so a message may be longer than any buffer. */
#ifndef TF_JSON_H
#define TF_JSON_H

#include "tf_basics.h"

/* Starts to read a message, and sets its fields to their defaults. */
void tf_json_begin(tf_json *json, tf_message *message);
/* Reads the message's next bytes. Unknown keys and nulls are passed over, and text is cut to fit its field. */
void tf_json_feed(tf_json *json, tf_message *message, const uint8_t *bytes, uint32_t size);
/* Says whether what was fed is one whole object, with a value of the right kind for each known key. */
bool tf_json_whole(const tf_json *json);

/* A writer fills a buffer with one object. A field that does not fit is left out, so write the important ones first. */
typedef struct {
    uint8_t *start, *at, *end;
} tf_writer;

tf_writer tf_write_object(uint8_t *start, uint8_t *end);
void tf_write_text(tf_writer *writer, const char *key, const char *text);
void tf_write_digest(tf_writer *writer, const char *key, const tf_digest *digest);
void tf_write_switch(tf_writer *writer, const char *key, bool value);
void tf_write_whole(tf_writer *writer, const char *key, uint32_t value);
/* Writes a number to five significant digits. It is left out if it is negative or not finite. */
void tf_write_real(tf_writer *writer, const char *key, float value);
/* Closes the object, and returns its end. */
uint8_t *tf_write_end(tf_writer *writer);

#endif

/* A state machine that reads a flat JSON object into a tf_message. */
#include "tf_json.h"
#include "tf_wide.h"

/* Digits beyond these are dropped, and powers of ten beyond this give the same float. */
#define MOST_DIGITS 100000000000000000
#define LARGEST_POWER 99

enum { OPENING, FIRST_KEY, NEXT_KEY, KEY, COLON, VALUE, QUOTED, BARE, COMMA, CLOSED, BROKEN };
enum { TEXT, DIGEST, SWITCH, WHOLE, REAL, PRECISE };

/* This lists each key, with its member of tf_message and its kind. */
#define FIELDS(X)                                                                                                      \
    X(id, name, TEXT) X(task, name, TEXT) X(run, name, TEXT) X(catalog, blob, DIGEST) X(used, used, TEXT)              \
    X(kind, kind, TEXT) X(tier, tier, TEXT) X(measure, measure, TEXT) X(slice, slice, TEXT) X(codec, codec, TEXT)      \
    X(nested, nested, TEXT) X(curved, curved, TEXT) X(blob, blob, DIGEST) X(weights, weights, DIGEST)                  \
    X(check, check, DIGEST) X(patch, patch, DIGEST) X(norm, norm, DIGEST) X(table, table, DIGEST)                      \
    X(size, size, WHOLE) X(patch_size, patch_size, WHOLE) X(table_size, table_size, WHOLE) X(offset, offset, WHOLE)    \
    X(count, count, WHOLE) X(chunk, chunk, WHOLE) X(slowdown, slowdown, WHOLE) X(seed, seed, WHOLE)                    \
    X(batch, batch, WHOLE) X(samples, samples, WHOLE) X(epochs, epochs, WHOLE) X(steps, steps, WHOLE)                  \
    X(bits, bits, WHOLE) X(every, every, REAL) X(seconds, seconds, REAL) X(reserve, reserve, REAL)                     \
    X(holdout, holdout, REAL) X(lr, lr, REAL) X(momentum, momentum, REAL) X(decay, decay, REAL) X(clip, clip, REAL)    \
    X(proximal, proximal, REAL) X(feedback, feedback, REAL) X(density, density, PRECISE) X(alone, alone, SWITCH)       \
    X(mask_loss, mask_loss, SWITCH) X(mask_rows, mask_rows, SWITCH) X(limit, limit, REAL)                              \
    X(survey, survey, SWITCH) X(classes, classes, SWITCH) X(quiet, quiet, SWITCH) X(overlap, overlap, WHOLE)            \
    X(optimizer, optimizer, TEXT) X(beta2, beta2, REAL) SPLIT_FIELDS(X) PASS_FIELDS(X)
#if TF_SPLIT
#define SPLIT_FIELDS(X) X(cut_bits, cut_bits, WHOLE) X(step, count, WHOLE)
#else
#define SPLIT_FIELDS(X)
#endif
#if TF_PASSES
#define PASS_FIELDS(X)                                                                                                 \
    X(head, blob, DIGEST) X(moments, moments, SWITCH) X(features, features, SWITCH) X(fit, fit, SWITCH)
#else
#define PASS_FIELDS(X)
#endif

/* A field is the kind, size and offset of one member of tf_message. */
typedef struct {
    uint8_t kind, size;
    uint16_t at;
} field;

#define KEY_OF(key, name, kind) #key "\0"
#define PLACE(key, name, kind) {kind, sizeof((tf_message *)0)->name, offsetof(tf_message, name)},

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

/* A number is `digits` times ten to the power of `exponent`. */
typedef struct {
    int64_t digits;
    int exponent;
} decimal;

/* Reads a whole text as a number, and says whether it is one. No field can be negative, so a minus is refused. */
static bool read_decimal(const char *text, decimal *number) {
    bool is_fraction = false;
    if (!is_digit(*text)) return false;
    for (; is_digit(*text) || (*text == '.' && !is_fraction); text++) {
        if (*text == '.') {
            is_fraction = true;
            continue;
        }
        if (number->digits < MOST_DIGITS) number->digits = 10 * number->digits + (*text - '0');
        else number->exponent++;
        if (is_fraction) number->exponent--;
    }
    if (*text == 'e' || *text == 'E') {
        bool negative = *++text == '-';
        int stated = 0;
        if (negative || *text == '+') text++;
        while (is_digit(*text) && stated < 100) stated = 10 * stated + (*text++ - '0');
        number->exponent += negative ? -stated : stated;
    }
    return !*text;
}

/* Converts a decimal to a tf_wide. A short decimal comes out as the nearest double. */
static tf_wide value_of(const decimal *number) {
    tf_wide digits = tf_wide_from(number->digits, 0);
    tf_wide power = TF_WIDE_ONE;
    uint32_t tens = tf_min((uint32_t)(number->exponent < 0 ? -number->exponent : number->exponent), LARGEST_POWER);
    while (tens--) power = tf_wide_multiply(power, tf_wide_from_whole(10));
    return number->exponent < 0 ? tf_wide_divide(digits, power) : tf_wide_multiply(digits, power);
}

static bool read_digest(const char *text, uint8_t *bytes) {
    for (unsigned i = 0; i < 2 * sizeof(tf_digest); i++, text++) {
        if (!is_digit(*text) && (*text < 'a' || *text > 'f')) return false;
        bytes[i / 2] = (uint8_t)(bytes[i / 2] << 4 | (is_digit(*text) ? *text - '0' : *text - 'a' + 10));
    }
    return !*text;
}

/* Writes the value that has been read to its member, and says whether it is of the right kind. */
static bool convert(const tf_json *json, const field *wanted, void *to) {
    if (wanted->kind == TEXT) {
        memcpy(to, json->value, wanted->size - 1u);
        return true;
    }
    if (json->quoted) return wanted->kind == DIGEST && read_digest(json->value, to);
    if (wanted->kind == SWITCH) {
        bool is_true = tf_equal(json->value, "true");
        *(bool *)to = is_true;
        return is_true || tf_equal(json->value, "false");
    }
    decimal number = {0, 0};
    if (wanted->kind == DIGEST || json->value_size == TF_TOKEN || !read_decimal(json->value, &number)) return false;
    if (wanted->kind == WHOLE) {
        *(uint32_t *)to = (uint32_t)number.digits;
        return !number.exponent && number.digits <= UINT32_MAX;
    }
    tf_wide value = value_of(&number);
    float rough = tf_wide_to_float(value);
    if (wanted->kind == REAL) *(float *)to = rough;
    else *(tf_wide *)to = value;
    return rough <= 1e30f;
}

/* Stores the value that has been read, if its key is known, and returns the next state. */
static uint8_t store(const tf_json *json, tf_message *message) {
    if (!json->quoted && tf_equal(json->value, "null")) return COMMA;
    static const field PLACES[] = {FIELDS(PLACE)};
    const field *place = PLACES;
    for (const char *key = FIELDS(KEY_OF); *key; key += tf_length(key) + 1, place++)
        if (tf_equal(key, json->key)) return convert(json, place, (char *)message + place->at) ? COMMA : BROKEN;
    return COMMA;
}

static void append(char *text, uint8_t *size, size_t room, char c) {
    if (*size < room - 1) text[(*size)++] = c;
}

/* Takes one character within quotes, and returns the next state. */
static uint8_t in_string(tf_json *json, tf_message *message, char c) {
    bool ends = c == '"' && !json->escaped;
    json->escaped = c == '\\' && !json->escaped;
    if (ends) return json->state == KEY ? COLON : store(json, message);
    if (json->state == KEY) append(json->key, &json->key_size, sizeof json->key, c);
    else append(json->value, &json->value_size, sizeof json->value, c);
    return c ? json->state : BROKEN;
}

/* Takes one character, and returns the next state. */
static uint8_t after(tf_json *json, tf_message *message, char c) {
    bool bare = is_digit(c) || (c >= 'a' && c <= 'z') || c == '-' || c == '+' || c == '.' || c == 'E';
    uint8_t state = json->state;
    if (state == KEY || state == QUOTED) return in_string(json, message, c);
    if (bare && (state == VALUE || state == BARE)) {
        append(json->value, &json->value_size, sizeof json->value, c);
        return BARE;
    }
    if (state == BARE) state = store(json, message);
    if (c == ' ' || c == '\n' || c == '\r' || c == '\t') return state;
    if (c == '"' && (state == FIRST_KEY || state == NEXT_KEY)) {
        memset(json, 0, sizeof *json);
        return KEY;
    }
    if (c == '"' && state == VALUE) {
        json->quoted = true;
        return QUOTED;
    }
    if (c == '{' && state == OPENING) return FIRST_KEY;
    if (c == ':' && state == COLON) return VALUE;
    if (c == ',' && state == COMMA) return NEXT_KEY;
    return c == '}' && (state == FIRST_KEY || state == COMMA) ? CLOSED : BROKEN;
}

void tf_json_begin(tf_json *json, tf_message *message) {
    memset(json, 0, sizeof *json);
    memset(message, 0, sizeof *message);
    message->density = TF_WIDE_ONE;
    message->bits = 32;
    message->count = 1;
    message->slowdown = 1;
}

void tf_json_feed(tf_json *json, tf_message *message, const uint8_t *bytes, uint32_t size) {
    while (size--) {
        uint8_t state = after(json, message, (char)*bytes++);
        json->state = state;
    }
}

bool tf_json_whole(const tf_json *json) { return json->state == CLOSED; }

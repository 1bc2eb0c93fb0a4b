/* The decoding of downloaded vectors, in place and with every length checked. */
#include "tf_codec.h"

/* These are the forms of a run of weights. */
enum { FLOATS, INTEGERS, CHANGES, HELD };
#define WEIGHTS 4
#define RUN_HEADER 6
#define LARGEST_NUMBER (1u << 26)

typedef struct {
    const uint8_t *at, *end;
} reader;

/* Returns the blob's next `size` bytes, or NULL if it ends first. */
static const uint8_t *take(reader *blob, uint32_t size) {
    if (size > (size_t)(blob->end - blob->at)) return NULL;
    blob->at += size;
    return blob->at - size;
}

/* A list of Rice-coded numbers, whose parts have all been seen to lie within the blob. */
typedef struct {
    const uint8_t *widths, *low, *unary;
    uint32_t count, blocks;
    /* The next number's index, the Rice parameter in force, and how far the two parts have been read, in bits. */
    uint32_t index, width, low_at, unary_at;
} list;

/* Reads number `at` from `width` bit planes, each of which is `count` bits long. */
static uint32_t from_planes(const uint8_t *planes, uint32_t at, uint32_t count, uint32_t width) {
    uint32_t number = 0;
    while (width--) number = number << 1 | tf_bit(planes, at + width * count);
    return number;
}

/* Takes a list of `count` numbers from the blob, and says whether all of it was there. */
static bool open_list(list *numbers, reader *blob, uint32_t count) {
    memset(numbers, 0, sizeof *numbers);
    if (!count) return true;
    const uint8_t *form = take(blob, 1);
    if (!form || *form > TF_IN_BLOCKS) return false;
    numbers->count = count;
    uint32_t low_bits = 0;
    if (*form == TF_IN_BLOCKS) {
        numbers->blocks = (count + TF_RICE_BLOCK - 1) / TF_RICE_BLOCK;
        numbers->widths = take(blob, tf_whole_bytes(TF_PARAMETER_BITS * numbers->blocks));
        if (!numbers->widths) return false;
        for (uint32_t block = 0; block < numbers->blocks; block++)
            low_bits += TF_RICE_BLOCK * from_planes(numbers->widths, block, numbers->blocks, TF_PARAMETER_BITS);
    } else {
        numbers->width = *form;
        low_bits = count * numbers->width;
    }
    numbers->low = take(blob, tf_whole_bytes(low_bits));
    if (!numbers->low) return false;
    /* Each number's unary part ends with a set bit. */
    numbers->unary = blob->at;
    for (uint32_t bit = 0; count; bit++) {
        if (bit % 8 == 0 && !take(blob, 1)) return false;
        if (tf_bit(numbers->unary, bit)) count--;
    }
    return true;
}

/* Returns the list's next number. LARGEST_NUMBER stands for anything as large, and for the list's end. */
static uint32_t next(list *numbers) {
    if (numbers->index == numbers->count) return LARGEST_NUMBER;
    uint32_t index = numbers->index++;
    uint32_t quotient = 0;
    uint32_t stride = numbers->count;
    if (numbers->widths) {
        if (index % TF_RICE_BLOCK == 0) {
            numbers->low_at += TF_RICE_BLOCK * numbers->width;
            numbers->width = from_planes(numbers->widths, index / TF_RICE_BLOCK, numbers->blocks, TF_PARAMETER_BITS);
        }
        index = numbers->low_at + index % TF_RICE_BLOCK;
        stride = TF_RICE_BLOCK;
    }
    while (!tf_bit(numbers->unary, numbers->unary_at++)) quotient++;
    if (quotient > LARGEST_NUMBER >> numbers->width) return LARGEST_NUMBER;
    uint32_t remainder = from_planes(numbers->low, index, stride, numbers->width);
    return tf_min(quotient << numbers->width | remainder, LARGEST_NUMBER);
}

/* Rounds to the nearest whole number, and a half to the even one. It adds 2^23, at which a float has no room for a
 * fraction.
 */
static float nearest(float x) {
    const float whole = x < 0 ? -8388608.0f : 8388608.0f;
    volatile float sum = x + whole;
    return fabsf(x) < fabsf(whole) ? sum - whole : x;
}

/* Decodes a run of quantized weights, or with `changes` of differences from those in `out`. Every operation here is
 * exact, so the result is the gateway's to the bit.
 */
static bool decode_integers(reader *blob, float *out, uint32_t size, bool changes, int exponent) {
    const uint8_t *header = take(blob, 4);
    list gaps, codes;
    if (!header || (const uint8_t *)(out + size) > header || exponent < -126 || exponent > 126) return false;
    uint32_t count = tf_get32(header);
    if (count > size || !open_list(&gaps, blob, tf_min(count, size - count)) || !open_list(&codes, blob, count))
        return false;
    float step = tf_power_of_two(exponent);
    float inverse = tf_power_of_two(-exponent);
    uint32_t listed_at = next(&gaps);
    uint32_t listed = 0;
    for (uint32_t i = 0; i < size; i++) {
        bool is_listed = i == listed_at;
        float integer = changes ? nearest(out[i] * inverse) : 0;
        if (is_listed) {
            listed++;
            listed_at += 1 + next(&gaps);
        }
        /* The list has the places of the entries that are not zero, or of those that are, whichever are fewer. */
        if (is_listed == (2 * count <= size)) {
            uint32_t code = next(&codes);
            float change = (float)(code / 2 + 1);
            integer += code % 2 ? -change : change;
        }
        out[i] = integer * step + 0.0f;
    }
    return listed == gaps.count;
}

static bool decode_floats(reader *blob, float *out, uint32_t size) {
    const uint8_t *floats = take(blob, 4 * size);
    if (!floats || (const uint8_t *)out > floats) return false;
    for (; size--; floats += 4) {
        uint32_t bits = tf_get32(floats);
        memcpy(out++, &bits, sizeof bits);
    }
    return true;
}

/* Decodes runs until they have covered `left` weights. Only a patch may refer to the weights that `out` holds. */
static bool decode_runs(reader *blob, float *out, uint32_t left, bool patch) {
    while (left) {
        const uint8_t *header = take(blob, RUN_HEADER);
        if (!header) return false;
        uint32_t size = tf_get32(header);
        uint32_t form = header[4];
        if (!size || size > left || form > (patch ? HELD : INTEGERS)) return false;
        if (form == FLOATS) {
            if (!decode_floats(blob, out, size)) return false;
        } else if (form != HELD) {
            if (!decode_integers(blob, out, size, form == CHANGES, (int8_t)header[5])) return false;
        }
        out += size;
        left -= size;
    }
    return true;
}

bool tf_decode(const uint8_t *bytes, uint32_t size, float *out, uint32_t length, bool patch) {
    reader blob = {bytes, bytes + size};
    if (!take(&blob, 5) || tf_get32(bytes + 1) != length) return false;
    if (*bytes == TF_TOP_K) {
        if (!take(&blob, TF_DENSE_HEADER - 5) || tf_get32(bytes + 5) != length || bytes[9] != TF_FLOAT_BITS)
            return false;
        if (!decode_floats(&blob, out, length)) return false;
    } else if (*bytes != WEIGHTS || !decode_runs(&blob, out, length, patch)) {
        return false;
    }
    for (uint32_t i = 0; i < length; i++)
        if (!tf_finite(out[i])) return false;
    return blob.at == blob.end;
}

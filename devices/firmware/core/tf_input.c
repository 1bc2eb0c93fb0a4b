/* The augmentation and scaling that turn a raw sample into a model's input. */
#include "tf_pass.h"

/* The streams of random draws below this one are those of the stages' dropout. */
#define FIRST_STREAM 256

/* Moves an image in place, so that each value is read before it is overwritten. The gap is filled with zeros. */
static void shift(float *x, const tf_dims *dims, int32_t down, int32_t right) {
    int32_t width = dims->width;
    int32_t height = dims->height;
    int32_t size = (int32_t)tf_volume(dims);
    int32_t by = down * width + right;
    for (int32_t i = 0; i < size; i++) {
        int32_t at = by >= 0 ? i : size - 1 - i;
        int32_t column = at % width + right;
        int32_t line = at / width % height + down;
        bool is_inside = column >= 0 && column < width && line >= 0 && line < height;
        x[at] = is_inside ? x[at + by] : 0;
    }
}

/* Draws a shift of up to `most` places either way, along an axis of that size. */
static int32_t offset(uint32_t random, int32_t most, int32_t size) {
    int32_t by = size > 1 ? (int32_t)(random % (uint32_t)(2 * most + 1)) - most : 0;
    if (by < -size) return -size;
    return by > size ? size : by;
}

/* Mirrors an image from left to right. */
static void flip(float *x, uint32_t values, uint32_t width) {
    for (float *line = x; line < x + values; line += width)
        for (float *a = line, *b = line + width - 1; a < b; a++, b--) {
            float kept = *a;
            *a = *b;
            *b = kept;
        }
}

/* Returns the sum of four uniform draws, scaled to a standard deviation of 1. It stands in for a Gaussian. */
static float bell(uint32_t random) {
    return ((float)((random & 255) + (random >> 8 & 255) + (random >> 16 & 255) + (random >> 24)) - 510) / 147.8f;
}

static const float *target_means(const tf_table *table) { return tf_means(table) + 2 * table->scales; }

float tf_unscaled(const tf_table *table, uint32_t output, float value) {
    const float *mean = target_means(table) + output % table->target_scales;
    return table->regression ? value * mean[table->target_scales] + *mean : value;
}

/* Replaces each code by a one among zeros, from the last to the first. A value that is no code takes the last place. */
static void spread_codes(const tf_shape *shape, float *x) {
    const tf_table *table = shape->table;
    float *to = x + shape->features;
    for (uint32_t i = shape->values; i--;) {
        uint32_t size = tf_code_sizes(table)[tf_channel_of(table, i, table->flags & TF_TAKES_CHANNELS_LAST)];
        float value = x[i];
        if (!size) *--to = value;
        if (!(value >= 0 && value < (float)size)) value = (float)size - 1;
        while (size--) *--to = value == (float)size ? 1.0f : 0.0f;
    }
}

/* A missing value is NaN, and becomes the mean. */
static inline float or_mean(float scaled) { return scaled == scaled ? scaled : 0; }

/* Standardizes a sample whose channels come first, and adds any noise. Codes stay as they are. */
static void scale(const tf_shape *shape, float *x, float noise, uint32_t key) {
    const tf_table *table = shape->table;
    uint32_t run = shape->values / table->scales;
    uint32_t at = 0;
    bool is_plain = !tf_has_codes(table) && !(noise > 0);
    if (TF_FAST && is_plain && run == 1) { /* Each of a table's columns has its own mean. */
        for (const float *mean = tf_means(table), *end = mean + table->scales; mean < end; mean++, x++)
            *x = or_mean((*x - *mean) * (1 / mean[table->scales]));
        return;
    }
    for (const float *mean = tf_means(table); mean < tf_means(table) + table->scales; mean++) {
        float centre = *mean;
        float inverse = 1 / mean[table->scales];
        if (TF_FAST && is_plain) {
            TF_REPEAT(run, (*x = or_mean((*x - centre) * inverse), x++));
            continue;
        }
        for (uint32_t end = at + run; at < end; at++) {
            if (tf_holds_codes(table, tf_channel_of(table, at, false))) continue;
            float value = (x[at] - centre) * inverse;
            if (noise > 0) value += noise * bell(tf_mix(key + at));
            x[at] = or_mean(value);
        }
    }
}

/* Keeps what an autoencoder should rebuild: the scaled sample with no noise, in the order in which it was read. A
 * missing value stays NaN.
 */
static void keep_original(const tf_shape *shape, const float *x, float *original) {
    const tf_table *table = shape->table;
    for (uint32_t at = 0; at < shape->values; at++) {
        const float *mean = tf_means(table) + tf_channel_of(table, at, false) % table->scales;
        original[at] = (x[at] - *mean) / mean[table->scales];
    }
    if (table->flags & TF_READS_CHANNELS_LAST) tf_transpose(original, table->input.channels, tf_plane(&table->input));
}

void tf_prepare(const tf_pass *pass) {
    const tf_table *table = pass->shape.table;
    const tf_dims *dims = &table->input;
    float *x = tf_sample(pass);
    float *y = tf_target(pass, pass->rows);
    uint32_t key = tf_key(pass, FIRST_STREAM + tf_place_of(pass, pass->rows));
    bool augments = pass->mode <= TF_POLL;
    if (table->flags & TF_READS_CHANNELS_LAST) tf_transpose(x, tf_plane(dims), dims->channels);
    if (augments && table->crop) {
        int32_t down = offset(tf_mix(key), table->crop, dims->height);
        int32_t right = offset(tf_mix(key + 1), table->crop, dims->width);
        shift(x, dims, down, right);
    }
    if (augments && table->flip && tf_mix(key + 2) & 1) flip(x, pass->shape.values, dims->width);
    if (tf_is_autoencoder(table)) keep_original(&pass->shape, x, tf_original(pass, pass->rows));
    scale(&pass->shape, x, augments ? table->noise : 0, key + 3);
    if (table->flags & TF_TAKES_CHANNELS_LAST) tf_transpose(x, dims->channels, tf_plane(dims));
    if (tf_has_codes(table)) spread_codes(&pass->shape, x);
    /* Only the loss needs scaled targets. Scores compare unscaled ones. */
    if (!augments || !table->regression) return;
    for (uint32_t i = 0; i < table->outputs; i++) {
        const float *mean = target_means(table) + i % table->target_scales;
        y[i] = (y[i] - *mean) / mean[table->target_scales];
    }
}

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

void tf_prepare(const tf_pass *pass) {
    const tf_table *table = pass->shape.table;
    const tf_dims *dims = &table->input;
    float *x = tf_input(pass, pass->rows);
    float *y = tf_target(pass, pass->rows);
    uint32_t key = tf_key(pass, FIRST_STREAM + pass->rows);
    uint32_t run = pass->shape.values / table->scales;
    bool augments = pass->mode <= TF_POLL;
    bool noisy = augments && table->noise > 0;
    if (augments && table->crop) {
        int32_t down = offset(tf_mix(key), table->crop, dims->height);
        int32_t right = offset(tf_mix(key + 1), table->crop, dims->width);
        shift(x, dims, down, right);
    }
    if (augments && table->flip && tf_mix(key + 2) & 1) flip(x, pass->shape.values, dims->width);
    key += 3;
    for (const float *mean = tf_means(table); mean < tf_means(table) + table->scales; mean++) {
        float centre = *mean;
        float inverse = 1 / mean[table->scales];
        for (float *end = x + run; x < end; x++) {
            float value = (*x - centre) * inverse;
            if (noisy) value += table->noise * bell(tf_mix(key++));
            *x = value == value ? value : 0; /* A missing value is NaN, and becomes the mean. */
        }
    }
    /* Only the loss needs scaled targets. Scores compare unscaled ones. */
    if (!augments || !table->regression) return;
    for (uint32_t i = 0; i < table->outputs; i++) {
        const float *mean = target_means(table) + i % table->target_scales;
        y[i] = (y[i] - *mean) / mean[table->target_scales];
    }
}

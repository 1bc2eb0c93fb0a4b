/* What the device's samples look like, for the gateway to compare with the fleet's. All values here are scaled. */
#include "tf_survey.h"

#include "tf_pass.h"
#include "tf_score.h"
#include "tf_sections.h"

#define FEWEST_SAMPLES 16

/* Returns the channel of one of a sample's values, as they were read. */
static uint32_t channel_of(const tf_table *table, uint32_t value) {
    return tf_channel_of(table, value, table->flags & TF_READS_CHANNELS_LAST);
}

/* Standardizes one value of a channel. `means` has `count` entries, and then as many standard deviations. */
static float scaled(float value, const float *means, uint32_t count, uint32_t channel) {
    const float *mean = means + channel % count;
    return (value - *mean) / mean[count];
}

/* A category's code counts as missing, since its size means nothing. */
static float scaled_input(const tf_table *table, const float *x, uint32_t at) {
    uint32_t channel = channel_of(table, at);
    return tf_holds_codes(table, channel) ? NAN : scaled(x[at], tf_means(table), table->scales, channel);
}

static uint32_t count_bands(const tf_table *table) { return tf_min(table->input.channels, TF_MOST_BANDS); }

/* Says whether the targets are measured values, which have a band of their own after the channels'. */
static bool has_target_band(const tf_table *table) {
    return table->regression && !tf_is_multi_label(table) && !tf_is_autoencoder(table);
}

static inline float greater(float a, float b) { return b > a ? b : a; }

/* Says whether a whole channel stays within the limit and the peak so far, which is quicker than scaling each value. */
static bool is_usual(const tf_training *training, const float *x, uint32_t count, uint32_t channel) {
    const tf_table *table = training->pass.shape.table;
    const float *mean = tf_means(table) + channel % table->scales;
    float farthest = 0;
    TF_REPEAT(count, farthest = greater(farthest, fabsf(*x++ - *mean)));
    farthest /= fabsf(mean[table->scales]);
    return farthest <= training->limit && farthest <= fabsf(training->survey.header.peak);
}

bool tf_is_beyond(tf_training *training, const float *x) {
    const tf_shape *shape = &training->pass.shape;
    tf_survey *survey = &training->survey;
    bool beyond = false;
    uint32_t plane = TF_FAST && !(shape->table->flags & TF_READS_CHANNELS_LAST) ? tf_plane(&shape->table->input) : 1;
    for (uint32_t at = 0; at < shape->values; at++) {
        if (plane > 1 && at % plane == 0 && is_usual(training, x + at, plane, at / plane)) {
            at += plane - 1;
            continue;
        }
        float value = scaled_input(shape->table, x, at);
        if (fabsf(value) > training->limit) beyond = true;
        if (fabsf(value) > fabsf(survey->header.peak)) {
            survey->header.peak = value;
            survey->header.peak_channel = channel_of(shape->table, at);
        }
    }
    return beyond;
}

/* Adds a value to a band by Welford's method, in which a large mean does not cancel the variance. A missing value is
 * passed over.
 */
static void pool(tf_band *band, float value) {
    if (value != value) return;
    float gap = value - band->mean;
    band->count++;
    band->mean += gap / (float)band->count;
    band->squares += gap * (value - band->mean);
}

void tf_survey_sample(tf_training *training, const float *x, const float *y) {
    const tf_table *table = training->pass.shape.table;
    tf_survey *survey = &training->survey;
    uint32_t bands = count_bands(table);
    if (tf_marks_anomaly(table, y)) return;
    for (uint32_t at = 0; at < training->pass.shape.values; at++)
        pool(survey->bands + channel_of(table, at) * bands / table->input.channels, scaled_input(table, x, at));
    if (!table->regression) {
        survey->classes[(uint32_t)*y % TF_MOST_BANDS]++;
        return;
    }
    const float *target_means = tf_means(table) + 2 * table->scales;
    for (uint32_t at = 0; at < table->outputs; at++)
        pool(survey->bands + bands, scaled(y[at], target_means, table->target_scales, at));
}

void tf_note_guesses(tf_training *training) {
    const tf_pass *pass = &training->pass;
    tf_survey *survey = &training->survey;
    for (uint32_t row = 0; row < pass->rows && survey->guessed < TF_MOST_GUESSES; row++) {
        uint8_t *pair = survey->in_turn.guesses[survey->guessed++];
        pair[0] = (uint8_t)*tf_target(pass, row);
        pair[1] = (uint8_t)tf_likeliest(pass, row);
    }
}

uint8_t *tf_put_survey(tf_training *training, uint8_t *section) {
    const tf_table *table = training->pass.shape.table;
    tf_survey *survey = &training->survey;
    if (survey->guessed) section = tf_put_section(section, "guesses", survey->in_turn.guesses, 2 * survey->guessed);
    if (survey->header.samples < FEWEST_SAMPLES) return section;

    uint8_t *at = tf_put_section(section, "inputs", &survey->header, sizeof survey->header);
    const tf_band *end = survey->bands + count_bands(table);
    if (has_target_band(table)) end++;
    for (const tf_band *band = survey->bands; band < end; band++) {
        float mean = band->count >= FEWEST_SAMPLES ? band->mean : NAN;
        float deviation = sqrtf(band->squares / (float)band->count);
        at = tf_put32(tf_put32(at, tf_get32(&mean)), tf_get32(&deviation));
    }
    uint32_t size = table->regression ? 0 : 4 * tf_min(table->outputs, TF_MOST_BANDS);
    memcpy(at, survey->classes, size);
    return tf_close_section(section, at + size);
}

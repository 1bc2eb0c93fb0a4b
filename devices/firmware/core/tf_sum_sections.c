/* Each section is written a little before the sums that it is made from, so the upload needs no room of its own. */
#include "tf_sum_sections.h"

#include "tf_head.h"
#include "tf_pass.h"
#include "tf_quota.h"
#include "tf_sections.h"
#include "tf_sums.h"

/* A correlation that travels in one byte is a multiple of one over this. */
#define LEVELS 127

bool tf_sums_are_finite(const tf_client *client) {
    for (const float *sum = client->training.sums.room; sum < client->training.weights; sum++)
        if (!tf_finite(*sum)) return false;
    return true;
}

/* Copies floats to an earlier place, which may overlap them, and returns its end. */
static uint8_t *put_floats(uint8_t *at, const float *values, uint32_t count) {
    while (count--) at = tf_put32(at, tf_get32(values++));
    return at;
}

/* Returns how many classes have features to send.
 * A pass that was cut short may have a few samples of a class in the scatter. They cannot be taken out, so none go.
 */
static uint32_t classes_to_send(const float *row, uint32_t classes, uint32_t width) {
    uint32_t present = 0;
    for (; classes--; row += width) {
        if (row[TF_ROW_SAMPLES] >= TF_FEWEST_SUMMED) present++;
        else if (row[TF_ROW_SAMPLES] > 1) return 0;
    }
    return present;
}

/* Writes the entries below the scatter's diagonal as correlations. With `brief`, each takes one byte. */
static uint8_t *put_correlations(uint8_t *at, const float *below, const float *spreads, uint32_t features, bool brief) {
    for (uint32_t line = 0; line < features; line++) {
        for (uint32_t i = 0; i < line; i++) {
            float correlation = *below++ / spreads[line] / spreads[i];
            if (correlation > 1) correlation = 1;
            if (correlation < -1) correlation = -1;
            if (brief) *at++ = (uint8_t)((int)(LEVELS * correlation + LEVELS + 0.5f) - LEVELS);
            else at = put_floats(at, &correlation, 1);
        }
    }
    return at;
}

static uint8_t *put_features(const tf_client *client, uint8_t *section) {
    const tf_sums *sums = &client->training.sums;
    const tf_table *table = client->training.pass.shape.table;
    uint32_t features = tf_folded(table);
    uint32_t width = TF_ROW_MEANS + features;
    uint32_t present = classes_to_send(sums->rows, table->outputs, width);
    if (!present) return section;
    uint8_t *at = tf_put32(tf_open_section(section, "features/", client->task.tier), present);
    float *row = sums->rows;
    for (uint32_t label = 0; label < table->outputs; label++, row += width) {
        row[TF_ROW_LABEL] = (float)label;
        if (row[TF_ROW_SAMPLES] >= TF_FEWEST_SUMMED) at = put_floats(at, row, width);
    }

    /* The diagonal is about to be overwritten, so its roots take the place of the gaps. */
    const float *diagonal = row;
    float *spreads = sums->fit + TF_FIT_COLUMNS * table->outputs;
    for (uint32_t i = 0; i < features; i++) spreads[i] = diagonal[i] > 0 ? sqrtf(diagonal[i]) : 1;
    at = put_floats(at, diagonal, features);
    at = put_correlations(at, diagonal + features, spreads, features, tf_given(&client->task.check));
    return tf_close_section(section, at);
}

static uint8_t *put_float_section(uint8_t *section, const char *name, const float *values, uint32_t count) {
    return tf_close_section(section, put_floats(tf_open_section(section, name, ""), values, count));
}

uint8_t *tf_put_sums(const tf_client *client) {
    const tf_sums *sums = &client->training.sums;
    uint32_t classes = client->training.pass.shape.table->outputs;
    uint8_t *at = (uint8_t *)sums->room;
    if (client->training.kind == TF_COUNT) at = put_float_section(at, "counts", sums->counts, classes);
    if (client->task.features) at = put_features(client, at);
    if (client->task.fit) at = put_float_section(at, "fit", sums->fit, TF_FIT_COLUMNS * classes);
    return at;
}

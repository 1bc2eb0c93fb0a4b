/* Each task's loss, and its gradient at the outputs. */
#include "tf_pass.h"

/* Returns one sample's mean squared error, and writes its gradient, times `share`, to `back`. */
static float squared_error(const float *out, const float *y, float *back, uint32_t count, float share) {
    for (uint32_t i = 0; i < count; i++) back[i] = out[i] - y[i];
    float loss = tf_dot(back, back, count) / (float)count;
    for (uint32_t i = 0; i < count; i++) back[i] *= 2 * share / (float)count;
    return loss;
}

/* Returns one sample's squared distance from its one-hot label, and writes its gradient to `back`. */
static float distance_from_label(const float *out, uint32_t label, float *back, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) back[i] = 2 * (i == label ? out[i] - 1 : out[i]);
    return tf_dot(back, back, count) / 4;
}

/* Returns the samples that the loss is a mean of. The size of a batch that goes in parts is known only at its end. */
static inline float averaged(const tf_pass *pass) { return tf_accumulates(pass) ? 1 : (float)pass->rows; }

static bool is_unmasked(const tf_pass *pass, uint32_t label) { return !pass->mask || tf_bit(pass->mask, label); }

/* Returns one sample's cross-entropy, and writes its share of the batch's gradient to `back`.
 * HeteroFL's masked loss sets the logit of an absent class to zero.
 */
static float cross_entropy(const float *out, uint32_t label, float *back, uint32_t count, const tf_pass *pass) {
    float greatest = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        back[i] = out[i];
        if (!is_unmasked(pass, i)) back[i] *= 0; /* A logit that is not finite still shows in the loss. */
        if (back[i] > greatest) greatest = back[i];
    }
    float picked = back[label] - greatest;
    for (uint32_t i = 0; i < count; i++) back[i] = tf_exp(back[i] - greatest);
    float total = tf_sum(back, count);
    for (uint32_t i = 0; i < count; i++) {
        float error = back[i] / total;
        if (i == label) error -= 1;
        back[i] = is_unmasked(pass, i) ? error / averaged(pass) : 0;
    }
    return tf_log(total) - picked;
}

/* Returns the mean binary cross-entropy of one sample's logits, and writes its gradient, times `share`, to `back`.
 * `weights` has the weight of a target of 1 for each logit, or is NULL for none.
 */
static float binary_cross_entropy(const float *out, const float *y, const float *weights, float *back, uint32_t count,
                                  float share) {
    float loss = 0;
    for (uint32_t i = 0; i < count; i++) {
        float for_yes = weights ? weights[i] * y[i] : y[i];
        float for_no = 1 - y[i];
        float lesser_odds = tf_exp(-fabsf(out[i]));
        float probability = (out[i] < 0 ? lesser_odds : 1) / (1 + lesser_odds);
        loss += (for_yes + for_no) * tf_log(1 + lesser_odds) + (out[i] < 0 ? -for_yes : for_no) * out[i];
        back[i] = ((for_yes + for_no) * probability - for_yes) * share / (float)count;
    }
    return loss / (float)count;
}

/* Does what distance_from_label does, for one logit `z` that stands for the outputs (1 - z) / 2 and (1 + z) / 2. */
static float distance_from_sign(float z, float label, float *back) {
    *back = z - (2 * label - 1);
    return *back * *back / 2;
}

/* Does what squared_error does for an autoencoder, where a value that is missing from the original has no error. */
static float rebuilding_error(const float *out, const float *original, float *back, uint32_t count, float share) {
    for (uint32_t i = 0; i < count; i++) back[i] = original[i] == original[i] ? original[i] : out[i];
    return squared_error(out, back, back, count, share);
}

float tf_anomaly_score(const tf_pass *pass, uint32_t row, const float *rebuilt) {
    const float *original = tf_original(pass, row);
    uint32_t present = 0;
    float squares = 0;
    for (uint32_t i = 0; i < pass->shape.values; i++) {
        if (original[i] != original[i]) continue;
        float error = rebuilt ? rebuilt[i] - original[i] : original[i];
        squares += error * error;
        present++;
    }
    return squares / (float)tf_max(present, 1);
}

uint32_t tf_take_loss(tf_pass *pass, uint32_t row) {
    const tf_table *table = pass->shape.table;
    uint32_t count = tf_has_one_logit(table) ? 1 : table->outputs;
    if (tf_is_autoencoder(table)) count = pass->shape.values;
    const float *out = pass->view.out + row * count;
    const float *y = tf_target(pass, row);
    float *back = tf_carried(pass) + row * count;
    float share = 1 / averaged(pass);
    float loss;
    if (tf_is_multi_label(table)) loss = binary_cross_entropy(out, y, tf_label_weights(table), back, count, share);
    else if (tf_has_one_logit(table) && tf_is_gradient(pass->mode)) loss = distance_from_sign(*out, *y, back);
    else if (tf_has_one_logit(table)) loss = binary_cross_entropy(out, y, NULL, back, count, share);
    else if (tf_is_autoencoder(table)) loss = rebuilding_error(out, tf_original(pass, row), back, count, share);
    else if (table->regression) loss = squared_error(out, y, back, count, share);
    else if (tf_is_gradient(pass->mode)) loss = distance_from_label(out, (uint32_t)*y, back, count);
    else loss = cross_entropy(out, (uint32_t)*y, back, count, pass);
    pass->loss += share * loss;
    return 16 * count;
}

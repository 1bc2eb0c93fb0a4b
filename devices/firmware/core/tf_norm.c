/* Batch norm takes a channel of every sample together, and group norm some channels of one sample.
 * A frozen batch norm finds its mean and variance among the weights, in every mode.
 */
#include "tf_pass.h"

/* Returns how many sets a sample has, or 0 if a set is a channel of every sample. With no norm either would do, and
 * the fast kernels take a whole sample.
 */
static inline uint32_t sets_in_sample(const tf_stage *stage) {
    if (TF_FAST && !stage->norm) return 1;
    return stage->norm == TF_GROUP_NORM ? stage->norm_groups : 0;
}

static tf_planes members_of(const tf_pass *pass, uint32_t set) {
    uint32_t sets = sets_in_sample(pass->view.stage);
    if (!sets) return (tf_planes){0, set, 1, 0, pass->rows};
    uint32_t count = pass->view.stage->mid.channels / sets;
    return (tf_planes){set / sets, set % sets * count, 0, 1, count};
}

/* Loops over a set in the largest parts that the kernels take. Only a group norm's planes differ in their gains. */
#define EACH_PART(part, all)                                                 \
    tf_planes part = all;                                                    \
    if (!TF_FAST || pass->view.stage->norm == TF_GROUP_NORM) part.count = 1; \
    for (uint32_t done = 0; done < all.count;                                \
         done += part.count, part.row += all.next_row, part.channel += all.next_channel)

uint32_t tf_sets(const tf_pass *pass) {
    const tf_stage *stage = pass->view.stage;
    return sets_in_sample(stage) ? pass->rows * sets_in_sample(stage) : stage->mid.channels;
}

/* Adds one channel of the batch to the calibrated statistics. The pooled variance includes the gap between the two
 * means.
 */
static void pool_moments(const tf_pass *pass, uint32_t at, float mean, float variance) {
    float *means = pass->moments + at;
    float *variances = means + pass->shape.norm_channels;
    float share = (float)pass->rows / (float)(pass->seen + pass->rows);
    float gap = mean - *means;
    *means += share * gap;
    *variances += share * (variance - *variances) + share * (1 - share) * gap * gap;
}

/* Says whether the stage's statistics are stored ones, so that no gradient flows through them. */
static bool has_constant_statistics(const tf_pass *pass) {
    uint8_t norm = pass->view.stage->norm;
    return norm == TF_FROZEN_BATCH_NORM || (norm == TF_BATCH_NORM && tf_is_gradient(pass->mode));
}

/* Standardizes one set's planes of `z` in place, and keeps the inverse of their standard deviation. */
static void normalize(const tf_pass *pass, uint32_t set, tf_planes all) {
    const tf_view *view = &pass->view;
    bool batched = view->stage->norm == TF_BATCH_NORM;
    uint32_t at = view->first_moment + set;
    uint32_t gap = all.next_row ? tf_volume(&view->stage->mid) : view->plane;
    tf_runs planes = {tf_z(view, all.row, all.channel), view->plane, all.count, gap};
    float size = (float)(all.count * view->plane);
    float mean = 0;
    float variance = 0;
    /* A mean that is known beforehand has its variance `apart` floats further on. */
    const float *known = batched && pass->mode >= TF_INFER ? pass->known + at : NULL;
    uint32_t apart = pass->shape.norm_channels;
    if (view->stage->norm == TF_FROZEN_BATCH_NORM) {
        known = pass->weights + tf_statistics(view->stage) + set;
        apart = view->stage->mid.channels;
    }
    bool measures = batched && (pass->mode == TF_MEASURE || (TF_PASSES && pass->mode == TF_SUM && pass->moments));
    if (!known || measures) {
        mean = tf_runs_sum(&planes) / size;
        variance = tf_runs_squares(&planes, mean) / size;
    }
    if (measures) pool_moments(pass, at, mean, variance);
    if (known) {
        mean = *known;
        variance = known[apart];
    }
    float inverse = 1 / sqrtf(variance + view->stage->eps);
    if (!tf_is_forward_only(&pass->shape)) view->inverses[set] = inverse;
    tf_runs_rescale(&planes, mean, inverse);
}

uint32_t tf_set_forward(const tf_pass *pass, uint32_t set) {
    tf_planes all = members_of(pass, set);
    if (pass->view.stage->norm) normalize(pass, set, all);
    EACH_PART(part, all) tf_planes_forward(pass, &part);
    return all.count * pass->view.plane;
}

/* `sums` gets the gradients of the shifts and then the gains. `z` gets its own, with the Scaler's factor. */
uint32_t tf_set_back(const tf_pass *pass, uint32_t set) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    tf_planes all = members_of(pass, set);
    uint32_t plane = view->plane;
    float size = (float)(all.count * plane);
    float factor = stage->scale * (stage->norm ? view->inverses[set] : 1);
    tf_flow flow = {0, 0, 1, 0, 0};
    EACH_PART(gated, all) {
        flow.sum = flow.dot = 0;
        tf_planes_gate(pass, &gated, &flow);
        if (!stage->norm) continue;
        float share = tf_entry(pass, TF_GAIN, gated.channel) / size;
        view->sums[gated.channel] += flow.sum;
        view->sums[stage->mid.channels + gated.channel] += flow.dot;
        if (has_constant_statistics(pass)) continue;
        flow.offset -= factor * share * flow.sum;
        flow.along += factor * share * flow.dot;
    }
    EACH_PART(part, all) {
        flow.gain = factor * tf_entry(pass, TF_GAIN, part.channel);
        tf_planes_spread(pass, &part, &flow);
    }
    return all.count * plane;
}

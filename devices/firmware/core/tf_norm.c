/* Batch norm takes a channel of every sample together, and group norm some channels of one sample.
 * A frozen batch norm finds its mean and variance among the weights, in every mode.
 */
#include "tf_pass.h"

/* The members of a set are `count` planes. From one to the next, the row and the channel rise by `next_row` and
 * `next_channel`.
 */
typedef struct {
    uint32_t row, channel;
    uint32_t next_row, next_channel;
    uint32_t count;
} members;

static members members_of(const tf_pass *pass, uint32_t set) {
    const tf_stage *stage = pass->view.stage;
    if (stage->norm != TF_GROUP_NORM) return (members){0, set, 1, 0, pass->rows};
    uint32_t count = (uint32_t)stage->mid.channels / stage->norm_groups;
    return (members){set / stage->norm_groups, set % stage->norm_groups * count, 0, 1, count};
}

/* Loops over a set, with `member.row` and `member.channel` at each of its planes in turn. */
#define EACH(member, all) \
    for (members member = all; member.count--; member.row += member.next_row, member.channel += member.next_channel)

uint32_t tf_sets(const tf_pass *pass) {
    const tf_stage *stage = pass->view.stage;
    return stage->norm == TF_GROUP_NORM ? pass->rows * stage->norm_groups : stage->mid.channels;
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

/* Adds one plane, which is a `sum` task's whole batch, to the statistics that the task measures. */
static void pool_plane(const tf_pass *pass, uint32_t at, const float *z) {
    uint32_t plane = pass->view.plane;
    float mean = tf_sum(z, plane) / (float)plane;
    float squares = 0;
    for (uint32_t i = 0; i < plane; i++) squares += (z[i] - mean) * (z[i] - mean);
    pool_moments(pass, at, mean, squares / (float)plane);
}

/* Says whether the stage's statistics are stored ones, so that no gradient flows through them. */
static bool has_constant_statistics(const tf_pass *pass) {
    uint8_t norm = pass->view.stage->norm;
    return norm == TF_FROZEN_BATCH_NORM || (norm == TF_BATCH_NORM && tf_is_gradient(pass->mode));
}

/* Standardizes one set's planes of `z` in place, and keeps the inverse of their standard deviation. */
static void normalize(const tf_pass *pass, uint32_t set, members all) {
    const tf_view *view = &pass->view;
    bool batched = view->stage->norm == TF_BATCH_NORM;
    uint32_t at = view->first_moment + set;
    uint32_t plane = view->plane;
    float mean = 0;
    float variance = 0;
    float size = (float)(all.count * plane);
    /* A mean that is known beforehand has its variance `apart` floats further on. */
    const float *known = batched && pass->mode >= TF_INFER ? pass->known + at : NULL;
    uint32_t apart = pass->shape.norm_channels;
    if (view->stage->norm == TF_FROZEN_BATCH_NORM) {
        known = pass->weights + tf_statistics(view->stage) + set;
        apart = view->stage->mid.channels;
    }
    if (TF_PASSES && batched && pass->mode == TF_SUM && pass->moments) pool_plane(pass, at, tf_z(view, 0, set));
    if (known) mean = *known;
    else EACH(member, all) mean += tf_sum(tf_z(view, member.row, member.channel), plane) / size;
    EACH(member, all) {
        float *z = tf_z(view, member.row, member.channel);
        for (uint32_t i = 0; i < plane; i++) z[i] -= mean;
        if (!known) variance += tf_dot(z, z, plane) / size;
    }
    if (known) variance = known[apart];
    if (batched && pass->mode == TF_MEASURE) pool_moments(pass, at, mean, variance);
    float inverse = 1 / sqrtf(variance + view->stage->eps);
    if (!tf_is_forward_only(&pass->shape)) view->inverses[set] = inverse;
    EACH(member, all) {
        float *z = tf_z(view, member.row, member.channel);
        for (uint32_t i = 0; i < plane; i++) z[i] *= inverse;
    }
}

uint32_t tf_set_forward(const tf_pass *pass, uint32_t set) {
    members all = members_of(pass, set);
    if (pass->view.stage->norm) normalize(pass, set, all);
    EACH(member, all) tf_plane_forward(pass, member.row, member.channel);
    return all.count * pass->view.plane;
}

/* `sums` gets the gradients of the shifts and then the gains. `z` gets its own, with the Scaler's factor. */
uint32_t tf_set_back(const tf_pass *pass, uint32_t set) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    members all = members_of(pass, set);
    uint32_t plane = view->plane;
    float mean = 0;
    float along = 0;
    float size = (float)(all.count * plane);
    float factor = stage->scale * (stage->norm ? view->inverses[set] : 1);
    EACH(member, all) {
        tf_drop(pass, tf_carried(pass), member.row, member.channel);
        if (!stage->norm) continue;
        const float *back = tf_plane_back(pass, member.row, member.channel);
        float sum = tf_sum(back, plane);
        float dot = tf_dot(back, tf_z(view, member.row, member.channel), plane);
        float share = tf_entry(pass, TF_GAIN, member.channel) / size;
        view->sums[member.channel] += sum;
        view->sums[stage->mid.channels + member.channel] += dot;
        if (has_constant_statistics(pass)) continue;
        mean += share * sum;
        along += share * dot;
    }
    mean *= factor;
    along *= factor;
    EACH(member, all) {
        const float *back = tf_plane_back(pass, member.row, member.channel);
        float *z = tf_z(view, member.row, member.channel);
        float gain = factor * tf_entry(pass, TF_GAIN, member.channel);
        for (uint32_t i = 0; i < plane; i++) z[i] = gain * back[i] - mean - along * z[i];
    }
    return all.count * plane;
}

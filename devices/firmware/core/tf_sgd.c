/* HeteroFL's local step: clip the gradient, then SGD with weight decay and momentum, or else Adam.
 *
 * Clipping needs the whole gradient's L2 norm before any weight moves. With no room to keep the gradient, it is
 * computed twice, unless the fast kernels can find a dense layer's norm without it.
 */
#include "tf_adam.h"
#include "tf_pass.h"

static inline float bias_gradient(const tf_pass *pass, uint32_t channel) {
    const tf_view *view = &pass->view;
    /* A norm that takes away the batch's mean takes away any bias with it. */
    if (TF_FAST && view->stage->norm == TF_BATCH_NORM && pass->mode == TF_TRAIN) return 0;
    return tf_runs_sum(&(tf_runs){tf_z(view, 0, channel), view->plane, pass->rows, tf_volume(&view->stage->mid)});
}

/* Computes one tensor's gradient, for `lanes` channels from `channel` on. */
static void compute(const tf_pass *pass, int tensor, uint32_t channel, uint32_t lanes, float *gradient) {
    const tf_view *view = &pass->view;
    if (tensor == TF_WEIGHT && tf_is_transposed(view->stage)) {
        tf_transposed_gradient(pass, channel * tf_fan_in(view->stage), lanes * tf_fan_in(view->stage), gradient);
        return;
    }
    if (tensor == TF_WEIGHT) {
        tf_linear_gradient(pass, channel, lanes, gradient);
        return;
    }
    for (; lanes--; channel++, gradient++) {
        uint32_t first = tensor == TF_GAIN ? view->stage->mid.channels : 0;
        float found = tensor == TF_BIAS ? bias_gradient(pass, channel) : view->sums[first + channel];
        *gradient = tf_is_adding(pass) ? *gradient + found : found;
    }
}

/* Moves `count` weights, from `at` on, against their clipped gradient. */
static void step(const tf_pass *pass, uint32_t at, const float *gradient, uint32_t count) {
    const tf_sgd *sgd = &pass->sgd;
    float norm = sqrtf(pass->squares);
    float factor = norm > sgd->clip ? sgd->clip / norm : 1;
    if (tf_is_adam(sgd)) {
        tf_adam_step(sgd, at, gradient, count, factor);
        return;
    }
    float *weights = sgd->weights + at;
    float lr = sgd->lr;
    float decay = sgd->decay;
    float momentum = sgd->momentum;
    float *velocity = sgd->velocity;
    if (!velocity) {
        float rate = lr * factor;
        float shrinking = lr * decay;
        TF_REPEAT(count, (*weights -= rate * *gradient++ + shrinking * *weights, weights++));
        return;
    }
    for (float *end = (velocity += at) + count; velocity < end; velocity++, weights++) {
        *velocity = momentum * *velocity + factor * *gradient++ + decay * *weights;
        *weights -= lr * *velocity;
    }
}

/* Says whether the gradient was kept when its norm was taken, and so need not be computed again. */
static inline bool is_kept(const tf_pass *pass) {
    return pass->phase == TF_STEP && pass->sgd.gradient && (pass->sgd.clip > 0 || tf_accumulates(pass));
}

/* Adds the gradient of `count` weights from `at` on to `squares`, or steps them. A new one gets FedProx's term. */
static void use(tf_pass *pass, uint32_t at, float *gradient, uint32_t count, bool is_new) {
    const tf_sgd *sgd = &pass->sgd;
    for (uint32_t i = 0; is_new && sgd->proximal > 0 && i < count; i++)
        gradient[i] += sgd->proximal * (sgd->weights[at + i] - sgd->start[at + i]);
    if (pass->phase == TF_STEP) step(pass, at, gradient, count);
    else if (!TF_ACCUMULATE || sgd->clip > 0) pass->squares += tf_dot(gradient, gradient, count);
}

static inline bool masks_rows(const tf_pass *pass) { return pass->sgd.rows && pass->view.stage->flags & TF_LABEL_ROWS; }

#if TF_FAST
/* Says whether a dense layer's gradient has a norm that costs less by pairs of samples than by the gradient itself. */
static bool goes_by_pairs(const tf_pass *pass) {
    const tf_stage *stage = pass->view.stage;
    if (stage->groups > 1 || pass->sgd.proximal > 0 || masks_rows(pass)) return false;
    uint32_t inputs = stage->in.channels;
    uint32_t outputs = stage->mid.channels;
    return (pass->rows + TF_LANES) / 2 < inputs * outputs / (inputs + outputs);
}

/* Does a dense layer's weights with the fast kernels, where there is no room to keep the gradient.
 *
 * The gradient goes through scratch in pieces. The carried gradient follows scratch, and its room is free by now.
 */
static void learn_dense(tf_pass *pass, uint32_t channel, uint32_t lanes) {
    const tf_stage *stage = pass->view.stage;
    if (pass->phase == TF_SIZE && goes_by_pairs(pass)) {
        /* The samples are dealt out among the channels, so that each unit of work stays short. */
        for (uint32_t row = channel; row < pass->rows; row += stage->mid.channels)
            pass->squares += tf_dense_squares(pass, row, tf_min(lanes, pass->rows - row));
        /* Where the samples' gradients cancel, rounding may leave less than nothing. */
        if (channel + lanes == stage->mid.channels && pass->squares < 0) pass->squares = 0;
        return;
    }
    uint32_t fan_in = tf_fan_in(stage);
    uint32_t most = (pass->shape.scratch + pass->capacity * pass->shape.carried) / lanes;
    if (most < fan_in && most > TF_LANES) most -= most % TF_LANES;
    for (uint32_t first = 0; first < fan_in; first += most) {
        uint32_t count = tf_min(most, fan_in - first);
        tf_dense_gradient(pass, channel, lanes, first, count, pass->work);
        uint32_t at = stage->tensors[TF_WEIGHT] + channel * fan_in + first;
        for (uint32_t lane = 0; lane < lanes; lane++)
            use(pass, at + lane * fan_in, pass->work + lane * count, count, true);
    }
}
#endif

/* Returns how many channels, from this one on, can be computed together. */
static uint32_t lanes_at(const tf_pass *pass, uint32_t channel) {
    const tf_stage *stage = pass->view.stage;
    if (!tf_has(stage, TF_WEIGHT) || masks_rows(pass) || (!TF_FAST && tf_dense(stage))) return 1;
    uint32_t group = (uint32_t)stage->mid.channels / stage->groups;
    uint32_t left = group - channel % group;
    if (left >= TF_LANES) return TF_LANES;
    return TF_FAST ? left : 1;
}

uint32_t tf_learn(tf_pass *pass, uint32_t channel) {
    const tf_stage *stage = pass->view.stage;
    const tf_sgd *sgd = &pass->sgd;
    uint32_t lanes = lanes_at(pass, channel);
    if (masks_rows(pass) && !tf_bit(sgd->rows, channel)) return lanes;
    for (int tensor = 0; tensor < TF_TENSORS; tensor++) {
        if (!tf_learns(stage, tensor)) continue;
#if TF_FAST
        if (tensor == TF_WEIGHT && !sgd->gradient && tf_dense(stage) && !tf_is_transposed(stage)) {
            learn_dense(pass, channel, lanes);
            continue;
        }
#endif
        uint32_t each = tensor == TF_WEIGHT ? tf_fan_in(stage) : 1;
        uint32_t count = lanes * each;
        uint32_t at = stage->tensors[tensor] + channel * each;
        float *gradient = sgd->gradient ? sgd->gradient + at : pass->work;
        bool is_new = !is_kept(pass);
        if (tf_accumulates(pass) && pass->phase == TF_SIZE) /* The parts' sum becomes the batch's mean. */
            tf_runs_rescale(&(tf_runs){gradient, count, 1, 0}, 0, 1 / (float)pass->earlier);
        else if (is_new) compute(pass, tensor, channel, lanes, gradient);
        if (!tf_is_adding(pass)) use(pass, at, gradient, count, is_new);
    }
    return lanes;
}

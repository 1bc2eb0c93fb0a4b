/* The order of a pass's phases and stages. */
#include "tf_pass.h"

#include "tf_front_end.h"

/* Places one stage's arrays in a pass that only runs forward. They take the two ends of the span in turn, and a stage
 * with no pool activates in place.
 */
static void alternate(const tf_pass *pass, tf_view *view) {
    const tf_stage *stage = view->stage;
    float *start = tf_input(pass, 0);
    float *end = start + pass->shape.span;
    if (tf_has(stage, TF_WEIGHT)) view->z = view->in == start ? end - tf_volume(&stage->mid) : start;
    view->out = view->z;
    if (stage->pooling) view->out = view->z == start ? end - tf_volume(&stage->out) : start;
}

/* Points the view at one stage's arrays, which follow those of all earlier stages. */
static void look_at(tf_pass *pass, uint32_t index) {
    tf_view *view = &pass->view;
    uint32_t rows = pass->capacity;
    uint32_t moments = 0;
    float *next = tf_input(pass, rows - 1) + pass->shape.features;
    view->out = tf_input(pass, 0);
    for (uint32_t i = 0; i <= index; i++) {
        const tf_stage *stage = tf_stages(pass->shape.table) + i;
        uint32_t channels = stage->mid.channels;
        view->stage = stage;
        view->in = view->z = view->out;
        view->first_moment = moments;
        if (stage->norm == TF_BATCH_NORM) moments += channels;
        if (tf_is_forward_only(&pass->shape)) {
            alternate(pass, view);
            continue;
        }
        if (tf_has(stage, TF_WEIGHT)) {
            view->out = view->z = next;
            next += rows * tf_volume(&stage->mid);
        }
        if (!tf_bare(stage)) {
            view->out = next;
            next += rows * tf_volume(&stage->out);
        }
        view->sums = next;
        if (stage->norm) next += 2 * channels;
        view->inverses = next;
        if (stage->norm) next += stage->norm == TF_GROUP_NORM ? rows * stage->norm_groups : channels;
    }
    view->plane = tf_plane(&view->stage->mid);
    view->pooled = tf_plane(&view->stage->out);
    pass->index = index;
}

/* Starts a phase at one stage, and clears what that phase adds to. */
static void enter(tf_pass *pass, uint8_t phase, uint32_t index) {
    look_at(pass, index);
    const tf_stage *stage = pass->view.stage;
    pass->phase = phase;
    pass->item = 0;
    if (phase == TF_PLANES_BACK && stage->norm) memset(pass->view.sums, 0, 8u * stage->mid.channels);
    if (phase == TF_LINEAR_BACK) {
        size_t size = sizeof(float) * pass->rows * tf_volume(&stage->in);
        if (tf_has(stage, TF_WEIGHT)) memset(tf_carried(pass), 0, size);
        else memcpy(tf_carried(pass), pass->view.z, size);
    }
}

void tf_pass_take(tf_pass *pass) {
    tf_prepare(pass);
    for (uint32_t unit = 0; tf_has_spectra(&pass->shape) && unit < tf_front_end_units(&pass->shape); unit++)
        tf_front_end_work(&pass->shape, unit, pass->work, tf_input(pass, pass->rows));
    tf_pass_add(pass);
}

void tf_pass_add(tf_pass *pass) {
    if (pass->shape.eager_stages) {
        look_at(pass, 0);
        for (uint32_t channel = 0; channel < pass->view.stage->mid.channels; channel++)
            tf_plane_forward(pass, pass->rows, channel);
    }
    pass->rows++;
}

void tf_pass_begin(tf_pass *pass) {
    pass->loss = pass->squares = 0;
    enter(pass, TF_LINEAR, pass->shape.eager_stages);
}

/* Returns how many items the present phase has at the present stage. */
static uint32_t items(const tf_pass *pass) {
    const tf_stage *stage = pass->view.stage;
    switch (pass->phase) {
    case TF_PLANES: return tf_bare(stage) ? 0 : tf_sets(pass);
    case TF_PLANES_BACK: return tf_sets(pass);
    case TF_LOSS: return pass->rows;
#if TF_SPLIT
    case TF_ANSWERED: return 0;
#endif
    case TF_SIZE:
    case TF_STEP: return stage->mid.channels;
    default: return tf_has(stage, TF_WEIGHT) ? pass->rows * pass->view.plane : 0;
    }
}

/* Returns the phase that follows the last stage's forward pass. */
static uint8_t phase_after_forward(const tf_pass *pass) {
    if (tf_is_client_half(&pass->shape)) return TF_CUT;
    if (TF_PASSES && pass->mode == TF_SUM && !pass->moments) return TF_SUMMING;
    return pass->mode <= TF_POLL || tf_is_gradient(pass->mode) ? TF_LOSS : TF_ENDED;
}

/* Enters the next phase or stage, once the present one has no items left. */
static void move_on(tf_pass *pass) {
    uint32_t index = pass->index;
    uint32_t first = pass->shape.first;
    bool is_last = index + 1 == pass->shape.table->stages;
    switch (pass->phase) {
    case TF_LINEAR: enter(pass, TF_PLANES, index); break;
    case TF_PLANES:
        if (is_last) enter(pass, phase_after_forward(pass), index);
        else enter(pass, TF_LINEAR, index + 1);
        break;
#if TF_SPLIT
    case TF_ANSWERED:
#endif
    case TF_LOSS: enter(pass, tf_goes_back(pass->mode) ? TF_PLANES_BACK : TF_ENDED, index); break;
    case TF_PLANES_BACK:
        if (index > first) enter(pass, TF_LINEAR_BACK, index);
        else enter(pass, pass->sgd.clip > 0 ? TF_SIZE : TF_STEP, index);
        break;
    case TF_LINEAR_BACK: enter(pass, TF_PLANES_BACK, index - 1); break;
    default: /* TF_SIZE and TF_STEP each go through all the stages that learn. */
        if (!is_last) enter(pass, pass->phase, index + 1);
        else enter(pass, (uint8_t)(pass->phase + 1), first);
    }
}

uint32_t tf_pass_step(tf_pass *pass) {
    const tf_stage *stage = pass->view.stage;
    if (pass->item >= items(pass)) {
        move_on(pass);
        return 16;
    }
    uint32_t item = pass->item++;
    switch (pass->phase) {
    case TF_PLANES: return 4 * tf_set_forward(pass, item);
    case TF_PLANES_BACK: return 8 * tf_set_back(pass, item);
    case TF_LOSS: return tf_take_loss(pass, item);
    }
    bool learns = pass->phase >= TF_SIZE;
    uint32_t done = learns ? tf_learn(pass, item) : tf_linear(pass, item);
    uint32_t times = done * (learns ? pass->rows * pass->view.plane : stage->mid.channels);
    pass->item = item + done;
    if (!tf_has(stage, TF_WEIGHT)) return 16;
    return 16 + tf_min(times, 0xffff) * tf_min(tf_fan_in(stage), 0xffff);
}

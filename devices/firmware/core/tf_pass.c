/* The order of a pass's phases and stages. */
#include "tf_pass.h"

#include "tf_branches.h"
#include "tf_front_end.h"

/* Starts a phase at one stage, and clears what that phase adds to. */
static void enter(tf_pass *pass, uint8_t phase, uint32_t index) {
    tf_look_at(pass, index);
    const tf_stage *stage = pass->view.stage;
    pass->phase = phase;
    pass->item = 0;
    if (phase == TF_PLANES_BACK && stage->norm) tf_clear(pass->view.sums, 2u * stage->mid.channels);
    if (phase == TF_LINEAR_BACK) {
        uint32_t size = pass->rows * tf_volume(&stage->in);
        if (!tf_owns_z(stage)) tf_copy(tf_carried(pass), pass->view.z, size);
        else if (!tf_has_branches(pass->shape.table)) tf_clear(tf_carried(pass), size);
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
        tf_look_at(pass, 0);
        for (uint32_t channel = 0; channel < pass->view.stage->mid.channels; channel++)
            tf_planes_forward(pass, &(tf_planes){pass->rows, channel, 0, 0, 1});
    }
    pass->rows++;
}

void tf_pass_begin(tf_pass *pass) {
    if (!tf_place_of(pass, 0)) {
        pass->loss = pass->squares = 0;
        if (tf_accumulates(pass) && pass->mode == TF_TRAIN) tf_clear(pass->sgd.gradient, pass->shape.table->parameters);
    }
    enter(pass, TF_LINEAR, pass->shape.eager_stages);
}

void tf_pass_finish(tf_pass *pass) { enter(pass, TF_SIZE, pass->shape.first); }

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
#if TF_ACCUMULATE
    case TF_ADD_UP:
#endif
    case TF_SIZE:
    case TF_STEP: return stage->mid.channels;
    default:
        if (tf_joins(stage)) return pass->rows;
        if (tf_is_transposed(stage)) return pass->rows * stage->in.channels;
        return tf_has(stage, TF_WEIGHT) ? pass->rows * pass->view.plane : 0;
    }
}

/* Returns the phase that follows the last stage's forward pass. */
static uint8_t phase_after_forward(const tf_pass *pass) {
    if (tf_is_client_half(&pass->shape)) return TF_CUT;
    if (TF_PASSES && pass->mode == TF_SUM && !pass->moments) return TF_SUMMING;
    return pass->mode <= TF_POLL || tf_is_gradient(pass->mode) ? TF_LOSS : TF_ENDED;
}

/* Returns the phase that follows the backward pass. */
static uint8_t phase_after_backward(const tf_pass *pass) {
    if (tf_accumulates(pass)) return TF_ADD_UP;
    return pass->sgd.clip > 0 ? TF_SIZE : TF_STEP;
}

/* Goes back through the next stage from `index` on that reads `pass->value`, or else on to the stage that gave it. */
static void enter_reader(tf_pass *pass, uint32_t index) {
    uint32_t reader = tf_next_reader(pass->shape.table, pass->value, index);
    if (reader < pass->shape.table->stages) enter(pass, TF_LINEAR_BACK, reader);
    else enter(pass, TF_PLANES_BACK, pass->value - 1u);
}

/* Starts to add up the gradient of a value, all of whose readers have their own by now. */
static void gather_gradient(tf_pass *pass, uint32_t value) {
    const tf_shape *shape = &pass->shape;
    tf_clear(tf_carried(pass), pass->rows * tf_value_size(shape, shape->table, value));
    pass->value = (uint8_t)value;
    enter_reader(pass, value);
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
        if (index <= first) enter(pass, phase_after_backward(pass), index);
        else if (tf_has_branches(pass->shape.table)) gather_gradient(pass, index);
        else enter(pass, TF_LINEAR_BACK, index);
        break;
    case TF_LINEAR_BACK:
        if (tf_has_branches(pass->shape.table)) enter_reader(pass, index + 1);
        else enter(pass, TF_PLANES_BACK, index - 1);
        break;
    default: /* TF_ADD_UP, TF_SIZE and TF_STEP each go through all the stages that learn. */
        if (!is_last) enter(pass, pass->phase, index + 1);
        else enter(pass, tf_is_adding(pass) ? TF_ENDED : (uint8_t)(pass->phase + 1), first);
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
    bool learns = pass->phase >= TF_ADD_UP;
    if (!learns && tf_joins(stage)) return tf_join(pass, item);
    if (!learns && tf_is_transposed(stage)) return tf_transposed(pass, item);
    uint32_t done = learns ? tf_learn(pass, item) : tf_linear(pass, item);
    uint32_t times = done * (learns ? pass->rows * pass->view.plane : stage->mid.channels);
    pass->item = item + done;
    if (!tf_has(stage, TF_WEIGHT)) return 16;
    if (TF_ACCUMULATE && !times) times = done; /* A batch that came in parts has no rows left. */
    return 16 + tf_min(times, 0xffff) * tf_min(tf_fan_in(stage), 0xffff);
}

/* A task's passes over the samples.
 *
 * Screening looks for wild values and overlapping windows. The census then counts each side, and surveys the samples.
 * Norm statistics follow if they are asked for, and then the task's own pass.
 */
#include "tf_training.h"

#include "tf_activity.h"
#include "tf_holdout.h"
#include "tf_meter.h"
#include "tf_pass.h"
#include "tf_reasons.h"
#include "tf_score.h"
#include "tf_split.h"
#include "tf_survey.h"
#include "tf_upload.h"

enum { SCREENING, CENSUS, STATISTICS, MAIN, UPLOAD };
/* Multiplications in one step, beyond which no further unit is started. */
#define BUDGET 16384

static bool sound_target(const tf_shape *shape, const float *y) {
    if (!shape->table->regression) return *y >= 0 && *y < shape->table->outputs && *y == (float)(uint32_t)*y;
    for (uint32_t i = 0; i < shape->targets; i++)
        if (!tf_finite(y[i])) return false;
    return true;
}

/* Reads a sample into the batch's next row, and says whether it may be used. */
static bool read_sample(tf_client *client, uint32_t index) {
    const tf_samples *source = &client->config->samples;
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    float *x = tf_input(pass, pass->rows), *y = tf_target(pass, pass->rows);
    if (index >= training->samples || index >= source->count(source->context)) return false;
    source->read(source->context, index, x, y);
    if (!sound_target(&pass->shape, y)) {
        training->failure = TF_BAD_TARGET;
        return false;
    }
    return !tf_is_beyond(training, x);
}

/* The power of two, less one, up to which `shuffled` is one to one. */
static uint32_t last_place(uint32_t samples) {
    uint32_t last = 1;
    while (last < samples - 1) last = 2 * last + 1;
    return last;
}

/* A shuffle that needs no list. Places beyond the samples are passed over. */
static uint32_t shuffled(uint32_t place, uint32_t last, uint32_t key) {
    for (int round = 0; round < 4; round++) {
        key = tf_mix(key + 1);
        place = (place * (key | 1) + (key >> 12)) & last;
        place ^= place >> (round % 2 ? 1 : 3);
    }
    return place;
}

static void begin_epoch(tf_client *client) {
    tf_training *training = &client->training;
    uint8_t mode = training->pass.mode;
    training->cursor = 0;
    training->fruitful = false;
    training->left = mode == TF_TRAIN   ? training->rows
                   : mode == TF_INFER ? training->held_out
                                      : tf_min(training->rows, client->task.samples);
}

/* From here the residual's place holds what the trained weights are to be measured from. */
static void begin_training(tf_client *client) {
    tf_training *training = &client->training;
    const tf_sgd *sgd = &training->pass.sgd;
    bool owed = training->owed && training->owed_alone == client->task.alone && client->task.feedback > 0;
    for (uint32_t i = 0; i < training->pass.shape.table->parameters; i++) {
        training->residual[i] = sgd->weights[i] - (owed ? training->residual[i] : 0);
        if (sgd->velocity) sgd->velocity[i] = 0;
    }
    training->owed = false;
}

static void next_part(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool measures = (pass->shape.norm_channels || tf_is_front(&pass->shape)) && training->kind != TF_INFER &&
                    tf_equal(task->measure, task->tier);
    if (++training->part == STATISTICS && !measures) training->part++;
    if (training->part == MAIN && training->kind == TF_MEASURE) training->part++;
    pass->mode = training->part == STATISTICS ? TF_MEASURE : training->kind;
    training->epochs = 0;
    if (training->part == STATISTICS) memset(pass->moments, 0, 8 * pass->shape.norm_channels);
    if (training->part == MAIN && training->kind == TF_TRAIN) begin_training(client);
    begin_epoch(client);
}

static void screen(tf_client *client) {
    tf_training *training = &client->training;
    uint32_t *beyond = &training->survey.header.beyond;
    if (training->cursor < training->samples) {
        if (!read_sample(client, training->cursor++)) ++*beyond;
        tf_watch_overlap(client, tf_input(&training->pass, 0));
        return;
    }
    /* What most samples have is no glitch. */
    if (*beyond > training->samples / 2) training->limit = INFINITY;
    training->part = CENSUS;
    training->cursor = 0;
}

static void count_sample(tf_client *client, uint32_t index) {
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    const float *y = tf_target(pass, 0);
    if (!read_sample(client, index)) return;
    if (client->task.survey) tf_survey_sample(training, tf_input(pass, 0), y);
    int side = tf_side_of(client, index);
    if (side == TF_HELD_OUT) training->held_out++;
    if (side != TF_TRAINED_ON) return;
    training->rows++;
    if (!pass->shape.table->regression) tf_set_bit(training->labels, (uint32_t)*y);
}

static void take_census(tf_client *client) {
    tf_training *training = &client->training;
    if (training->cursor < training->samples) {
        count_sample(client, training->cursor++);
    } else if (training->rows) {
        next_part(client);
    } else if (client->task.holdout > 0) {
        /* Nothing was left to train on, so it starts again and holds nothing out. */
        client->task.holdout = 0;
        tf_training_begin(client);
    } else {
        training->failure = "it has no samples";
    }
}

static void end_batch(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    const tf_table *table = pass->shape.table;
    if (pass->mode == TF_MEASURE) pass->seen += pass->rows;
    else if (pass->mode == TF_INFER) tf_score_batch(training);
    else training->losses += pass->loss, training->steps++;
    if (!tf_finite(training->losses)) training->part = UPLOAD;
    tf_meter_count(client,
                   (float)pass->rows * (pass->mode == TF_TRAIN ? table->train_operations : table->infer_operations));
    if (TF_SPLIT) training->squares = pass->squares;
    training->in_batch = false;
    training->fruitful = true;
}

/* A last batch of one is left out, because batch norm can learn nothing from it. */
static void begin_batch(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool trains = pass->mode == TF_TRAIN, over = trains && task->steps && training->steps >= task->steps;
    if (!training->left || (training->left == 1 && training->fruitful && pass->mode != TF_INFER)) {
        training->epochs++;
        over |= !trains || !training->fruitful || (task->epochs ? training->epochs >= task->epochs : !task->steps);
        begin_epoch(client);
    }
    if (over || (training->stopped = tf_meter_check(client))) {
        next_part(client);
        return;
    }
    training->in_batch = true;
    pass->noise = tf_mix(task->seed) + ++training->batches;
    pass->rows = 0;
    pass->phase = TF_ENDED;
}

static void load(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    uint32_t last = last_place(training->samples), key = tf_mix(client->task.seed ^ training->part) + training->epochs;
    int wanted = pass->mode == TF_INFER ? TF_HELD_OUT : TF_TRAINED_ON;
    uint32_t index = shuffled(training->cursor, last, tf_mix(key));
    if (tf_side_of(client, index) == wanted && read_sample(client, index)) {
        tf_pass_take(pass);
        training->left--;
    }
    if (training->cursor++ == last) training->left = 0;
    if (pass->rows == pass->capacity || (pass->rows && !training->left)) tf_pass_begin(pass);
    else if (!training->left) training->in_batch = false;
}

void tf_training_begin(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool classes = !pass->shape.table->regression;
    memset(training->labels, 0, sizeof training->labels);
    memset(&training->survey, 0, sizeof training->survey);
    training->rows = training->held_out = training->cursor = training->batches = training->steps = 0;
    training->correct = training->scored = 0;
    training->losses = training->squares = training->variation = 0;
    training->limit = task->limit > 0 ? task->limit : INFINITY;
    training->stopped = training->failure = NULL;
    training->part = SCREENING;
    pass->rows = pass->seen = 0;
    pass->mask = classes && task->mask_loss ? training->labels : NULL;
    pass->sgd.rows = classes && task->mask_rows ? training->labels : NULL;
    client->activity = TF_AT_WORK;
}

/* The backward pass overwrites the logits, so guesses are taken just before the loss. */
static bool has_guesses(const tf_training *training) {
    const tf_pass *pass = &training->pass;
    bool is_before_loss = pass->phase == TF_LOSS && !pass->item;
    return is_before_loss && pass->mode == TF_TRAIN && !training->epochs && !pass->shape.table->regression;
}

/* It returns at the end of every batch, which is when the work area is free for predictions. */
bool tf_training_work(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    if (training->part == UPLOAD) {
        training->failure = tf_write_upload(client);
        return true;
    }
    for (uint32_t spent = 0; spent < BUDGET && !training->failure && training->part != UPLOAD;) {
        if (TF_SPLIT && training->in_batch && pass->phase == TF_CUT) return (training->failure = tf_split_send_activations(client)) != NULL;
        if (training->in_batch && pass->phase != TF_ENDED) {
            spent += tf_min(tf_pass_step(pass), BUDGET);
            if (has_guesses(training)) tf_note_guesses(training);
            if (pass->phase == TF_ENDED) return end_batch(client), false;
            continue;
        }
        spent += 16 + 8 * pass->shape.values;
        if (training->part == SCREENING) screen(client);
        else if (training->part == CENSUS) take_census(client);
        else if (!training->in_batch) begin_batch(client);
        else if (load(client), !training->in_batch) break;
    }
    return training->failure != NULL;
}

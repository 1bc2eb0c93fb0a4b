/* A task's passes over the samples.
 *
 * Screening looks for wild values and overlapping windows. The census then counts each side, and surveys the samples.
 * Batch-norm calibration follows if it is asked for, and then the task's own pass.
 */
#include "tf_training.h"

#include "tf_activity.h"
#include "tf_adam.h"
#include "tf_features.h"
#include "tf_holdout.h"
#include "tf_meter.h"
#include "tf_pass.h"
#include "tf_quota.h"
#include "tf_reasons.h"
#include "tf_score.h"
#include "tf_split.h"
#include "tf_sums.h"
#include "tf_survey.h"
#include "tf_upload.h"

enum { SCREENING, CENSUS, CALIBRATION, MAIN, UPLOAD };
/* Once a step has done this many multiplications, it starts no further unit of work. */
#define BUDGET 16384

static bool is_valid_target(const tf_shape *shape, const float *y) {
    if (tf_is_autoencoder(shape->table)) return true;
    if (!shape->table->regression) return *y >= 0 && *y < shape->table->outputs && *y == (float)(uint32_t)*y;
    for (uint32_t i = 0; i < shape->targets; i++)
        if (!tf_finite(y[i])) return false;
    return true;
}

/* Says whether an index has no sample to use, as where a log has erased its oldest. */
#if TF_SLEEP
static bool is_gap(const tf_config *config, uint32_t index) {
    return config->labels.has && !config->labels.has(config->samples.context, index);
}
#else
#define is_gap(config, index) false
#endif

/* Reads a sample into the batch's next row, and says whether it may be used. */
static bool read_sample(tf_client *client, uint32_t index) {
    const tf_samples *source = &client->config->samples;
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    float *x = tf_sample(pass);
    float *y = tf_target(pass, pass->rows);
    if (index >= training->samples || index >= source->count(source->context)) return false;
    if (is_gap(client->config, index)) return false;
    if (TF_AUTOENCODER) *y = 0; /* An autoencoder's samples may have no target to read. */
    source->read(source->context, index, x, y);
    if (!is_valid_target(&pass->shape, y)) {
        training->failure = TF_BAD_TARGET;
        return false;
    }
    return !tf_is_beyond(training, x) || tf_marks_anomaly(pass->shape.table, y);
}

/* Returns the last place of the shuffle, which is the least power of two that covers the samples, less one. */
static uint32_t last_place(uint32_t samples) {
    uint32_t last = 1;
    while (last < samples - 1) last = 2 * last + 1;
    return last;
}

/* Returns the sample at one place of a shuffle that needs no list. The caller passes over any beyond the samples. */
static uint32_t shuffled(uint32_t place, uint32_t last, uint32_t key) {
    for (int round = 0; round < 4; round++) {
        key = tf_mix(key + 1);
        place = (place * (key | 1) + (key >> 12)) & last;
        place ^= place >> (round % 2 ? 1 : 3);
    }
    return place;
}

/* Says whether the task counts its samples by class, and takes a quota of each. */
static bool goes_by_class(const tf_training *training) { return TF_PASSES && training->sums.counts; }

static void begin_epoch(tf_client *client) {
    tf_training *training = &client->training;
    uint8_t mode = training->pass.mode;
    training->cursor = 0;
    training->epoch_has_batch = false;
    if (mode == TF_TRAIN) training->left = training->rows;
    else if (mode == TF_INFER) training->left = training->held_out;
    else if (goes_by_class(training)) training->left = tf_set_quotas(client);
    else training->left = tf_min(training->rows, client->task.samples);
}

/* Clears the momentum, and applies error feedback. From here the residual's place holds the start weights minus the
 * residual, which is what the update is measured from.
 */
static void begin_training(tf_client *client) {
    tf_training *training = &client->training;
    const tf_sgd *sgd = &training->pass.sgd;
    bool is_same_stage = training->residual_alone == client->task.alone;
    bool feeds_back = training->has_residual && is_same_stage && client->task.feedback > 0;
    for (uint32_t i = 0; i < training->pass.shape.table->parameters; i++) {
        training->residual[i] = sgd->weights[i] - (feeds_back ? training->residual[i] : 0);
        if (sgd->velocity) sgd->velocity[i] = 0;
    }
    training->has_residual = false;
}

/* Moves on to the next pass that this task needs. */
static void next_part(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool may_have_norms = pass->shape.norm_channels || tf_is_client_half(&pass->shape);
    bool calibrates = may_have_norms && training->kind < TF_INFER && tf_equal(task->measure, task->tier);
    training->part++;
    if (training->part == CALIBRATION && !calibrates) training->part++;
    if (training->part == MAIN && (training->kind == TF_MEASURE || tf_is_count(training->kind))) training->part++;
    pass->mode = training->part == CALIBRATION ? TF_MEASURE : training->kind;
    training->epochs = 0;
    if (training->part == CALIBRATION) memset(pass->moments, 0, 8 * pass->shape.norm_channels);
    if (training->part == MAIN && training->kind == TF_TRAIN) begin_training(client);
    begin_epoch(client);
}

/* Looks at the next sample for wild values and overlap, or ends the screening. */
static void screen(tf_client *client) {
    tf_training *training = &client->training;
    uint32_t *beyond = &training->survey.header.beyond;
    if (training->cursor < training->samples) {
        uint32_t index = training->cursor++;
        if (is_gap(client->config, index)) return;
        training->survey.header.samples++;
        if (!read_sample(client, index)) ++*beyond;
        tf_watch_overlap(client, tf_sample(&training->pass));
        return;
    }
    /* If most samples are beyond the limit, such values are no glitch, and so none is left out. */
    if (*beyond > training->survey.header.samples / 2) training->limit = INFINITY;
    training->part = CENSUS;
    training->cursor = 0;
}

/* Adds one sample to the survey, and to the count of its side. */
static void count_sample(tf_client *client, uint32_t index) {
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    const float *y = tf_target(pass, 0);
    if (!read_sample(client, index)) return;
    if (client->task.survey) tf_survey_sample(training, tf_sample(pass), y);
    int side = tf_side_of(client, index);
    if (side == TF_HELD_OUT) training->held_out++;
    if (side != TF_TRAINED_ON) return;
    training->rows++;
    if (!pass->shape.table->regression) tf_set_bit(training->labels, (uint32_t)*y);
    if (goes_by_class(training)) training->sums.counts[(uint32_t)*y]++;
}

/* Counts the next sample, or ends the census. */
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

/* Adds up what a finished batch gave. A loss that is not finite ends the work. */
static void end_batch(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    const tf_table *table = pass->shape.table;
    if (pass->mode == TF_MEASURE || (TF_PASSES && pass->mode == TF_SUM)) {
        pass->seen += pass->rows;
    } else if (pass->mode == TF_INFER) {
        tf_score_batch(training);
    } else {
        training->losses += pass->loss;
        training->steps++;
        if (tf_is_adam(&pass->sgd)) tf_adam_end_step(&pass->sgd);
    }
    if (!tf_finite(training->losses)) training->part = UPLOAD;
    float operations_each = tf_goes_back(pass->mode) ? table->train_operations : table->infer_operations;
    tf_meter_count(client, (float)tf_place_of(pass, pass->rows) * operations_each);
    if (TF_SPLIT) training->squares = pass->squares;
    training->in_batch = false;
    training->epoch_has_batch = true;
}

/* Starts an empty batch, or ends the pass if it has done enough or must stop. */
static void begin_batch(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool trains = pass->mode == TF_TRAIN;
    bool is_over = trains && task->steps && training->steps >= task->steps;
    /* A last batch of one is left out, because batch norm can learn nothing from it. */
    bool skips_last = training->left == 1 && training->epoch_has_batch && pass->mode < TF_INFER;
    if (!training->left || skips_last) {
        training->epochs++;
        bool was_last_epoch = task->epochs ? training->epochs >= task->epochs : !task->steps;
        if (!trains || !training->epoch_has_batch || was_last_epoch) is_over = true;
        begin_epoch(client);
    }
    if (!is_over) training->stopped = tf_meter_check(client);
    if (is_over || training->stopped) {
        next_part(client);
        return;
    }
    training->in_batch = true;
    training->batches++;
    pass->noise = tf_mix(task->seed) + training->batches;
    pass->rows = 0;
    if (TF_ACCUMULATE) pass->earlier = 0;
    pass->phase = TF_ENDED;
}

/* Ends a batch that has gone in parts. Training has yet to take its step. */
static void end_parts(tf_client *client) {
    tf_pass *pass = &client->training.pass;
    pass->loss /= (float)pass->earlier;
    if (pass->mode == TF_TRAIN) tf_pass_finish(pass);
    else end_batch(client);
}

/* Goes on from a pass that has ended: to the next part of its batch, to the step, or to the batch's end. */
static void end_pass(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    if (!tf_accumulates(pass) || !pass->rows) {
        end_batch(client);
        return;
    }
    pass->earlier += pass->rows;
    pass->rows = 0;
    if (pass->earlier == pass->whole || !training->left) end_parts(client);
}

/* Starts the pass if it can take no more samples, or drops the batch if none came. */
static void start_if_full(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool is_full = pass->rows == pass->capacity || (tf_accumulates(pass) && pass->earlier + pass->rows == pass->whole);
    if (is_full || (pass->rows && !training->left)) tf_pass_begin(pass);
    else if (!training->left && tf_place_of(pass, 0)) end_parts(client);
    else if (!training->left) training->in_batch = false;
}

static bool is_transforming(const tf_pass *pass) { return TF_FRONT_END && pass->phase == TF_TRANSFORMING; }

/* Tries the next sample of the epoch's order for the batch. */
static void load(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    uint32_t last = last_place(training->samples);
    uint32_t key = tf_mix(client->task.seed ^ training->part) + training->epochs;
    int wanted = pass->mode == TF_INFER ? TF_HELD_OUT : TF_TRAINED_ON;
    uint32_t index = shuffled(training->cursor, last, tf_mix(key));
    bool takes = tf_side_of(client, index) == wanted && read_sample(client, index);
    if (takes && goes_by_class(training)) takes = tf_take_from_quota(&training->sums, (uint32_t)*tf_target(pass, 0));
    if (takes) {
        if (tf_has_spectra(&pass->shape)) tf_features_begin(client, index);
        else tf_pass_take(pass);
        training->left--;
    }
    if (training->cursor++ == last) training->left = 0;
    if (!is_transforming(pass)) start_if_full(client);
}

void tf_training_begin(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    bool has_classes = !pass->shape.table->regression;
    memset(training->labels, 0, sizeof training->labels);
    memset(&training->survey, 0, sizeof training->survey);
    training->rows = training->held_out = 0;
    training->cursor = 0;
    training->batches = training->steps = 0;
    training->correct = training->scored = 0;
    training->losses = training->squares = training->variation = 0;
    training->limit = task->limit > 0 ? task->limit : INFINITY;
    training->stopped = training->failure = NULL;
    training->part = SCREENING;
    pass->rows = pass->seen = 0;
    pass->mask = has_classes && task->mask_loss ? training->labels : NULL;
    pass->sgd.rows = has_classes && task->mask_rows ? training->labels : NULL;
    if (tf_adds_up(training->kind)) tf_sums_begin(client);
    client->activity = TF_AT_WORK;
}

/* Says whether the survey should record the batch's predictions now. That is just before the loss, since the backward
 * pass overwrites the logits.
 */
static bool has_guesses(const tf_training *training) {
    const tf_pass *pass = &training->pass;
    bool is_before_loss = pass->phase == TF_LOSS && !pass->item;
    return is_before_loss && pass->mode == TF_TRAIN && !training->epochs && !pass->shape.table->regression;
}

/* This returns at the end of every batch, which is when the work area is free for predictions. */
bool tf_training_work(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    if (training->part == UPLOAD) {
        training->failure = tf_write_upload(client);
        return true;
    }
    uint32_t spent = 0;
    while (spent < BUDGET && !training->failure && training->part != UPLOAD) {
        if (TF_SPLIT && training->in_batch && pass->phase == TF_CUT) {
            training->failure = tf_split_send_activations(client);
            break;
        }
        if (training->in_batch && is_transforming(pass)) {
            spent += tf_features_step(client);
            if (!is_transforming(pass)) start_if_full(client);
            continue;
        }
        if (training->in_batch && pass->phase != TF_ENDED) {
            bool is_summing = TF_PASSES && pass->phase == TF_SUMMING;
            spent += tf_min(is_summing ? tf_sums_step(client) : tf_pass_step(pass), BUDGET);
            if (has_guesses(training)) tf_note_guesses(training);
            if (pass->phase != TF_ENDED) continue;
            end_pass(client);
            if (TF_ACCUMULATE && training->in_batch) continue;
            return false;
        }
        spent += 16 + 8 * pass->shape.values;
        if (training->part == SCREENING) {
            screen(client);
        } else if (training->part == CENSUS) {
            take_census(client);
        } else if (!training->in_batch) {
            begin_batch(client);
        } else {
            load(client);
            if (!training->in_batch) break;
        }
    }
    return training->failure != NULL;
}

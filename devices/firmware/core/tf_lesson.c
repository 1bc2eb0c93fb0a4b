/* A task's passes over the samples.
 *
 * Screening looks for wild values and overlapping windows. The census then counts each side, and surveys the samples.
 * Norm statistics follow if they are asked for, and then the task's own pass.
 */
#include "tf_parts.h"

enum { SCREENING, CENSUS, STATISTICS, MAIN, UPLOAD };
/* Multiplications in one step, beyond which no further unit is started. */
#define BUDGET 16384

const char TF_BAD_TARGET[] = "a sample's target is not one of the job's classes, or not finite";

static bool sound_target(const tf_shape *shape, const float *y) {
    if (!shape->table->regression) return *y >= 0 && *y < shape->table->outputs && *y == (float)(uint32_t)*y;
    for (uint32_t i = 0; i < shape->targets; i++)
        if (!tf_finite(y[i])) return false;
    return true;
}

/* Reads a sample into the batch's next row, and says whether it may be used. */
static bool read_sample(tf_client *client, uint32_t index) {
    const tf_samples *source = &client->config->samples;
    tf_lesson *lesson = &client->lesson;
    const tf_pass *pass = &lesson->pass;
    float *x = tf_input(pass, pass->rows), *y = tf_target(pass, pass->rows);
    if (index >= lesson->samples || index >= source->count(source->context)) return false;
    source->read(source->context, index, x, y);
    if (!sound_target(&pass->shape, y)) {
        lesson->failure = TF_BAD_TARGET;
        return false;
    }
    return !tf_is_beyond(lesson, x);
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
    tf_lesson *lesson = &client->lesson;
    uint8_t mode = lesson->pass.mode;
    lesson->cursor = 0;
    lesson->fruitful = false;
    lesson->left = mode == TF_TRAIN   ? lesson->rows
                   : mode == TF_INFER ? lesson->held_out
                                      : tf_min(lesson->rows, client->task.samples);
}

/* From here the residual's place holds what the trained weights are to be measured from. */
static void begin_training(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    const tf_sgd *sgd = &lesson->pass.sgd;
    bool owed = lesson->owed && lesson->owed_alone == client->task.alone && client->task.feedback > 0;
    for (uint32_t i = 0; i < lesson->pass.shape.table->parameters; i++) {
        lesson->residual[i] = sgd->weights[i] - (owed ? lesson->residual[i] : 0);
        if (sgd->velocity) sgd->velocity[i] = 0;
    }
    lesson->owed = false;
}

static void next_part(tf_client *client) {
    const tf_message *task = &client->task;
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    bool measures = (pass->shape.norm_channels || tf_is_front(&pass->shape)) && lesson->kind != TF_INFER &&
                    tf_equal(task->measure, task->tier);
    if (++lesson->part == STATISTICS && !measures) lesson->part++;
    if (lesson->part == MAIN && lesson->kind == TF_MEASURE) lesson->part++;
    pass->mode = lesson->part == STATISTICS ? TF_MEASURE : lesson->kind;
    lesson->epochs = 0;
    if (lesson->part == STATISTICS) memset(pass->moments, 0, 8 * pass->shape.norm_channels);
    if (lesson->part == MAIN && lesson->kind == TF_TRAIN) begin_training(client);
    begin_epoch(client);
}

static void screen(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    uint32_t *beyond = &lesson->survey.header.beyond;
    if (lesson->cursor < lesson->samples) {
        if (!read_sample(client, lesson->cursor++)) ++*beyond;
        tf_watch_overlap(client, tf_input(&lesson->pass, 0));
        return;
    }
    /* What most samples have is no glitch. */
    if (*beyond > lesson->samples / 2) lesson->limit = INFINITY;
    lesson->part = CENSUS;
    lesson->cursor = 0;
}

static void count_sample(tf_client *client, uint32_t index) {
    tf_lesson *lesson = &client->lesson;
    const tf_pass *pass = &lesson->pass;
    const float *y = tf_target(pass, 0);
    if (!read_sample(client, index)) return;
    if (client->task.survey) tf_survey_sample(lesson, tf_input(pass, 0), y);
    int side = tf_side_of(client, index);
    if (side == TF_HELD_OUT) lesson->held_out++;
    if (side != TF_TRAINED_ON) return;
    lesson->rows++;
    if (!pass->shape.table->regression) tf_set_bit(lesson->labels, (uint32_t)*y);
}

static void take_census(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    if (lesson->cursor < lesson->samples) {
        count_sample(client, lesson->cursor++);
    } else if (lesson->rows) {
        next_part(client);
    } else if (client->task.holdout > 0) {
        /* Nothing was left to train on, so it starts again and holds nothing out. */
        client->task.holdout = 0;
        tf_lesson_begin(client);
    } else {
        lesson->failure = "it has no samples";
    }
}

static void end_batch(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    const tf_table *table = pass->shape.table;
    if (pass->mode == TF_MEASURE) pass->seen += pass->rows;
    else if (pass->mode == TF_INFER) tf_score_batch(lesson);
    else lesson->losses += pass->loss, lesson->steps++;
    if (!tf_finite(lesson->losses)) lesson->part = UPLOAD;
    tf_meter_count(client,
                   (float)pass->rows * (pass->mode == TF_TRAIN ? table->train_operations : table->infer_operations));
    if (TF_SPLIT) lesson->squares = pass->squares;
    lesson->in_batch = false;
    lesson->fruitful = true;
}

/* A last batch of one is left out, because batch norm can learn nothing from it. */
static void begin_batch(tf_client *client) {
    const tf_message *task = &client->task;
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    bool trains = pass->mode == TF_TRAIN, over = trains && task->steps && lesson->steps >= task->steps;
    if (!lesson->left || (lesson->left == 1 && lesson->fruitful && pass->mode != TF_INFER)) {
        lesson->epochs++;
        over |= !trains || !lesson->fruitful || (task->epochs ? lesson->epochs >= task->epochs : !task->steps);
        begin_epoch(client);
    }
    if (over || (lesson->stopped = tf_meter_check(client))) {
        next_part(client);
        return;
    }
    lesson->in_batch = true;
    pass->noise = tf_mix(task->seed) + ++lesson->batches;
    pass->rows = 0;
    pass->phase = TF_ENDED;
}

static void load(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    uint32_t last = last_place(lesson->samples), key = tf_mix(client->task.seed ^ lesson->part) + lesson->epochs;
    int wanted = pass->mode == TF_INFER ? TF_HELD_OUT : TF_TRAINED_ON;
    uint32_t index = shuffled(lesson->cursor, last, tf_mix(key));
    if (tf_side_of(client, index) == wanted && read_sample(client, index)) {
        tf_pass_take(pass);
        lesson->left--;
    }
    if (lesson->cursor++ == last) lesson->left = 0;
    if (pass->rows == pass->capacity || (pass->rows && !lesson->left)) tf_pass_begin(pass);
    else if (!lesson->left) lesson->in_batch = false;
}

void tf_lesson_begin(tf_client *client) {
    const tf_message *task = &client->task;
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    bool classes = !pass->shape.table->regression;
    memset(lesson->labels, 0, sizeof lesson->labels);
    memset(&lesson->survey, 0, sizeof lesson->survey);
    lesson->rows = lesson->held_out = lesson->cursor = lesson->batches = lesson->steps = 0;
    lesson->correct = lesson->scored = 0;
    lesson->losses = lesson->squares = lesson->variation = 0;
    lesson->limit = task->limit > 0 ? task->limit : INFINITY;
    lesson->stopped = lesson->failure = NULL;
    lesson->part = SCREENING;
    pass->rows = pass->seen = 0;
    pass->mask = classes && task->mask_loss ? lesson->labels : NULL;
    pass->sgd.rows = classes && task->mask_rows ? lesson->labels : NULL;
    client->activity = TF_AT_WORK;
}

/* The backward pass overwrites the logits, so guesses are taken just before the loss. */
static bool has_guesses(const tf_lesson *lesson) {
    const tf_pass *pass = &lesson->pass;
    bool is_before_loss = pass->phase == TF_LOSS && !pass->item;
    return is_before_loss && pass->mode == TF_TRAIN && !lesson->epochs && !pass->shape.table->regression;
}

/* It returns at the end of every batch, which is when the work area is free for predictions. */
bool tf_lesson_work(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    if (lesson->part == UPLOAD) {
        lesson->failure = tf_write_upload(client);
        return true;
    }
    for (uint32_t spent = 0; spent < BUDGET && !lesson->failure && lesson->part != UPLOAD;) {
        if (TF_SPLIT && lesson->in_batch && pass->phase == TF_CUT) return (lesson->failure = tf_ask(client)) != NULL;
        if (lesson->in_batch && pass->phase != TF_ENDED) {
            spent += tf_min(tf_pass_step(pass), BUDGET);
            if (has_guesses(lesson)) tf_note_guesses(lesson);
            if (pass->phase == TF_ENDED) return end_batch(client), false;
            continue;
        }
        spent += 16 + 8 * pass->shape.values;
        if (lesson->part == SCREENING) screen(client);
        else if (lesson->part == CENSUS) take_census(client);
        else if (!lesson->in_batch) begin_batch(client);
        else if (load(client), !lesson->in_batch) break;
    }
    return lesson->failure != NULL;
}

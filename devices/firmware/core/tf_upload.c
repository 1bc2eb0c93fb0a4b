/* A finished task's sections, written over the weights. */
#include "tf_codec.h"
#include "tf_json.h"
#include "tf_parts.h"

#define LARGEST_CHANGE 1e6f
#define TALLY_ROOM 96

const char TF_DIVERGED[] = "training diverged; lower train.lr, or scale the input with data.mean and data.std";

/* Writes a section's name, and returns where its contents go. */
static uint8_t *open_section(uint8_t *section, const char *name, const char *rest) {
    size_t first = tf_length(name), second = tf_length(rest);
    *section = (uint8_t)(first + second);
    memcpy(section + 5, name, first);
    memcpy(section + 5 + first, rest, second);
    return section + 5 + *section;
}

uint8_t *tf_close_section(uint8_t *section, uint8_t *end) {
    tf_put32(section + 1, (uint32_t)(end - section) - 5 - *section);
    return end;
}

uint8_t *tf_put_section(uint8_t *section, const char *name, const void *contents, uint32_t size) {
    uint8_t *start = memcpy(open_section(section, name, ""), contents, size);
    return tf_close_section(section, start + size);
}

/* Beside compressed weights they go as bfloat16. */
static uint8_t *put_norm(const tf_client *client, uint8_t *section) {
    const tf_pass *pass = &client->lesson.pass;
    bool brief = client->lesson.kind == TF_TRAIN && tf_given(&client->task.check);
    uint8_t *at = tf_put32(open_section(section, "norm/", client->task.tier), pass->seen);
    for (uint32_t i = 0; i < 2 * pass->shape.norm_channels; i++) {
        uint32_t bits = tf_get32(pass->moments + i);
        at = brief ? tf_put32(at, (bits + 0x8000) >> 16) - 2 : tf_put32(at, bits);
    }
    return tf_close_section(section, at);
}

/* Puts a header before the counts, which end where the other sections begin, and returns the section's start. */
static uint8_t *put_classes(const tf_lesson *lesson, uint8_t *end) {
    const uint8_t sizes[] = {lesson->bin_bits, sizeof(uint16_t)};
    uint8_t *section = tf_class_counts(lesson) - TF_CLASSES_HEADER;
    tf_put_section(section, "classes", sizes, sizeof sizes);
    tf_close_section(section, end);
    return section;
}

static uint8_t *put_tally(const tf_client *client, uint8_t *section) {
    const tf_lesson *lesson = &client->lesson;
    uint8_t *start = open_section(section, "tally", "");
    tf_writer writer = tf_write_object(start, start + TALLY_ROOM);
    tf_write_whole(&writer, "count", lesson->scored);
    tf_write_whole(&writer, "correct", lesson->correct);
    tf_write_real(&writer, "error", lesson->losses);
    if (lesson->pass.shape.table->regression && !client->task.quiet)
        tf_write_real(&writer, "variation", lesson->variation);
    return tf_close_section(section, tf_write_end(&writer));
}

static uint8_t *put_update(tf_client *client, uint8_t *section) {
    const tf_message *task = &client->task;
    tf_lesson *lesson = &client->lesson;
    const tf_table *table = lesson->pass.shape.table;
    uint8_t *at = open_section(section, "update", "");
    section = tf_close_section(section, tf_encode(lesson->residual, table->parameters, task->density, task->bits, at));
    for (uint32_t i = 0; i < table->parameters; i++) lesson->residual[i] *= task->feedback;
    lesson->owed = true;
    lesson->owed_alone = task->alone;
    if (tf_is_front(&lesson->pass.shape))
        section = tf_put_section(section, "squares", &lesson->squares, sizeof lesson->squares);
    uint32_t present = 0, size = tf_whole_bytes(table->outputs);
    for (uint32_t i = 0; lesson->pass.sgd.rows && i < table->outputs; i++) present += tf_bit(lesson->labels, i);
    if (!present || present == table->outputs) return section;
    return tf_put_section(section, "labels", lesson->labels, size);
}

static const char *failure_of(const tf_lesson *lesson) {
    const tf_pass *pass = &lesson->pass;
    if (!tf_finite(lesson->losses)) return lesson->kind == TF_TRAIN ? TF_DIVERGED : "the model's outputs are not finite";
    if (lesson->kind == TF_INFER) return lesson->stopped;
    if (!(lesson->kind == TF_MEASURE ? pass->seen : lesson->steps))
        return lesson->stopped ? lesson->stopped : "there was nothing to do";
    for (uint32_t i = 0; lesson->kind == TF_TRAIN && i < pass->shape.table->parameters; i++)
        if (!(fabsf(lesson->residual[i] = pass->weights[i] - lesson->residual[i]) <= LARGEST_CHANGE)) return TF_DIVERGED;
    return NULL;
}

const char *tf_write_upload(tf_client *client) {
    tf_lesson *lesson = &client->lesson;
    const char *failure = failure_of(lesson);
    if (failure) return failure;
    uint8_t *start = (uint8_t *)lesson->pass.sgd.weights, *at = start;
    memset(start, 0, (size_t)((uint8_t *)client->config->arena + lesson->blob_end - start));
    if (lesson->kind == TF_TRAIN) at = put_update(client, at);
    if (lesson->kind == TF_INFER) at = put_tally(client, at);
    if (lesson->pass.seen) at = put_norm(client, at);
    if (client->task.survey) at = tf_put_survey(lesson, at);
    if (lesson->bin_bits && lesson->scored <= UINT16_MAX) start = put_classes(lesson, start);
    lesson->upload_bytes = start;
    lesson->upload_size = (uint32_t)(at - start);
    lesson->upload = tf_digest_of(start, lesson->upload_size);
    return NULL;
}

/* A finished task's sections, written over the weights. */
#include "tf_upload.h"

#include "tf_codec.h"
#include "tf_json.h"
#include "tf_pass.h"
#include "tf_reasons.h"
#include "tf_score.h"
#include "tf_sections.h"
#include "tf_survey.h"

#define LARGEST_CHANGE 1e6f
#define TALLY_ROOM 96

/* Beside compressed weights they go as bfloat16. */
static uint8_t *put_norm(const tf_client *client, uint8_t *section) {
    const tf_pass *pass = &client->training.pass;
    bool brief = client->training.kind == TF_TRAIN && tf_given(&client->task.check);
    uint8_t *at = tf_put32(tf_open_section(section, "norm/", client->task.tier), pass->seen);
    for (uint32_t i = 0; i < 2 * pass->shape.norm_channels; i++) {
        uint32_t bits = tf_get32(pass->moments + i);
        at = brief ? tf_put32(at, (bits + 0x8000) >> 16) - 2 : tf_put32(at, bits);
    }
    return tf_close_section(section, at);
}

/* Puts a header before the counts, which end where the other sections begin, and returns the section's start. */
static uint8_t *put_classes(const tf_training *training, uint8_t *end) {
    const uint8_t sizes[] = {training->bin_bits, sizeof(uint16_t)};
    uint8_t *section = tf_class_counts(training) - TF_CLASSES_HEADER;
    tf_put_section(section, "classes", sizes, sizeof sizes);
    tf_close_section(section, end);
    return section;
}

static uint8_t *put_tally(const tf_client *client, uint8_t *section) {
    const tf_training *training = &client->training;
    uint8_t *start = tf_open_section(section, "tally", "");
    tf_writer writer = tf_write_object(start, start + TALLY_ROOM);
    tf_write_whole(&writer, "count", training->scored);
    tf_write_whole(&writer, "correct", training->correct);
    tf_write_real(&writer, "error", training->losses);
    if (training->pass.shape.table->regression && !client->task.quiet)
        tf_write_real(&writer, "variation", training->variation);
    return tf_close_section(section, tf_write_end(&writer));
}

static uint8_t *put_update(tf_client *client, uint8_t *section) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    const tf_table *table = training->pass.shape.table;
    uint8_t *at = tf_open_section(section, "update", "");
    section = tf_close_section(section, tf_encode(training->residual, table->parameters, task->density, task->bits, at));
    for (uint32_t i = 0; i < table->parameters; i++) training->residual[i] *= task->feedback;
    training->owed = true;
    training->owed_alone = task->alone;
    if (tf_is_front(&training->pass.shape))
        section = tf_put_section(section, "squares", &training->squares, sizeof training->squares);
    uint32_t present = 0, size = tf_whole_bytes(table->outputs);
    for (uint32_t i = 0; training->pass.sgd.rows && i < table->outputs; i++) present += tf_bit(training->labels, i);
    if (!present || present == table->outputs) return section;
    return tf_put_section(section, "labels", training->labels, size);
}

static const char *failure_of(const tf_training *training) {
    const tf_pass *pass = &training->pass;
    if (!tf_finite(training->losses)) return training->kind == TF_TRAIN ? TF_DIVERGED : "the model's outputs are not finite";
    if (training->kind == TF_INFER) return training->stopped;
    if (!(training->kind == TF_MEASURE ? pass->seen : training->steps))
        return training->stopped ? training->stopped : "there was nothing to do";
    for (uint32_t i = 0; training->kind == TF_TRAIN && i < pass->shape.table->parameters; i++)
        if (!(fabsf(training->residual[i] = pass->weights[i] - training->residual[i]) <= LARGEST_CHANGE)) return TF_DIVERGED;
    return NULL;
}

const char *tf_write_upload(tf_client *client) {
    tf_training *training = &client->training;
    const char *failure = failure_of(training);
    if (failure) return failure;
    uint8_t *start = (uint8_t *)training->pass.sgd.weights, *at = start;
    memset(start, 0, (size_t)((uint8_t *)client->config->arena + training->blob_end - start));
    if (training->kind == TF_TRAIN) at = put_update(client, at);
    if (training->kind == TF_INFER) at = put_tally(client, at);
    if (training->pass.seen) at = put_norm(client, at);
    if (client->task.survey) at = tf_put_survey(training, at);
    if (training->bin_bits && training->scored <= UINT16_MAX) start = put_classes(training, start);
    training->upload_bytes = start;
    training->upload_size = (uint32_t)(at - start);
    training->upload = tf_digest_of(start, training->upload_size);
    return NULL;
}

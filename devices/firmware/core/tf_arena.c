/* Where a task's arrays lie in the arena:
 *
 *     table | residual | held weights | norm statistics | momentum | gradient | counts | weights | work ... | a model
 *
 * During training the residual's place holds the start weights minus the residual, so the update is one subtraction.
 * Downloads end a little past the weights and are decoded in place, and the upload is written over the weights.
 * The counts by class are sent from where they lie, as the upload's first section.
 */
#include "tf_parts.h"

#define MOST_COUNTED_CLASSES 100
#define MOST_BIN_BITS 5
#define FEWEST_BIN_BITS 4

/* Floats by which a blob may outgrow the weights: a run that is being decoded, headers, positions and statistics. */
static uint32_t slack(const tf_shape *shape) {
    const tf_table *table = shape->table;
    return 256 + table->parameters / 128 + table->parameters / 32 + 8u * table->stages + 2 * shape->norm_channels;
}

void tf_forget(tf_lesson *lesson) { memset(lesson, 0, sizeof *lesson); }

/* Chooses the finest histograms that fit in `spare` floats, and returns the floats that the class counts take. */
static uint32_t fit_class_counts(tf_lesson *lesson, size_t spare) {
    uint32_t classes = lesson->pass.shape.table->outputs;
    for (uint8_t bits = MOST_BIN_BITS; bits >= FEWEST_BIN_BITS; bits--) {
        uint32_t floats = (TF_CLASSES_HEADER + tf_class_bytes(classes, bits) + 3) / 4;
        if (floats > spare) continue;
        lesson->bin_bits = bits;
        return floats;
    }
    return 0;
}

static bool counts_by_class(const tf_client *client) {
    const tf_table *table = client->lesson.pass.shape.table;
    bool has_classes = !table->regression && table->outputs >= 2 && table->outputs <= MOST_COUNTED_CLASSES;
    return client->task.classes && client->lesson.kind == TF_INFER && has_classes;
}

const char *tf_lay_out(tf_client *client) {
    const tf_message *task = &client->task;
    tf_lesson *lesson = &client->lesson;
    tf_pass *pass = &lesson->pass;
    const tf_shape *shape = &pass->shape;
    uint32_t parameters = shape->table->parameters, one = slack(shape) + shape->fixed + shape->each;
    bool trains = lesson->kind == TF_TRAIN, moves = trains && task->momentum > 0, pulled = trains && task->proximal > 0;
    lesson->samples = client->config->samples.count(client->config->samples.context);
    /* Scores do not depend on the batch, so a batch of one leaves the most room for the counts. */
    bool counts = counts_by_class(client);
    pass->capacity = counts ? 1 : tf_max(1, tf_min(task->batch, lesson->samples));
    uint64_t work = shape->fixed + (uint64_t)pass->capacity * shape->each;
    if (work < one) work = one;
    uint64_t need = shape->bytes / 4 + (2u + moves + pulled) * parameters + 2 * shape->norm_channels + work;
    if (need > client->config->arena_size / 4 || need > UINT32_MAX / 4) return "the task does not fit its arena";
    if (need > client->shelf.limit / 4) tf_shelf_evict(client);

    size_t spare = client->shelf.limit / 4 - (size_t)need;
    lesson->bin_bits = 0;
    uint32_t class_floats = counts ? fit_class_counts(lesson, spare) : 0;
    spare -= class_floats;
    bool holds = pulled || (tf_given(&task->check) && spare >= parameters);
    bool keeps_gradient = trains && task->clip > 0 && spare >= parameters * (holds && !pulled ? 2 : 1);
    float *start = client->config->arena, *next = lesson->residual = start + shape->bytes / 4;
    next += parameters;
    lesson->held = holds ? next : NULL;
    if (holds) next += parameters;
    else memset(&lesson->held_check, 0, sizeof lesson->held_check);
    lesson->kept_end = 4 * (size_t)(next - start);
    pass->known = pass->moments = next;
    next += 2 * shape->norm_channels;
    pass->sgd =
        (tf_sgd){task->lr, task->momentum, task->decay, task->clip, task->proximal, NULL, NULL, NULL, NULL, NULL};
    pass->sgd.start = lesson->held;
    if (moves) pass->sgd.velocity = next, next += parameters;
    if (keeps_gradient) pass->sgd.gradient = next, next += parameters;
    memset(next, 0, sizeof *next * class_floats);
    next += class_floats;
    pass->weights = pass->sgd.weights = next;
    pass->work = next + parameters;
    lesson->blob_end = 4 * ((size_t)(pass->work - start) + slack(shape));
    lesson->end = 4 * ((size_t)(pass->work - start) + (size_t)work);
    return NULL;
}

/* Where a task's arrays lie in the arena:
 *
 *     table | residual | held weights | norm statistics | moments | gradient | sums | weights | work ... | a model
 *
 * During training the error-feedback residual's place holds the start weights minus the residual, so the update is one
 * subtraction. Downloads end a little past the weights and are decoded in place, and the upload is written over the
 * weights. The sums, such as the counts by class, are sent from where they lie, as the upload's first sections.
 *
 * A `count` or `sum` task does without the residual's place if room is short, and a `count` task has no weights.
 * Whatever is left between the work area and a model keeps a front end's features.
 */
#include "tf_arena.h"

#include "tf_adam.h"
#include "tf_histogram.h"
#include "tf_pass.h"
#include "tf_score.h"
#include "tf_sums.h"

#define MOST_COUNTED_CLASSES 100
#define MOST_BIN_BITS 5
#define FEWEST_BIN_BITS 4

/* Returns the floats by which a blob may outgrow the weights: a run that is being decoded, headers, positions and
 * statistics.
 */
static uint32_t slack(const tf_shape *shape) {
    const tf_table *table = shape->table;
    return 256 + table->parameters / 128 + table->parameters / 32 + 8u * table->stages + 2 * shape->norm_channels;
}

void tf_arena_open(tf_client *client) { client->arena.limit = tf_arena_size(client); }

void tf_arena_forget(tf_training *training) { memset(training, 0, sizeof *training); }

void tf_arena_clear_from(tf_training *training, size_t start) {
    if (training->kept_end > start || !training->kept_end) tf_arena_forget(training);
}

void tf_arena_release_download(tf_client *client) {
    if (client->offered.into) client->offered.active = false;
    client->arena.limit = tf_arena_size(client) - client->arena.model_size;
}

void tf_arena_evict_model(tf_client *client) {
    if (client->arena.model_size) {
        client->store.model = NULL;
        client->arena.model_size = 0;
        memset(&client->models, 0, sizeof client->models);
    }
    tf_arena_release_download(client);
}

uint8_t *tf_arena_reserve_download(tf_client *client, uint32_t size) {
    tf_arena_release_download(client);
    if (size > client->arena.limit) tf_arena_evict_model(client);
    client->arena.limit -= size;
    tf_arena_clear_from(&client->training, client->arena.limit);
    return (uint8_t *)client->config->arena + client->arena.limit;
}

/* The two places may overlap, so this copies backwards. */
const uint8_t *tf_arena_keep_download(tf_client *client) {
    const tf_download *download = &client->offered;
    uint8_t *to = (uint8_t *)client->config->arena + tf_arena_size(client);
    for (uint32_t left = download->size; left;) *--to = download->into[--left];
    client->arena.model_size = download->size;
    return to;
}

/* Chooses the finest histograms that fit in `spare` floats, and returns the floats that the class counts take. */
static uint32_t fit_class_counts(tf_training *training, size_t spare) {
    uint32_t classes = training->pass.shape.table->outputs;
    for (uint8_t bits = MOST_BIN_BITS; bits >= FEWEST_BIN_BITS; bits--) {
        uint32_t floats = (TF_CLASSES_HEADER + tf_class_bytes(classes, bits) + 3) / 4;
        if (floats > spare) continue;
        training->bin_bits = bits;
        return floats;
    }
    return 0;
}

static bool counts_by_class(const tf_client *client) {
    const tf_table *table = client->training.pass.shape.table;
    bool has_classes = tf_is_multi_label(table) || (!table->regression && table->outputs >= 2);
    if (!has_classes || table->outputs > MOST_COUNTED_CLASSES) return false;
    return client->task.classes && client->training.kind == TF_INFER;
}

/* Says whether a task that has no use for the residual's place should keep it, and takes it out of `spare` if so.
 * An empty one is kept only if there is room to hold the weights as well.
 */
static bool spares_residual(tf_training *training, size_t *spare) {
    uint32_t parameters = training->pass.shape.table->parameters;
    if (*spare < (training->has_residual ? parameters : 2 * parameters)) {
        training->has_residual = false;
        return false;
    }
    *spare -= parameters;
    return true;
}

/* Says whether a task's batches may go in parts, which they can if no sample's result depends on the others. */
static bool may_go_in_parts(const tf_training *training) {
    const tf_pass *pass = &training->pass;
    return TF_ACCUMULATE && pass->capacity > 1 && !pass->shape.norm_channels && !tf_is_client_half(&pass->shape);
}

const char *tf_arena_lay_out(tf_client *client) {
    const tf_message *task = &client->task;
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    const tf_shape *shape = &pass->shape;
    uint32_t parameters = shape->table->parameters;
    bool trains = training->kind == TF_TRAIN;
    bool adds_up = tf_adds_up(training->kind);
    bool is_forward_only = adds_up && !tf_is_gradient(training->kind);
    if (TF_PASSES) tf_table_resize(&pass->shape, is_forward_only);
    bool has_momentum = trains && task->momentum > 0;
    bool is_adam = TF_ADAM && trains && tf_equal(task->optimizer, "adam");
    bool has_squares = is_adam && task->beta2 > 0;
    bool has_proximal = trains && task->proximal > 0;
    training->samples = client->config->samples.count(client->config->samples.context);
    /* Scores do not depend on the batch, so a batch of one leaves the most room for the counts. */
    bool counts = counts_by_class(client);
    pass->capacity = counts || adds_up ? 1 : tf_max(1, tf_min(task->batch, training->samples));

    /* First comes what the task cannot do without. The work area must hold a prediction beside a blob, too. */
    uint32_t least_work = slack(shape) + shape->fixed + shape->each;
    uint64_t work = shape->fixed + (uint64_t)pass->capacity * shape->each;
    if (work < least_work) work = least_work;
    uint32_t weight_floats = tf_is_count(training->kind) ? 0 : parameters;
    uint32_t sum_floats = adds_up ? tf_sums_floats(client) : 0;
    /* A board that can train an autoencoder must be able to score it, so training leaves room for that too. */
    bool has_histogram = tf_is_autoencoder(shape->table) && !adds_up;
    if (has_histogram) sum_floats = sizeof(tf_histogram) / sizeof(float);
    uint32_t vectors = is_forward_only ? 0 : 1; /* The first one beside the weights is the residual. */
    if (has_momentum) vectors++;
    if (has_squares) vectors++;
    if (has_proximal) vectors++;
    uint64_t need = shape->bytes / 4 + vectors * parameters + 2 * shape->norm_channels + sum_floats + weight_floats;
    /* If the batch does not fit, its samples go one at a time. The sum of their gradients lies before the work area,
     * and between batches a blob may outgrow the weights into it.
     */
    uint32_t batch = pass->capacity;
    uint32_t summed = 0;
    if (may_go_in_parts(training) && need + work > client->config->arena_size / 4) {
        pass->capacity = 1;
        summed = trains ? parameters : 0;
        work = tf_max(least_work, summed + shape->fixed + shape->each);
    }
    need += work;
    if (need > client->config->arena_size / 4 || need > UINT32_MAX / 4) return "the task does not fit its arena";
    if (need > client->arena.limit / 4) tf_arena_evict_model(client);

    /* What is spare goes to the counts by class or the residual, then to a copy of the weights, and then to the
     * gradient or to larger parts.
     */
    size_t spare = client->arena.limit / 4 - (size_t)need;
    training->bin_bits = 0;
    uint32_t class_floats = counts ? fit_class_counts(training, spare) : 0;
    spare -= class_floats;
    bool keeps_residual = !is_forward_only || spares_residual(training, &spare);
    if (tf_is_gradient(training->kind)) training->has_residual = false;
    bool holds_weights = has_proximal;
    if (!holds_weights && tf_given(&task->check) && spare >= parameters) {
        holds_weights = true;
        spare -= parameters;
    }
    bool goes_in_parts = TF_ACCUMULATE && pass->capacity < batch;
    bool keeps_gradient = trains && !goes_in_parts && task->clip > 0 && spare >= parameters;
    if (goes_in_parts && !tf_has_spectra(shape)) { /* Kept features would save more than larger parts. */
        uint32_t further = (uint32_t)(spare / shape->each < batch ? spare / shape->each : batch - 1);
        pass->capacity += further;
        work += further * shape->each;
    }
    if (TF_ACCUMULATE) pass->whole = goes_in_parts && training->kind <= TF_POLL ? batch : 0;

    float *start = client->config->arena;
    training->residual = start + shape->bytes / 4;
    float *next = training->residual + (keeps_residual ? parameters : 0);
    /* Weights that a `sum` task has held in the residual's place serve a `gradient` task until its work begins. */
    bool borrows_weights = tf_is_gradient(training->kind) && training->held == training->residual;
    if (holds_weights) {
        if (TF_PASSES && training->held && training->held != next)
            memcpy(next, training->held, sizeof *next * parameters);
        training->held = next;
        next += parameters;
    } else if (!borrows_weights) {
        training->held = NULL;
        memset(&training->held_check, 0, sizeof training->held_check);
    }
    training->kept_end = 4 * (size_t)(next - start);
    pass->known = pass->moments = next;
    next += 2 * shape->norm_channels;
    pass->sgd = (tf_sgd){
        .lr = task->lr,
        .momentum = task->momentum,
        .decay = task->decay,
        .clip = task->clip,
        .proximal = task->proximal,
        .start = training->held,
    };
    if (has_momentum) {
        pass->sgd.velocity = next;
        next += parameters;
    }
    if (is_adam) tf_adam_begin(&pass->sgd, task->beta2, has_squares ? next : NULL, parameters);
    if (has_squares) next += parameters;
    if (keeps_gradient) {
        pass->sgd.gradient = next;
        next += parameters;
    }
    memset(next, 0, sizeof *next * (has_histogram ? sum_floats : class_floats));
    if (TF_PASSES) training->sums = (tf_sums){.room = next};
    next += class_floats + sum_floats;
    pass->weights = pass->sgd.weights = training->weights = next;
    next += weight_floats;
    if (summed) pass->sgd.gradient = next;
    pass->work = next + summed;
    training->blob_end = 4 * ((size_t)(next - start) + slack(shape));
    training->end = 4 * ((size_t)(next - start) + (size_t)work);
    return NULL;
}

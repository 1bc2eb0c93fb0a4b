/* Where the sums lie in their room, and how a sample is added to them. A task has only the parts that it needs:
 *
 *     headers | norm statistics
 *     headers | counts | quotas | class rows | scatter | fit | gaps
 *
 * sdk/tierfed/heads/arena.py counts the same.
 */
#include "tf_sums.h"

#include "tf_codec.h"
#include "tf_head.h"
#include "tf_pass.h"
#include "tf_quota.h"
#include "tf_score.h"

/* The upload is written over the sums. These floats come first, so that it never overtakes what it is made from. */
#define HEADERS 12
/* One sample's cross-entropy counts up to this, so that a few wrong labels cannot set the head's scale. */
#define LARGEST_LOSS 10.0f

bool tf_sums_accept(tf_client *client) {
    tf_message *task = &client->task;
    const tf_shape *shape = &client->training.pass.shape;
    uint8_t kind = client->training.kind;
    if (kind != TF_SUM) task->moments = false;
    if (kind != TF_SUM || task->moments) task->features = task->fit = false;
    if (kind == TF_COUNT) return !shape->table->regression;
    if (task->moments) return shape->norm_channels && (!tf_gives_head(task) || tf_has_head(shape->table));
    return tf_has_head(shape->table) && (kind == TF_GRADIENT || task->features || task->fit);
}

/* Returns the floats of the class rows and the scatter together. */
static uint32_t feature_floats(uint32_t classes, uint32_t features) {
    return classes * (TF_ROW_MEANS + features) + features * (features + 1) / 2;
}

/* Returns how many features the task sums. */
static uint32_t features_of(const tf_client *client) {
    return client->task.features ? tf_folded(client->training.pass.shape.table) : 0;
}

uint32_t tf_sums_floats(const tf_client *client) {
    const tf_message *task = &client->task;
    const tf_shape *shape = &client->training.pass.shape;
    uint32_t classes = shape->table->outputs;
    uint32_t features = features_of(client);
    uint32_t floats = 2 * (task->moments ? shape->norm_channels : classes);
    if (task->features || task->fit) floats += feature_floats(classes, features) + TF_FIT_COLUMNS * classes + features;
    if (client->training.kind != TF_COUNT && tf_gives_head(task))
        floats = tf_max(floats, tf_head_floats(shape->table));
    return HEADERS + floats;
}

void tf_sums_begin(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    tf_sums *sums = &training->sums;
    uint32_t classes = pass->shape.table->outputs;
    memset(sums->room, 0, sizeof(float) * tf_sums_floats(client));
    pass->moments = client->task.moments ? sums->room + HEADERS : NULL;
    pass->sgd.rows = NULL;
    if (client->task.moments) return;
    sums->counts = sums->room + HEADERS;
    sums->quotas = sums->counts + classes;
    sums->rows = sums->quotas + classes;
    if (training->kind == TF_SUM) sums->fit = sums->rows + feature_floats(classes, features_of(client));
    if (training->kind != TF_GRADIENT) return;

    /* Each sample's step goes to the residual's place, and so the weights stay as they are. */
    pass->sgd = (tf_sgd){.lr = client->task.lr, .weights = training->residual};
    memset(training->residual, 0, sizeof(float) * pass->shape.table->parameters);
    if (training->held != training->residual) return;
    training->held = NULL;
    memset(&training->held_check, 0, sizeof training->held_check);
}

/* Adds the sample's answer, and its cross-entropy at each scale of the logits, to its class's row of the fit. */
static void add_fit(const tf_pass *pass, uint32_t label, float *row) {
    const float *logits = tf_outputs(pass, 0);
    uint32_t answer = tf_likeliest(pass, 0);
    float scale = 2;
    row[TF_FIT_SAMPLES]++;
    if (answer == label) row[TF_FIT_RIGHT]++;
    for (uint32_t column = TF_FIT_LOSSES; column < TF_FIT_COLUMNS; column++, scale /= 2) {
        float total = 0;
        for (uint32_t i = 0; i < pass->shape.table->outputs; i++) total += tf_exp(scale * (logits[i] - logits[answer]));
        float loss = tf_log(total) - scale * (logits[label] - logits[answer]);
        row[column] += loss > LARGEST_LOSS ? LARGEST_LOSS : loss;
    }
}

/* Folds the sample's features, and moves its class's means towards them. `gaps` keeps how far they were from those. */
static void add_means(const tf_view *view, uint32_t features, float *row, float *gaps) {
    float samples = ++row[TF_ROW_SAMPLES];
    for (uint32_t i = 0; i < features; i++) {
        gaps[i] = -row[TF_ROW_MEANS + i];
        for (uint32_t at = i; at < view->stage->in.channels; at += TF_MOST_FEATURES) gaps[i] += view->in[at];
        row[TF_ROW_MEANS + i] += gaps[i] / samples;
    }
}

/* Adds the sample to one line of the scatter by Welford's method, in which a large mean does not cancel the variance.
 * The scatter has its diagonal first, and then the entries below that, line by line.
 */
static void add_scatter(float *scatter, uint32_t features, uint32_t line, const float *gaps, float samples) {
    float weighted = gaps[line] * (samples - 1) / samples;
    float *below = scatter + features + line * (line - 1) / 2;
    scatter[line] += weighted * gaps[line];
    for (uint32_t i = 0; i < line; i++) below[i] += weighted * gaps[i];
}

/* The first unit is the fit, and the second the means. Each further one is a line of the scatter. */
uint32_t tf_sums_step(tf_client *client) {
    tf_pass *pass = &client->training.pass;
    const tf_sums *sums = &client->training.sums;
    uint32_t classes = pass->shape.table->outputs;
    uint32_t label = (uint32_t)*tf_target(pass, 0);
    uint32_t features = tf_is_summable(sums, label) ? features_of(client) : 0;
    uint32_t item = pass->item++;
    float *row = sums->rows + label * (TF_ROW_MEANS + features);
    float *gaps = sums->fit + TF_FIT_COLUMNS * classes;
    if (item == 0) {
        if (client->task.fit) add_fit(pass, label, sums->fit + TF_FIT_COLUMNS * label);
        return 128 * classes;
    }
    if (!features || item == 2 + features) pass->phase = TF_ENDED;
    else if (item == 1) add_means(&pass->view, features, row, gaps);
    else add_scatter(sums->rows + classes * (TF_ROW_MEANS + features), features, item - 2, gaps, row[TF_ROW_SAMPLES]);
    return 16 + features;
}

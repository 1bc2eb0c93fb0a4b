/* Features are kept in whatever a task leaves of the arena, with a slot for each of the first samples.
 *
 * A slot ends with a hash of the table, the scaled sample and the features. So nothing needs to be told when a sample
 * is replaced or augmented, or when a prediction, a download or a larger task takes the room: the hash no longer
 * matches, and the features are computed again. Slots count down from the arena's end, and so last from task to task.
 */
#include "tf_features.h"

#include "tf_front_end.h"
#include "tf_pass.h"

static uint32_t hashed(uint32_t hash, const void *words, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) hash = tf_mix(hash + 1) ^ tf_get32((const uint8_t *)words + 4 * i);
    return hash;
}

/* Returns the slot of the sample that is being taken, or NULL if the arena has no room for it. */
static float *slot_of(const tf_client *client) {
    const tf_training *training = &client->training;
    size_t size = sizeof(float) * (training->pass.shape.features + 1);
    size_t room = client->arena.limit > training->end ? client->arena.limit - training->end : 0;
    if (training->taken.index >= room / size) return NULL;
    return (float *)client->config->arena + (client->arena.limit - (training->taken.index + 1) * size) / 4;
}

static uint32_t seal_of(const tf_training *training, const float *slot) {
    return hashed(training->taken.hash, slot, training->pass.shape.features);
}

void tf_features_begin(tf_client *client, uint32_t index) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    uint32_t features = pass->shape.features;
    tf_prepare(pass);
    training->taken.index = index;
    training->taken.hash = hashed(tf_get32(&training->table), tf_sample(pass), pass->shape.values);
    const float *slot = slot_of(client);
    if (slot && tf_get32(slot + features) == seal_of(training, slot)) {
        memcpy(tf_input(pass, pass->rows), slot, sizeof *slot * features);
        tf_pass_add(pass);
    } else {
        pass->phase = TF_TRANSFORMING;
        pass->item = 0;
    }
}

uint32_t tf_features_step(tf_client *client) {
    tf_training *training = &client->training;
    tf_pass *pass = &training->pass;
    float *features = tf_input(pass, pass->rows);
    uint32_t spent = tf_front_end_work(&pass->shape, pass->item++, pass->work, features);
    if (pass->item < tf_front_end_units(&pass->shape)) return spent;
    float *slot = slot_of(client);
    if (slot) {
        memcpy(slot, features, sizeof *slot * pass->shape.features);
        tf_put32((uint8_t *)(slot + pass->shape.features), seal_of(training, slot));
    }
    tf_pass_add(pass);
    pass->phase = TF_ENDED;
    return spent;
}

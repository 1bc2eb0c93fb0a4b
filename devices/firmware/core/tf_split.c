/* Split learning: a batch stops at the cut layer, goes to the gateway as a `note`, and moves on with the reply.
 *
 * The note, and then the reply, lie at the end of the work area. While it waits, the client's download has no size.
 */
#include "tf_split.h"

#include "tf_activity.h"
#include "tf_codec.h"
#include "tf_pass.h"
#include "tf_reasons.h"
#include "tf_transfer.h"

#if TF_SPLIT
static uint32_t activations(const tf_pass *pass) { return pass->rows * tf_volume(&pass->view.stage->out); }

/* Returns the start of the room for the note and its reply. */
static uint8_t *note_at(const tf_client *client) {
    const tf_pass *pass = &client->training.pass;
    return (uint8_t *)(pass->work + pass->shape.fixed + pass->capacity * (pass->shape.each - pass->shape.note) -
                       TF_NOTE_ROOM);
}

/* Returns the size of that room, in bytes. */
static uint32_t room(const tf_pass *pass) { return 4 * (pass->capacity * pass->shape.note + TF_NOTE_ROOM); }

const char *tf_split_send_activations(tf_client *client) {
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    const tf_table *table = pass->shape.table;
    uint32_t count = activations(pass);
    uint32_t label_bytes = table->regression ? 0 : tf_whole_bytes(table->outputs);
    uint32_t target_bytes = 4 * pass->rows * pass->shape.targets;
    uint32_t bits = client->task.cut_bits ? client->task.cut_bits : TF_FLOAT_BITS;
    uint8_t *note = memset(note_at(client), 0, room(pass));
    uint8_t *at = tf_put32(note, tf_get32(&training->squares));
    at = tf_put32(at, pass->rows);
    /* Encoding changes its vector, so it gets a copy. */
    for (uint32_t i = 0; i < count; i++) {
        float activation = pass->view.out[i];
        tf_carried(pass)[i] = activation;
        if (!tf_finite(activation)) return TF_DIVERGED;
    }
    memcpy(at, training->labels, label_bytes);
    memcpy(at + label_bytes, tf_target(pass, 0), target_bytes);
    at = tf_encode(tf_carried(pass), count, TF_WIDE_ONE, bits, at + label_bytes + target_bytes);
    training->upload_bytes = note;
    training->upload_size = (uint32_t)(at - note);
    training->upload = tf_digest_of(note, training->upload_size);
    tf_download_begin(client, &client->supply, &training->upload, 0, note);
    client->activity = TF_FETCHING;
    return NULL;
}

void tf_split_reply_announced(tf_client *client) {
    const tf_message *note = &client->message;
    if (!tf_awaits_split_reply(client)) return;
    if (!tf_equal(note->name, client->task.name) || note->count != client->training.batches) return;
    if (note->size < sizeof(float) || note->size > room(&client->training.pass)) return;
    client->serve_end = 0;
    tf_download_begin(client, &client->supply, &note->blob, note->size, client->supply.into);
}

const char *tf_split_resume(tf_client *client) {
    tf_pass *pass = &client->training.pass;
    const uint8_t *reply = client->supply.into;
    memcpy(&pass->squares, reply, sizeof(float));
    client->activity = TF_AT_WORK;
    pass->phase = TF_ANSWERED;
    if (pass->mode != TF_TRAIN) return NULL;
    if (tf_decode(reply + 4, client->supply.size - 4, tf_carried(pass), activations(pass), false)) return NULL;
    return "it cannot read the gradient";
}
#endif

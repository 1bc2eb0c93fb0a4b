/* Split learning: a batch stops at the cut, goes to the gateway as a note, and moves on with the answer.
 *
 * The note, and then the answer, lie at the end of the work area. While it waits, the client's download has no size.
 */
#include "tf_split.h"

#include "tf_activity.h"
#include "tf_codec.h"
#include "tf_pass.h"
#include "tf_reasons.h"
#include "tf_transfer.h"

#if TF_SPLIT
static uint32_t activations(const tf_pass *pass) { return pass->rows * tf_volume(&pass->view.stage->out); }

static uint8_t *note_at(const tf_client *client) {
    const tf_pass *pass = &client->training.pass;
    return (uint8_t *)(pass->work + pass->shape.fixed + pass->capacity * (pass->shape.each - pass->shape.note) -
                       TF_NOTE_ROOM);
}

static uint32_t room(const tf_pass *pass) { return 4 * (pass->capacity * pass->shape.note + TF_NOTE_ROOM); }

const char *tf_split_send_activations(tf_client *client) {
    tf_training *training = &client->training;
    const tf_pass *pass = &training->pass;
    const tf_table *table = pass->shape.table;
    uint32_t count = activations(pass), labels = table->regression ? 0 : tf_whole_bytes(table->outputs);
    uint32_t targets = 4 * pass->rows * pass->shape.targets;
    uint32_t bits = client->task.cut_bits ? client->task.cut_bits : TF_FLOAT_BITS;
    uint8_t *note = memset(note_at(client), 0, room(pass));
    uint8_t *at = tf_put32(tf_put32(note, tf_get32(&training->squares)), pass->rows);
    for (uint32_t i = 0; i < count; i++)
        if (!tf_finite(tf_carried(pass)[i] = pass->view.out[i])) return TF_DIVERGED;
    memcpy(at, training->labels, labels);
    memcpy(at + labels, tf_target(pass, 0), targets);
    at = tf_encode(tf_carried(pass), count, TF_WIDE_ONE, bits, at + labels + targets);
    training->upload_bytes = note;
    training->upload = tf_digest_of(note, training->upload_size = (uint32_t)(at - note));
    tf_download_begin(client, &client->supply, &training->upload, 0, note);
    client->activity = TF_FETCHING;
    return NULL;
}

void tf_split_reply_announced(tf_client *client) {
    const tf_message *note = &client->message;
    if (!tf_awaits_split_reply(client) || !tf_equal(note->name, client->task.name) || note->count != client->training.batches ||
        note->size < sizeof(float) || note->size > room(&client->training.pass))
        return;
    client->serve_end = 0;
    tf_download_begin(client, &client->supply, &note->blob, note->size, client->supply.into);
}

const char *tf_split_resume(tf_client *client) {
    tf_pass *pass = &client->training.pass;
    const uint8_t *answer = client->supply.into;
    memcpy(&pass->squares, answer, sizeof(float));
    client->activity = TF_AT_WORK;
    pass->phase = TF_ANSWERED;
    if (pass->mode != TF_TRAIN || tf_decode(answer + 4, client->supply.size - 4, tf_carried(pass), activations(pass), 0))
        return NULL;
    return "it cannot read the gradient";
}
#endif

/* The model to predict with: a layer table, its round, its norm statistics and its weights.
 *
 * A new one goes to the storage slot that does not hold the present one, and its label is written last. So a power cut
 * leaves one or the other. With no storage that works, it lies at the end of the arena. A new one is
 * then fetched beside it if there is room. Either way, a model that does not suit the device replaces nothing.
 */
#include "tf_parts.h"

typedef struct {
    char magic[4];
    uint32_t sequence, inverted, size;
    tf_digest blob;
    uint8_t spare[8];
} label;

static const char MAGIC[4] = {'T', 'F', 'M', '1'};
static const char TOO_LARGE[] = "it does not fit its storage or arena";

static bool open_model(tf_shape *shape, const uint8_t *model, uint32_t size) {
    return model && tf_table_open(shape, model, size) && !tf_is_front(shape) &&
           size == shape->bytes + 4 * (1 + 2 * shape->norm_channels + shape->table->parameters);
}

static bool is_model(tf_shape *shape, const uint8_t *model, uint32_t size, const tf_digest *blob) {
    tf_digest found = tf_digest_of(model, size);
    return tf_same(&found, blob) && open_model(shape, model, size);
}

static size_t work_bytes(const tf_shape *shape) { return sizeof(float) * (shape->fixed + shape->each); }

static bool has_storage(const tf_storage *storage) { return storage->write && storage->slot_size > sizeof(label); }

/* Makes a slot's model the present one, if it is whole and newer. */
static bool adopt(tf_client *client, int slot, bool compare) {
    const tf_storage *storage = &client->config->storage;
    tf_shelf *shelf = &client->shelf;
    label found;
    memcpy(&found, storage->slots[slot], sizeof found);
    if (memcmp(found.magic, MAGIC, sizeof MAGIC) || found.sequence != ~found.inverted) return false;
    if (compare && shelf->model && tf_due(shelf->sequence, found.sequence)) return false;
    const uint8_t *model = storage->slots[slot] + sizeof found;
    tf_shape shape;
    if (found.size > storage->slot_size - sizeof found) return false;
    if (!is_model(&shape, model, found.size, &found.blob)) return false;
    shelf->model = model, shelf->size = found.size, shelf->sequence = found.sequence, shelf->slot = !slot;
    shelf->in_arena = 0;
    client->models = found.blob;
    return true;
}

static size_t whole_arena(const tf_client *client) { return client->config->arena_size / 4 * 4; }

void tf_shelf_open(tf_client *client) {
    client->shelf.limit = whole_arena(client);
    for (int slot = 0; slot < 2 && has_storage(&client->config->storage); slot++) adopt(client, slot, true);
}

/* Gives back the room of a model that is being fetched into the arena, or that was refused there. */
static void drop_download(tf_client *client) {
    if (client->offered.into) client->offered.active = false;
    client->shelf.limit = whole_arena(client) - client->shelf.in_arena;
}

void tf_shelf_evict(tf_client *client) {
    tf_shelf *shelf = &client->shelf;
    if (shelf->in_arena) {
        shelf->model = NULL;
        shelf->in_arena = 0;
        memset(&client->models, 0, sizeof client->models);
    }
    drop_download(client);
}

static void refuse(tf_client *client, const tf_digest *blob, const char *reason) {
    char name[2 * sizeof *blob + 1];
    tf_digest_text(blob, name);
    tf_decline(client, name, reason);
    client->models = *blob;
    client->owes |= TF_OWES_REPORT;
}

/* The gateway repeats its offer after every report, so one that must wait for a task is passed over. */
static void fetch_into_arena(tf_client *client, tf_digest blob, uint32_t size) {
    client->offered.active = false;
    if (size % 4 || size > whole_arena(client)) {
        refuse(client, &blob, TOO_LARGE);
    } else if (client->activity == TF_IDLE) {
        drop_download(client);
        if (size > client->shelf.limit) tf_shelf_evict(client);
        client->shelf.limit -= size;
        if (client->shelf.limit < client->lesson.kept_end || !client->lesson.kept_end) tf_forget(&client->lesson);
        tf_download_begin(client, &client->offered, &blob, size,
                          (uint8_t *)client->config->arena + client->shelf.limit);
    }
}

static void do_without_storage(tf_client *client) {
    client->shelf.broken = true;
    fetch_into_arena(client, client->offered.blob, client->offered.size);
}

void tf_shelf_offered(tf_client *client) {
    const tf_storage *storage = &client->config->storage;
    const tf_message *offer = &client->message;
    tf_download *download = &client->offered;
    if (!offer->size || tf_same(&offer->blob, &client->models)) return;
    if (download->active && tf_same(&offer->blob, &download->blob)) return;
    if (client->problem) {
        refuse(client, &offer->blob, client->problem);
        return;
    }
    size_t blocks = 2 + (offer->size - 1) / TF_STORAGE_BLOCK;
    if (!has_storage(storage) || client->shelf.broken || blocks > storage->slot_size / TF_STORAGE_BLOCK) {
        fetch_into_arena(client, offer->blob, offer->size);
        return;
    }
    bool erased = storage->erase(storage->context, client->shelf.slot, blocks * TF_STORAGE_BLOCK);
    client->now = client->config->milliseconds(client->config->context); /* That may have taken seconds. */
    tf_download_begin(client, download, &offer->blob, offer->size, NULL);
    if (!erased) do_without_storage(client);
}

void tf_shelf_write(tf_client *client, const uint8_t *bytes, uint32_t size) {
    const tf_storage *storage = &client->config->storage;
    tf_shelf *shelf = &client->shelf;
    for (uint32_t at = client->offered.have; size--; at++) {
        uint32_t place = at % TF_STORAGE_BLOCK;
        shelf->block[place] = *bytes++;
        if (place + 1 < TF_STORAGE_BLOCK && at + 1 < client->offered.size) continue;
        if (!storage->write(storage->context, shelf->slot, sizeof(label) + at - place, shelf->block)) {
            shelf->broken = true;
            client->offered.active = false;
            client->owes |= TF_OWES_REPORT;
            return;
        }
    }
}

/* Says why the device would be worse off with a model that has arrived. One with no samples takes any shape. */
static const char *objection(const tf_client *client, const tf_shape *shape) {
    const tf_download *download = &client->offered;
    if (client->config->samples.values && !tf_suits_samples(client, shape)) return TF_MISSHAPEN;
    if (client->lesson.failure == TF_BAD_TARGET) return TF_BAD_TARGET;
    return work_bytes(shape) > whole_arena(client) - (download->into ? download->size : 0) ? TOO_LARGE : NULL;
}

/* Moves the model to the arena's end, over any old one. The two places may overlap, so it copies backwards. */
static void keep_in_arena(tf_client *client) {
    const tf_download *download = &client->offered;
    tf_shelf *shelf = &client->shelf;
    uint8_t *to = (uint8_t *)client->config->arena + whole_arena(client);
    for (uint32_t left = download->size; left;) *--to = download->into[--left];
    shelf->model = to;
    shelf->size = shelf->in_arena = download->size;
    client->models = download->blob;
}

static bool keep_in_storage(tf_client *client) {
    const tf_storage *storage = &client->config->storage;
    const tf_shelf *shelf = &client->shelf;
    label new = {{0}, shelf->sequence + 1, ~(shelf->sequence + 1), client->offered.size, client->offered.blob, {0}};
    memcpy(new.magic, MAGIC, sizeof MAGIC);
    return storage->write(storage->context, shelf->slot, 0, (const uint8_t *)&new) && adopt(client, shelf->slot, false);
}

void tf_shelf_arrived(tf_client *client) {
    const tf_download *download = &client->offered;
    const uint8_t *slot = client->config->storage.slots[client->shelf.slot];
    const uint8_t *model = download->into ? download->into : slot + sizeof(label);
    tf_shape shape;
    bool is_whole = is_model(&shape, model, download->size, &download->blob);
    const char *reason = is_whole ? objection(client, &shape) : "it cannot read the model";
    client->owes |= TF_OWES_REPORT;
    if (reason && (is_whole || download->into)) {
        refuse(client, &download->blob, reason);
    } else if (download->into) {
        keep_in_arena(client);
    } else if (!is_whole || !keep_in_storage(client)) {
        do_without_storage(client);
        return;
    }
    drop_download(client);
}

tf_status tf_model(const tf_client *client, tf_model_info *info) {
    tf_shape shape;
    if (!open_model(&shape, client->shelf.model, client->shelf.size)) return TF_NO_MODEL;
    *info = (tf_model_info){shape.values, shape.table->outputs, tf_get32(client->shelf.model + shape.bytes)};
    return TF_OK;
}

/* The end of what a prediction must not overwrite. What is only kept for the next task gives way. */
static size_t make_room(tf_client *client, size_t start) {
    tf_lesson *lesson = &client->lesson;
    while (lesson->in_batch && lesson->end > start) {
        if (TF_SPLIT && client->activity != TF_AT_WORK) return lesson->end;
        tf_task_work(client);
    }
    if (client->activity != TF_IDLE) return lesson->blob_end;
    if (lesson->kept_end > start || !lesson->kept_end) tf_forget(lesson);
    return 0;
}

tf_status tf_predict(tf_client *client, const float *x, size_t values, float *outputs, size_t count) {
    const tf_shelf *shelf = &client->shelf;
    tf_pass pass;
    memset(&pass, 0, sizeof pass);
    if (!open_model(&pass.shape, shelf->model, shelf->size)) return TF_NO_MODEL;
    if (values != pass.shape.values || count != pass.shape.table->outputs) return TF_WRONG_SHAPE;
    size_t need = work_bytes(&pass.shape), start = shelf->limit - need;
    if (need > shelf->limit || make_room(client, start) > start) return TF_NO_ROOM;
    pass.work = (float *)client->config->arena + start / 4;
    pass.known = (const float *)(const void *)shelf->model + pass.shape.bytes / 4 + 1;
    pass.weights = pass.known + 2 * pass.shape.norm_channels;
    pass.capacity = 1;
    pass.mode = TF_INFER;
    memcpy(tf_input(&pass, 0), x, values * sizeof *x);
    tf_pass_take(&pass);
    for (tf_pass_begin(&pass); pass.phase != TF_ENDED;) tf_pass_step(&pass);
    for (uint32_t i = 0; i < count; i++) outputs[i] = tf_unscaled(pass.shape.table, i, pass.view.out[i]);
    return TF_OK;
}

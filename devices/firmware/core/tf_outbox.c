/* What the client sends. Nothing is queued: it notes what it owes, and writes that once the buffer is free. */
#include "tf_outbox.h"

#include "tf_activity.h"
#include "tf_json.h"
#include "tf_meter.h"
#include "tf_mqtt.h"
#include "tf_pass.h"
#include "tf_wake_up.h"

/* This gives the word for an optional part, if its switch is 1. */
#define WORD_IF(switch, word) WORD_IF_VALUE(switch, word)
#define WORD_IF_VALUE(value, word) WORD_IF_##value(word)
#define WORD_IF_0(word)
#define WORD_IF_1(word) "," word
#define ABILITIES                                                                                                      \
    "train,poll,measure,evaluate,predict,table,transpose" WORD_IF(TF_SPLIT, "split")                                   \
        WORD_IF(TF_FRONT_END, "front-end") WORD_IF(TF_MULTI_LABEL, "multi-label") WORD_IF(TF_BRANCHES, "branches")   \
            WORD_IF(TF_AUTOENCODER, "autoencoder") WORD_IF(TF_ACCUMULATE, "accumulate")
/* Until the gateway greets it, the device reports at intervals that double. */
#define FIRST_JOIN_INTERVAL 1000u
#define LONGEST_JOIN_INTERVAL 30000u
#define DEFAULT_WINDOW 4096u
#define LEAST_CHUNK 64u
#define LARGEST_CHUNK 65536u
#define MOST_SAMPLES 10000000u

/* Starts a message of that kind, whose payload is a JSON object. */
static tf_writer begin(tf_client *client, const char *kind) {
    return tf_write_object(tf_mqtt_begin(&client->mqtt, client->config, kind), client->mqtt.out + TF_BUFFER_OUT);
}

static void send(tf_client *client, tf_writer *writer) {
    tf_mqtt_publish(&client->mqtt, tf_write_end(writer), NULL, 0);
}

/* Writes an estimate, unless it is zero, which stands for unknown. */
static void write_known(tf_writer *writer, const char *key, float value) {
    if (value > 0) tf_write_real(writer, key, value);
}

/* A device's samples, by whether they have a label. */
typedef struct {
    uint32_t labelled, unlabelled;
} sample_counts;

static sample_counts count_samples(const tf_config *config) {
    sample_counts counts = {config->samples.count(config->samples.context), 0};
#if TF_SLEEP
    if (config->labels.count) config->labels.count(config->samples.context, &counts.labelled, &counts.unlabelled);
#endif
    return (sample_counts){tf_min(counts.labelled, MOST_SAMPLES), tf_min(counts.unlabelled, MOST_SAMPLES)};
}

static void write_profile(tf_writer *writer, const tf_profile *profile) {
    write_known(writer, "rated_speed", profile->speed);
    write_known(writer, "rated_link", profile->link);
    write_known(writer, "battery_wh", profile->battery_wh);
    write_known(writer, "work_watts", profile->work_watts);
    write_known(writer, "radio_watts", profile->radio_watts);
    write_known(writer, "idle_watts", profile->idle_watts);
#if TF_SLEEP
    write_known(writer, "sleep_watts", profile->sleep_watts);
#endif
}

static void send_report(tf_client *client) {
    const tf_config *config = client->config;
    const tf_meter *meter = &client->meter;
    tf_power power = tf_read_power(config);
    tf_writer out = begin(client, "report");
    tf_write_text(&out, "run", client->run);
    tf_write_text(&out, "can", ABILITIES);
    if (TF_ADAM) tf_write_switch(&out, "adam", true);
    tf_write_whole(&out, "protocol", TF_PASSES ? 3 : 2);
    size_t memory = config->arena_size > UINT32_MAX / 2 ? UINT32_MAX / 2 : config->arena_size;
    tf_write_whole(&out, "memory", (uint32_t)memory);
    sample_counts samples = count_samples(config);
    client->told_samples = samples.labelled;
    tf_write_whole(&out, "samples", client->told_samples);
    if (client->activity != TF_IDLE) tf_write_text(&out, "task", client->task.name);
    if (tf_is_busy(client)) tf_write_switch(&out, "busy", true);
    tf_wake_up_report(client, &out);
    if (client->wakes) tf_write_whole(&out, "wakes", client->wakes);
    tf_write_text(&out, "tier", config->tier);
    client->told_charge = power.charge;
    tf_write_real(&out, "battery", power.charge);
    tf_write_digest(&out, "models", &client->models);
    tf_write_text(&out, "problem", client->problem);
    if (TF_SLEEP && samples.unlabelled) tf_write_whole(&out, "unlabelled", samples.unlabelled);
    if (power.charging) tf_write_switch(&out, "charging", true);
    if (config->power) tf_write_switch(&out, "mains", power.mains);
    tf_write_real(&out, "harvest", power.harvest);
    write_known(&out, "speed", meter->speed);
    write_known(&out, "link", client->link);
    /* A whole percent may tick over in a task that cost far less, so one tick of the gauge tells nothing. */
    if (meter->fallen > 2 * meter->tick) write_known(&out, "drain", meter->fallen / meter->watched);
    if (*client->run && !*client->task.name) write_profile(&out, &config->profile);
    send(client, &out);
    if (!*client->run) client->every = tf_min(2 * tf_max(client->every, FIRST_JOIN_INTERVAL), LONGEST_JOIN_INTERVAL);
    client->report_at = client->now + (client->wakes ? tf_milliseconds((float)client->wakes) : client->every);
    client->skipped = 0;
    client->wakes = 0;
}

/* Says whether the device has a task, or has changed since its last report. */
static bool has_news(const tf_client *client) {
    if (client->activity != TF_IDLE || count_samples(client->config).labelled != client->told_samples) return true;
    return fabsf(tf_read_power(client->config).charge - client->told_charge) >= 0.005f;
}

void tf_report_if_due(tf_client *client) {
    if (!tf_due(client->now, client->report_at)) return;
    client->report_at = client->now + tf_max(client->every, 1);
    client->skipped++;
    if (client->skipped >= client->slowdown || has_news(client)) client->owes |= TF_OWES_REPORT;
}

void tf_decline(tf_client *client, const char *name, const char *reason) {
    memcpy(client->declined, name, tf_length(name) + 1);
    client->reason = reason;
    client->owes |= TF_OWES_DECLINE;
}

static void send_decline(tf_client *client) {
    tf_writer out = begin(client, "decline");
    tf_write_text(&out, "task", client->declined);
    tf_write_text(&out, "reason", client->reason);
    send(client, &out);
}

static void send_result(tf_client *client) {
    const tf_training *training = &client->training;
    tf_writer out = begin(client, "result");
    tf_write_text(&out, "task", client->task.name);
    tf_write_digest(&out, "upload", &training->upload);
    tf_write_whole(&out, "size", training->upload_size);
    tf_write_whole(&out, "samples", tf_min(training->rows, MOST_SAMPLES));
    if (tf_goes_back(training->kind)) tf_write_whole(&out, "steps", training->steps);
    if (training->steps && !client->task.quiet) tf_write_real(&out, "loss", training->losses / (float)training->steps);
    tf_write_text(&out, "stopped", training->stopped);
    send(client, &out);
}

/* Asks the gateway for the next window of a download. */
static void send_pull(tf_client *client, tf_download *download) {
    uint32_t window = client->config->window ? client->config->window : DEFAULT_WINDOW;
    window = tf_min(tf_max(window, LEAST_CHUNK), LARGEST_CHUNK);
    tf_writer out = begin(client, "pull");
    tf_write_digest(&out, "blob", &download->blob);
    tf_write_whole(&out, "offset", download->have);
    tf_write_whole(&out, "size", window);
    send(client, &out);
    download->asked_to = download->have + window;
    download->retry_at = client->now + download->retry_interval;
    download->owes_pull = false;
}

/* Announces the activations at the cut layer. All of their blob follows at once, with no pull. */
static void send_note(tf_client *client) {
    const tf_training *training = &client->training;
    tf_writer out = begin(client, "note");
    tf_write_text(&out, "task", client->task.name);
    tf_write_whole(&out, "step", training->batches);
    tf_write_digest(&out, "blob", &training->upload);
    tf_write_whole(&out, "size", training->upload_size);
    tf_write_whole(&out, "pushed", training->upload_size);
    send(client, &out);
    client->serve_at = 0;
    client->serve_end = training->upload_size;
    client->serve_size = tf_min(client->chunk, DEFAULT_WINDOW);
    client->supply.owes_pull = false;
}

/* Sends the next chunk of the upload: its digest, the offset, and then the bytes from where they lie. */
static void send_chunk(tf_client *client) {
    uint32_t at = client->serve_at;
    uint32_t size = tf_min(client->serve_size, client->serve_end - at);
    uint8_t *out = tf_mqtt_begin(&client->mqtt, client->config, "chunk");
    memcpy(out, &client->training.upload, sizeof(tf_digest));
    out = tf_put32(out + sizeof(tf_digest), at);
    tf_mqtt_publish(&client->mqtt, out, client->training.upload_bytes + at, size);
    client->serve_at += size;
    /* The gateway sends `rest` in answer to a report. */
    if (client->serve_at == client->training.upload_size && tf_wake_up_may_end(client)) client->owes |= TF_OWES_REPORT;
}

static bool wants_pull(const tf_download *download) { return download->active && download->owes_pull; }

bool tf_has_mail(const tf_client *client) {
    if (client->owes || wants_pull(&client->supply) || wants_pull(&client->offered)) return true;
    return client->serve_at < client->serve_end;
}

/* Says whether that message was owed, and marks it as owed no longer. */
static bool take_owed(tf_client *client, uint8_t message) {
    bool owed = client->owes & message;
    client->owes &= (uint8_t)~message;
    return owed;
}

void tf_send_mail(tf_client *client) {
    while (tf_mqtt_flush(&client->mqtt, client->config, client->now) && tf_has_mail(client)) {
        if (take_owed(client, TF_OWES_DECLINE)) send_decline(client);
        else if (take_owed(client, TF_OWES_RESULT)) send_result(client);
        else if (take_owed(client, TF_OWES_REPORT)) send_report(client);
        else if (tf_awaits_split_reply(client) && wants_pull(&client->supply)) send_note(client);
        else if (wants_pull(&client->supply)) send_pull(client, &client->supply);
        else if (wants_pull(&client->offered)) send_pull(client, &client->offered);
        else send_chunk(client);
    }
}

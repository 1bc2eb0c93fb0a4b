/* The client's state. It is here so that an application can allocate it; none of its fields are part of the API.
 *
 * Small fields come first and buffers last, since a Cortex-M reaches a near field with a shorter instruction.
 */
#ifndef TF_STATE_H
#define TF_STATE_H

#include "tf_port.h"

#define TF_BUFFER_IN 64
/* A sleeper has more to report, and so has a client that accumulates gradients. */
#define TF_BUFFER_OUT ((TF_SLEEP ? 588 : 492) + (TF_ACCUMULATE ? 12 : 0))
#define TF_TOKEN 33
#define TF_MOST_CLASSES 256
#define TF_MOST_BANDS 16
#define TF_MOST_GUESSES 64
#define TF_TAIL 4

/* A tf_wide holds the bits of a double. tf_wide.h has the arithmetic. */
typedef uint64_t tf_wide;

/* A digest names a blob by the first bytes of its SHA-256. All zero stands for none. */
typedef struct {
    uint8_t bytes[8];
} tf_digest;

/* The connection to the MQTT broker, with the packet that is coming in and the one that is going out. */
typedef struct {
    /* How far the connection has come. */
    uint8_t link;
    /* Which part of a packet is being read, the packet's first byte, and the bits of its length that have come. */
    uint8_t part, type, shift;
    uint8_t kind_size;
    bool owes_ack;
    bool refused;
    /* The last level of the topic, which is the kind of message. */
    char kind[8];
    uint16_t in_at, in_end;
    uint16_t out_at, out_end;
    /* The packet identifiers of the last message that came, and of the last that went. */
    uint16_t their_id, our_id;
#if TF_SLEEP
    /* The identifier of the last of ours that the MQTT broker has acknowledged. */
    uint16_t acked_id;
#endif
    /* The rest of the packet that is going out, which is sent from where it lies. */
    const uint8_t *tail;
    uint32_t tail_size;
    /* The size of the incoming packet's body, the bytes of it that have been read, and the size of its topic. */
    uint32_t length, at, topic_end;
    uint32_t sent_at, heard_at, retry_at;
    /* The milliseconds before a reconnection, which double with each failure. */
    uint32_t pause;
    uint8_t in[TF_BUFFER_IN], out[TF_BUFFER_OUT];
} tf_mqtt;

/* The state of the JSON reader, with the key and the value that it is in the middle of. */
typedef struct {
    uint8_t state;
    uint8_t key_size, value_size;
    bool escaped, quoted;
    char key[14], value[TF_TOKEN + 1];
} tf_json;

/* The fields of every message from the gateway, as docs/protocol.md specifies them. `name` is a task's id, a verdict's
 * task or a hello's run. In a task, `blob` is the solved head.
 */
typedef struct {
    tf_wide density;
    tf_digest blob, weights, check, patch, norm, table;
    uint32_t size, patch_size, table_size;
    uint32_t offset, count;
    uint32_t chunk, slowdown;
    uint32_t seed, batch, samples, epochs, steps;
    uint32_t bits, cut_bits;
    uint32_t overlap;
    float every, seconds;
    float reserve;
    float holdout;
    float lr, momentum, beta2, decay, clip, proximal;
    float feedback;
    float limit;
    char name[TF_TOKEN], used[TF_TOKEN];
    char kind[10], optimizer[6];
    char tier[17], measure[18];
    /* These are read only to decline a task that asks for what the C client cannot do. */
    char slice[8], codec[7], nested[2], curved[2];
    bool alone;
    bool mask_loss, mask_rows;
    bool survey, classes, quiet;
    bool moments, features, fit;
} tf_message;

/* A blob that is being pulled from the gateway. */
typedef struct {
    tf_digest blob;
    /* The bytes go here, or to storage if this is NULL. */
    uint8_t *into;
    /* Of the blob's `size` bytes, `have` have come, and those up to `asked_to` have been asked for. */
    uint32_t size, have, asked_to;
    uint32_t began, retry_at, retry_interval;
    bool active;
    bool owes_pull;
} tf_download;

typedef struct tf_table tf_table;
typedef struct tf_stage tf_stage;
typedef struct tf_front_end tf_front_end;

/* A checked layer table, and its sizes in floats. */
typedef struct {
    const tf_table *table;
    /* This is NULL if the model has no spectral front end. */
    const tf_front_end *front_end;
    /* The size of the table itself, in bytes. */
    uint32_t bytes;
    /* The floats in one sample's input, and in its target. */
    uint32_t values, targets;
    /* The floats that the first stage takes. They are the sample's own, unless there is a front end. */
    uint32_t features;
    /* The channels of all the batch norms that need calibration. */
    uint32_t norm_channels;
    /* The work area takes `fixed` floats, and `each` more for every sample in a batch. */
    uint32_t fixed, each;
    /* `scratch` is a part of `fixed`. `carried`, the gradient between two stages, is a part of `each`. */
    uint32_t scratch, carried;
    /* The client half of a split model needs this part of `each` for its exchanges. It is zero in a whole model. */
    uint32_t note;
    /* The index of the first stage that learns. */
    uint32_t first;
    /* This is 1 if the very first stage is run on each sample as it is read, and otherwise 0. */
    uint32_t eager_stages;
    /* A pass that only runs forward keeps its arrays by turns in this part of `each`. In any other it is zero. */
    uint32_t span;
} tf_shape;

/* A view says where one stage's arrays lie in the work area. */
typedef struct {
    const tf_stage *stage;
    /* The stage's input, the output of its linear part, and its own output. */
    float *in, *z, *out;
    /* The gradients of the norm's shifts and gains, and the inverses of its standard deviations. */
    float *sums, *inverses;
    /* Where the stage's channels start among the batch-norm statistics. */
    uint32_t first_moment;
    /* The floats in one channel of one sample, before and after pooling. */
    uint32_t plane, pooled;
} tf_view;

/* What Adam adds to stochastic gradient descent, whose `momentum` is its first beta. */
typedef struct {
    bool is_on;
    float beta2;
    /* Each beta to the power of the step's number, which is the share of its moment that is still the first zero. */
    float biases[2];
    float *squares;
} tf_adam;

/* The settings and arrays of stochastic gradient descent. */
typedef struct {
    float lr, momentum, decay, clip, proximal;
    /* `velocity` is NULL without momentum, and `gradient` if there is no room to keep one. */
    float *weights, *velocity, *gradient;
    /* The weights that FedProx's proximal term pulls towards. */
    const float *start;
    /* This has a bit for each class whose row is trained, or is NULL for all. */
    const uint8_t *rows;
    tf_adam adam;
} tf_sgd;

/* One batch on its way through a model. */
typedef struct {
    uint8_t mode, phase;
    /* In a model that branches, the backward pass is gathering the gradient of this value from its readers. */
    uint8_t value;
    tf_shape shape;
    /* The batch has room for `capacity` samples, and holds `rows`. */
    uint32_t capacity, rows;
    /* A batch that goes in parts has up to `whole` samples, of which `earlier` are done. Otherwise both are zero. */
    uint32_t whole, earlier;
    /* The samples that calibration has pooled into `moments`. */
    uint32_t seen;
    /* The seed of the batch's random draws. */
    uint32_t noise;
    /* The present stage, and the next unit of work within its phase. */
    uint32_t index, item;
    tf_view view;
    /* Inference reads the batch-norm statistics from `known`, and calibration writes them to `moments`. */
    const float *weights, *known;
    float *work, *moments;
    /* This has a bit for each class whose logit counts, or is NULL for all. */
    const uint8_t *mask;
    float loss;
    /* The squared L2 norm of the batch's gradient. */
    float squares;
    tf_sgd sgd;
} tf_pass;

/* The search for one window's last values in the windows that follow it. */
typedef struct {
    float tail[TF_TAIL];
    /* The tail was last seen `at` this value, and has come again in `reach` windows. */
    uint32_t at, stride;
    uint32_t reach, last_reach;
} tf_overlap;

/* A band sums up the values of some neighbouring channels. `squares` sums their squared distances from the mean. */
typedef struct {
    uint32_t count;
    float mean, squares;
} tf_band;

/* The survey is what a task finds out about the samples. */
typedef struct {
    /* This is laid out as the `inputs` section begins. */
    struct {
        uint32_t samples, beyond;
        float peak;
        uint32_t peak_channel;
    } header;
    uint32_t guessed;
    /* A regression has no classes, and its targets take a further band. */
    uint32_t classes[TF_MOST_BANDS];
    tf_band bands[TF_MOST_BANDS + 1];
    /* Screening is over before training begins. A guess is a sample's label, and what the model took it for. */
    union {
        tf_overlap overlap;
        uint8_t guesses[TF_MOST_GUESSES][2];
    } in_turn;
} tf_survey;

/* Where the arrays of a `count`, `sum` or `gradient` task lie. */
typedef struct {
    /* This holds all the others, and ends where the weights begin. */
    float *room;
    /* For each class, the samples that are trained on, and the places that it has left. NULL if no class counts. */
    float *counts, *quotas;
    /* The classes' rows of features, which the scatter follows, and their rows of the fit. */
    float *rows, *fit;
} tf_sums;

/* The state of a task's passes over the samples, and what is kept of it for the next task. */
typedef struct {
    /* The task's kind is one of tf_pass.h's modes. */
    uint8_t kind;
    /* Which of the passes over the samples is under way. */
    uint8_t part;
    /* A histogram of the class counts has two to this power of bins. Zero means that nothing is counted by class. */
    uint8_t bin_bits;
    /* Whether `residual` holds error feedback, and whether that came from per-tier fine-tuning. */
    bool has_residual, residual_alone;
    bool in_batch;
    bool epoch_has_batch;
    tf_pass pass;
    /* The residual of error feedback is what compression has left out of earlier updates. */
    float *residual;
    /* The task runs with these weights. */
    float *weights;
    /* These are the weights as they were sent, or NULL if there is no room to keep them. */
    float *held;
    /* These offsets in the arena end what lasts from task to task, any blob, and all that a batch uses. */
    size_t kept_end, blob_end, end;
    tf_digest table, held_check, upload;
    const uint8_t *upload_bytes;
    uint32_t upload_size;
    /* Of the device's `samples`, it trains on `rows` and scores `held_out`. */
    uint32_t samples, rows, held_out;
    /* The next place in this epoch's order, and the samples that the epoch has yet to take. */
    uint32_t cursor, left;
    /* The sample that is going through the front end: its index, and a hash of its values and the table. */
    struct {
        uint32_t index, hash;
    } taken;
    uint32_t epochs, batches, steps;
    uint32_t correct, scored;
    /* This sums the batches' losses in training, and a regression's squared errors in scoring. */
    float losses;
    /* The squared L2 norm of the last batch's gradient. */
    float squares;
    /* The sum of the squared errors that always predicting the mean would make. */
    float variation;
    /* A sample with a scaled value of a greater magnitude is left out. It is infinite if none is. */
    float limit;
    /* `stopped` says why the work ended early, and `failure` why it has no result. */
    const char *stopped, *failure;
    /* This has a bit for each class that the device trains on. */
    uint8_t labels[TF_MOST_CLASSES / 8];
    tf_sums sums;
    tf_survey survey;
} tf_training;

/* The meter measures the time and the battery charge that work takes. */
typedef struct {
    /* The time by which the task's work must end. */
    uint32_t ends;
    uint32_t batch_began, batch_took;
    /* The work of this task so far, and the time that it took. */
    float operations, seconds;
    /* The battery's last reading, and its least fall between two batches of this task. */
    float charge, drop;
    /* The battery has `fallen` so far in `watched` seconds of work. Its gauge moves in steps of `tick`. */
    float fallen, watched, tick;
    /* The estimate of operations a second. */
    float speed;
    /* Whether a batch has ended whose time is yet to be added. */
    bool timing;
} tf_meter;

/* The boundary in the arena between training and a model that is kept there. */
typedef struct {
    /* Where the arena's share for training ends, which is at a model that is kept there. */
    size_t limit;
    /* The bytes that the model takes at the arena's end, or zero if it lies in storage. */
    uint32_t model_size;
} tf_arena;

/* The newest model, and the writing of the next to storage. */
typedef struct {
    /* The model to predict with, or NULL. */
    const uint8_t *model;
    uint32_t size;
    /* Each model in storage has a number that is one above the last's. */
    uint32_t sequence;
    uint8_t block[TF_STORAGE_BLOCK];
    /* The slot that the next model goes to. */
    uint8_t slot;
    /* Whether storage has failed, so that models go to the arena. */
    bool broken;
} tf_model_store;

/* The wake-up of a device with a duty cycle. */
typedef struct {
    /* tf_duty.c names the phases. The present one lasts until `ends` at the latest. */
    uint8_t phase;
    /* Whether nothing more is needed in this wake-up, and the next is wanted after `rest` seconds. */
    bool has_rest;
    float rest;
    uint32_t began, ends;
    /* The sleep that the device has announced. */
    uint32_t sleep_seconds;
} tf_wake_up;

/* The journal's parts, from the most needed to the least. The last is the residual from before a pending update. */
enum { TF_UPLOAD_PART, TF_RESIDUAL_PART, TF_TABLE_PART, TF_HELD_PART, TF_PREVIOUS_PART, TF_PARTS };

/* A part is `size` bytes at an offset of the journal's region. It is all zero if there is none. */
typedef struct {
    tf_digest name;
    uint32_t at, size, checksum;
} tf_part;

/* The journal of the lasting state. */
typedef struct {
    /* These go into the next entry. */
    tf_part parts[TF_PARTS];
    /* The number of the newest entry, which is zero if there is none, and the offset of its seal. */
    uint32_t sequence, seal_at;
    /* The offset at which the next commit starts. */
    uint32_t head;
    /* Each commit adds its bytes to this. */
    uint32_t written;
    /* Whether the flash has failed, so that nothing more is saved. */
    bool failed;
} tf_journal;

/* What the client holds in RAM for the sake of its lasting state. */
typedef struct {
    tf_journal journal;
    /* The time up to which the journal's `written` has been worked off. */
    uint32_t counted_at;
    /* Whether results are going unsaved, to spare the flash. */
    bool is_skipping;
    /* The milliseconds that it took to save the last update, and the size of the last upload. */
    uint32_t save_took, upload_size;
    /* A sleep has cut this model's download short, after so many bytes. */
    tf_digest paused_model;
    uint32_t paused_at;
    /* Why the work ended early, for a result from before a restart. */
    char stopped[TF_TOKEN];
} tf_lasting;

/* One half of a sample log. */
typedef struct {
    tf_flash flash;
    /* The ring's slots, those up to the last that has been used, and the samples in them. */
    uint32_t slots, used, count;
    /* The slot that is written next, and the serial number of the one before it. */
    uint32_t next, serial;
} tf_log_ring;

/* The whole state of one client. */
typedef struct {
    const tf_config *config;
    /* tf_activity.h names the values of `activity`, and tf_outbox.h the bits of `owes`. */
    uint8_t activity, owes;
    /* Whether the task's batch-norm statistics have come, and whether a patch to the held weights has failed. */
    bool has_norm, patch_failed;
    /* Whether the weights are in place, and a solved head is on its way. */
    bool awaits_head;
    /* Whether the job has ended. */
    bool done;
    /* `reason` goes with the next decline. A `problem` bars the device from the whole job, and is in each report. */
    const char *reason, *problem;
    uint32_t now;
    /* The most bytes to send in one chunk. */
    uint32_t chunk;
    /* A report is due after `every` milliseconds. With no news, only one in `slowdown` is sent. */
    uint32_t every, slowdown, skipped, report_at;
    /* The seconds of sleep that the next report announces. */
    uint32_t wakes;
    /* The number of samples in the last report. */
    uint32_t told_samples;
    /* The most later samples that one has been seen to overlap. It never falls, so that samples keep their sides. */
    uint32_t reach;
    /* The range of the upload that is yet to be sent, and the size of its chunks. */
    uint32_t serve_at, serve_end, serve_size;
    tf_arena arena;
    tf_model_store store;
    /* `offered` downloads a model to predict with, and `supply` each blob that the task needs. */
    tf_download offered, supply;
    /* The last model that was kept or refused, which the gateway need not offer again. */
    tf_digest models;
    /* The link's estimated rate, in bytes a second. */
    float link;
    /* The battery's charge in the last report. */
    float told_charge;
    tf_meter meter;
    tf_message task;
    tf_training training;
    /* The message that is being read. */
    tf_message message;
    tf_json json;
    uint8_t chunk_header[12];
    char run[TF_TOKEN];
    /* The name of the task or model that the next decline is for. */
    char declined[TF_TOKEN];
    tf_mqtt mqtt;
#if TF_SLEEP
    tf_wake_up wake_up;
    tf_lasting lasting;
#endif
} tf_client;

#endif

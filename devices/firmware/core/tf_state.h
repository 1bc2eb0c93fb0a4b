/* The client's state. It is here so that an application can allocate it; none of its fields are part of the API.
 *
 * Small fields come first and buffers last, since a Cortex-M reaches a near field with a shorter instruction.
 */
#ifndef TF_STATE_H
#define TF_STATE_H

#include "tf_port.h"

#define TF_BUFFER_IN 64
#define TF_BUFFER_OUT 448
#define TF_TOKEN 33
#define TF_MOST_CLASSES 256
#define TF_MOST_BANDS 16
#define TF_MOST_GUESSES 64
#define TF_TAIL 4

/* The bits of a double. tf_wide.h has the arithmetic. */
typedef uint64_t tf_wide;

/* The first bytes of a SHA-256. All zero stands for none. */
typedef struct {
    uint8_t bytes[8];
} tf_digest;

typedef struct {
    uint8_t link, part, type, shift, kind_size;
    bool owes_ack, refused;
    char kind[8];
    uint16_t in_at, in_end, out_at, out_end, their_id, our_id;
    /* The rest of the packet that is going out, which is sent from where it lies. */
    const uint8_t *tail;
    uint32_t tail_size;
    uint32_t length, at, topic_end;
    uint32_t sent_at, heard_at, retry_at, pause;
    uint8_t in[TF_BUFFER_IN], out[TF_BUFFER_OUT];
} tf_mqtt;

typedef struct {
    uint8_t state, key_size, value_size;
    bool escaped, quoted;
    char key[14], value[TF_TOKEN + 1];
} tf_json;

/* The fields of every message from the gateway. `name` is a task's id, a verdict's task or a hello's run. */
typedef struct {
    tf_wide density;
    tf_digest blob, weights, check, patch, norm, table;
    uint32_t size, patch_size, table_size, offset, count, chunk, slowdown, seed, batch, samples, epochs, steps, bits;
    uint32_t cut_bits;
    float every, seconds, reserve, holdout, lr, momentum, decay, clip, proximal, feedback, limit;
    char name[TF_TOKEN], used[TF_TOKEN], kind[10], tier[17], measure[18], slice[8], codec[7], nested[2], curved[2];
    bool alone, mask_loss, mask_rows, survey, classes, quiet;
} tf_message;

typedef struct {
    tf_digest blob;
    /* NULL if it goes to storage. */
    uint8_t *into;
    uint32_t size, have, asked_to, began, retry_at, retry_interval;
    bool active, owes_pull;
} tf_download;

typedef struct tf_table tf_table;
typedef struct tf_stage tf_stage;

/* A checked layer table, and its sizes in floats. */
typedef struct {
    const tf_table *table;
    uint32_t bytes, values, targets, norm_channels;
    /* The work area is `fixed`, and `each` for every sample. The next two are parts of those. */
    uint32_t fixed, each, scratch, carried;
    /* The part of `each` that a front needs for its exchanges. */
    uint32_t note;
    /* The first stage that learns, and 1 if the very first is run on each sample as it is read. */
    uint32_t first, front;
} tf_shape;

/* Where one stage's arrays lie, and the floats in a plane before and after pooling. */
typedef struct {
    const tf_stage *stage;
    float *in, *z, *out, *sums, *inverses;
    uint32_t first_moment, plane, pooled;
} tf_view;

typedef struct {
    float lr, momentum, decay, clip, proximal;
    /* `velocity` is NULL without momentum, and `gradient` if there is no room to keep one. */
    float *weights, *velocity, *gradient;
    const float *start;
    /* A bit for each class whose row is trained, or NULL for all. */
    const uint8_t *rows;
} tf_sgd;

/* One batch on its way through a model. */
typedef struct {
    uint8_t mode, phase;
    tf_shape shape;
    uint32_t capacity, rows, seen, noise, index, item;
    tf_view view;
    /* Norm statistics are `known` to inference. Measuring pools them into `moments`, which are of `seen` samples. */
    const float *weights, *known;
    float *work, *moments;
    /* A bit for each class whose logit counts, or NULL for all. */
    const uint8_t *mask;
    float loss, squares;
    tf_sgd sgd;
} tf_pass;

/* The search for one window's last values in the windows that follow it. */
typedef struct {
    float tail[TF_TAIL];
    /* The tail was last seen `at` this value, and has come again in `reach` windows. */
    uint32_t at, stride, reach, last_reach;
} tf_overlap;

/* The values of some neighbouring channels. `squares` sums their squared distances from the mean. */
typedef struct {
    uint32_t count;
    float mean, squares;
} tf_band;

/* What a task finds out about the samples. */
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

/* One task's arithmetic. */
typedef struct {
    uint8_t kind, part;
    /* A histogram of the class counts has two to this power of bins. Zero means that nothing is counted by class. */
    uint8_t bin_bits;
    bool owed, owed_alone, in_batch, fruitful;
    tf_pass pass;
    /* `held` is NULL if there is no room to keep the weights as they were sent. */
    float *residual, *held;
    /* Offsets in the arena: the end of what lasts from task to task, of any blob, and of all that a batch uses. */
    size_t kept_end, blob_end, end;
    tf_digest table, held_check, upload;
    const uint8_t *upload_bytes;
    /* Of the device's `samples`, it trains on `rows` and scores `held_out`. */
    uint32_t upload_size, samples, rows, held_out, cursor, left, epochs, batches, steps, correct, scored;
    /* `squares` is the squared length of the last batch's gradient. */
    float losses, squares, variation;
    /* A sample with a scaled value of a greater magnitude is left out. It is infinite if none is. */
    float limit;
    const char *stopped, *failure;
    uint8_t labels[TF_MOST_CLASSES / 8];
    tf_survey survey;
} tf_training;

/* The time and charge that work takes. */
typedef struct {
    uint32_t ends, batch_began, batch_took;
    float operations, seconds, charge, drop, fallen, watched, tick, speed;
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
    uint32_t size, sequence;
    uint8_t block[TF_STORAGE_BLOCK];
    /* The slot that the next model goes to. */
    uint8_t slot;
    bool broken;
} tf_model_store;

typedef struct {
    const tf_config *config;
    uint8_t activity, owes;
    bool has_norm, patch_failed, done;
    const char *reason, *problem;
    uint32_t now, chunk, every, slowdown, skipped, report_at, wakes, told_samples;
    /* The most later samples that one has been seen to overlap. It never falls, so that samples keep their sides. */
    uint32_t reach;
    uint32_t serve_at, serve_end, serve_size;
    tf_arena arena;
    tf_model_store store;
    /* The task's blob, and the offered model. */
    tf_download offered, supply;
    tf_digest models;
    float link, told_charge;
    tf_meter meter;
    tf_message task;
    tf_training training;
    tf_message message;
    tf_json json;
    uint8_t chunk_header[12];
    char run[TF_TOKEN], declined[TF_TOKEN];
    tf_mqtt mqtt;
} tf_client;

#endif

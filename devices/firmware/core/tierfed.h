/* The tierfed client for microcontrollers: C99, no allocation, no threads, and no I/O of its own.
 *
 * Fill in a tf_config, call tf_init once, and then call tf_step from the application's loop. Call everything from one
 * thread, and never from an interrupt. The processor is little-endian, with IEEE 754 floats.
 */
#ifndef TIERFED_H
#define TIERFED_H

#include "tf_port.h"
#include "tf_state.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TF_STATUSES(X)                                                                                                 \
    X(TF_OK, "ok")                                                                                                     \
    X(TF_WORKING, "working on a task")                                                                                 \
    X(TF_OFFLINE, "not connected to the MQTT server")                                                                  \
    X(TF_REFUSED, "the MQTT server refused the connection; check the user name and password")                          \
    X(TF_DONE, "the job has ended")                                                                                    \
    X(TF_BAD_NAME, "the id, site or tier is too long, or has other characters than letters, digits, '-', '_' and '.'") \
    X(TF_BAD_CONFIG, "a callback or the arena is missing or misaligned, or the credentials are too long")              \
    X(TF_NO_MODEL, "no model has arrived yet")                                                                         \
    X(TF_NO_ROOM, "the arena has no room to run the model")                                                            \
    X(TF_WRONG_SHAPE, "the model takes or gives another number of values")

#define TF_STATUS_NAME(name, text) name,
typedef enum { TF_STATUSES(TF_STATUS_NAME) TF_STATUS_COUNT } tf_status;

/* Returns a status in words, for a log. */
const char *tf_status_text(tf_status status);

/* Starts a client. The config, and all that it points to, must outlive it. A model in storage is ready to predict at
 * once.
 */
tf_status tf_init(tf_client *client, const tf_config *config);

/* Moves whatever bytes are ready, and does one small piece of any task. It connects and reconnects by itself.
 * Returns TF_WORKING, TF_OK, TF_OFFLINE, TF_REFUSED, or TF_DONE once the job has ended and its model has arrived.
 */
tf_status tf_step(tf_client *client);

/* Returns the milliseconds for which tf_step has nothing to do, unless bytes arrive or the stream takes more. */
uint32_t tf_idle_for(const tf_client *client);

/* Runs the newest model on one unscaled sample, and gives logits or a regression's values. If a batch is under way and
 * the arena has no room beside it, that batch is finished first; one that waits for the gateway gives TF_NO_ROOM.
 */
tf_status tf_predict(tf_client *client, const float *x, size_t values, float *outputs, size_t count);

/* What the newest model takes and gives, and the rounds that went into it. */
typedef struct {
    uint32_t values, outputs;
    uint32_t round;
} tf_model_info;

/* Describes the newest model, or returns TF_NO_MODEL. */
tf_status tf_model(const tf_client *client, tf_model_info *info);

/* Gives up any task, and tells the gateway when the device will be back. Step until tf_idle_for is above 0 to send
 * that.
 */
void tf_sleep(tf_client *client, uint32_t seconds);

/* Closes the stream, so that the MQTT broker sends the last will. A further tf_step connects again. */
void tf_stop(tf_client *client);

/* A sample source that keeps the newest samples that the application records. */
typedef struct {
    float *memory;
    uint32_t values, targets;
    uint32_t capacity, count, next;
} tf_ring;

/* Starts an empty ring, which has room for `floats / (values + targets)` samples. */
void tf_ring_init(tf_ring *ring, float *memory, size_t floats, uint32_t values, uint32_t targets);
/* Adds a sample, in place of the oldest if the ring is full. */
void tf_ring_record(tf_ring *ring, const float *x, const float *y);
/* Returns the ring as a config's `samples`. */
tf_samples tf_ring_samples(tf_ring *ring);

#ifdef __cplusplus
}
#endif
#endif

/* What an application gives the client. */
#ifndef TF_PORT_H
#define TF_PORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Define this as 0 for the small kernels, which take less flash and stack than the fast ones, and more time. */
#ifndef TF_FAST
#define TF_FAST 1
#endif

/* Define this as 0 to leave out gradient accumulation, by which a model with no batch norm trains in less RAM. It
 * changes tf_client, so the application must be compiled with the same value.
 */
#ifndef TF_ACCUMULATE
#define TF_ACCUMULATE 1
#endif

/* Define this as 0 to leave out split learning, and its flash. */
#ifndef TF_SPLIT
#define TF_SPLIT 1
#endif

/* Define this as 0 to leave out the `count`, `sum` and `gradient` tasks. The client then reports protocol 2. */
#ifndef TF_PASSES
#define TF_PASSES 1
#endif

/* Define this as 0 to leave out fixed front ends: spectra, and one-hot categories. */
#ifndef TF_FRONT_END
#define TF_FRONT_END 1
#endif

/* Define this as 0 to leave out the Adam optimizer. */
#ifndef TF_ADAM
#define TF_ADAM 1
#endif

/* Define this as 0 to leave out models whose logits each answer yes or no: multi-label, and one for two classes. */
#ifndef TF_MULTI_LABEL
#define TF_MULTI_LABEL 1
#endif

/* Define this as 0 to leave out models that branch: residual connections, concatenation and gates. Transposed
 * convolutions, Hardsigmoid and ELU go with them.
 */
#ifndef TF_BRANCHES
#define TF_BRANCHES 1
#endif

/* Define this as 0 to leave out autoencoders, and tf_detect. */
#ifndef TF_AUTOENCODER
#define TF_AUTOENCODER 1
#endif

/* Define this as 0 to leave out duty cycles, the lasting state and the sample log. It changes tf_config and tf_client,
 * so the application must be compiled with the same value.
 */
#ifndef TF_SLEEP
#define TF_SLEEP 1
#endif

/* A stream carries bytes to and from an MQTT broker. No callback should wait. */
typedef struct {
    void *context;
    /* Returns 1 once connected, 0 to be asked again, or -1 on failure. It is NULL for a line that is always open. */
    int (*open)(void *context);
    /* These return the bytes moved, 0 to be asked again, or -1 if the connection is lost. */
    int (*read)(void *context, uint8_t *bytes, size_t most);
    int (*write)(void *context, const uint8_t *bytes, size_t most);
    /* Ends the connection. It may be NULL. */
    void (*close)(void *context);
} tf_stream;

/* The device's data. Samples may be added or replaced between two steps.
 * They lie in the order of recording, which may wrap around. Each keeps its index, which decides if it is held out.
 */
typedef struct {
    void *context;
    /* A sample is so many unscaled floats in C order, with NaN for a missing one. */
    uint32_t values;
    /* Its target is a class's number as one float, a regression's values, or a 0 or 1 for each label.
     * An autoencoder needs none. If it has one, a value above 0 marks a known anomaly.
     */
    uint32_t targets;
    uint32_t (*count)(void *context);
    void (*read)(void *context, uint32_t index, float *x, float *y);
} tf_samples;

#define TF_STORAGE_BLOCK 32

/* Two slots of memory-mapped flash, each aligned to 4 bytes. A new model goes to one while the other stays whole. */
typedef struct {
    void *context;
    const uint8_t *slots[2];
    size_t slot_size;
    /* Makes at least the slot's first `size` bytes writable. This and `write` return false on failure. */
    bool (*erase)(void *context, int slot, size_t size);
    /* Writes TF_STORAGE_BLOCK bytes, at a multiple of that. A block is written once after an erase; block 0 last. */
    bool (*write)(void *context, int slot, size_t offset, const uint8_t *block);
} tf_storage;

/* A region of memory-mapped NOR flash, made of whole sectors. A copy with a later `start` or a smaller `size` is a
 * region too.
 */
typedef struct {
    void *context;
    const uint8_t *start;
    uint32_t size;
    /* A sector is what one erase sets to 0xff. Its size is a multiple of TF_STORAGE_BLOCK. */
    uint32_t sector_size;
    /* Erases the sector that starts there. This and `write` return false on failure, and the client reads back. */
    bool (*erase)(void *context, const uint8_t *sector);
    /* Writes an aligned block of TF_STORAGE_BLOCK bytes from RAM. A block is written once after an erase. */
    bool (*write)(void *context, const uint8_t *to, const uint8_t *block);
} tf_flash;

/* The limits of a device that sleeps, in seconds. */
typedef struct {
    /* The longest that one wake-up may last once connected. It is zero for a device that is always on. */
    float awake;
    /* The least time from one wake-up to the next. */
    float period;
    /* The longest sleep. Zero means a day. */
    float longest;
    /* The longest that a wake-up may try to connect. Zero means 30. */
    float joining;
} tf_duty;

/* For a source in which some indices have no labelled sample. Both callbacks get the context of `samples`. */
typedef struct {
    /* Says whether that index has a whole sample with a label. No other is read. */
    bool (*has)(void *context, uint32_t index);
    /* Counts the samples that have a label, and those that wait for one. */
    void (*count)(void *context, uint32_t *labelled, uint32_t *unlabelled);
} tf_labels;

/* One reading of the device's power supply. */
typedef struct {
    /* The battery's charge is from 0 to 1. This and `harvest` stay negative if they are unknown. */
    float charge;
    /* The harvest is the watts that a solar panel offers. */
    float harvest;
    bool charging, mains;
} tf_power;

/* What the gateway plans with until it has measurements, in the units of a board profile. Zero is unknown. */
typedef struct {
    float speed, link;
    float battery_wh;
    float idle_watts, work_watts, radio_watts;
#if TF_SLEEP
    /* With a duty cycle, this is the mean power while it is not connected: asleep, booting and joining its network. */
    float sleep_watts;
#endif
} tf_profile;

/* All that the client needs from the application. */
typedef struct {
    const char *id;
    /* Each of these is NULL or empty if there is none. A tier pins the widest that the device trains. */
    const char *site, *username, *password, *tier;
    /* MQTT's keep-alive interval, in seconds. Zero means 30. */
    uint16_t keepalive;
    /* The most bytes of a download to ask for at once. Zero means 4,096. */
    uint32_t window;
    /* The arena is the client's working memory, aligned to 4 bytes. `tierfed export` prints what each tier needs. */
    void *arena;
    size_t arena_size;
    /* This is passed to the next two callbacks. */
    void *context;
    /* Reads a steady clock, which may wrap around. */
    uint32_t (*milliseconds)(void *context);
    /* Reads the power supply, before each batch and each report. It may be NULL. */
    void (*power)(void *context, tf_power *reading);
    tf_stream stream;
    tf_samples samples;
    /* This is all zero if there is no storage. The newest model then stays in the arena, for as long as training leaves
     * it room.
     */
    tf_storage storage;
    tf_profile profile;
#if TF_SLEEP
    /* Each of these is all zero if there is none. */
    tf_duty duty;
    /* The client keeps here what must outlast its RAM. It takes three sectors or more, which nothing else may use. */
    tf_flash state;
    tf_labels labels;
#endif
} tf_config;

#endif

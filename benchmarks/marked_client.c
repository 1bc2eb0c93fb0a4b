/* Linked into the POSIX client with `--wrap=tf_init`, this gives it a sample that traces each update.
 *
 * The sample is 1 at the three inputs that belong to the task, as in marked_agent.py. Their weights are still zero, so
 * the client's own step of SGD adds exactly 1 to each, and leaves all others alone.
 */
#include "posix.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAMPLES 12

tf_status __real_tf_init(tf_client *client, const tf_config *config);
tf_status __wrap_tf_init(tf_client *client, tf_config *config);

static uint32_t count(void *context) {
    (void)context;
    return SAMPLES;
}

static void read_marks(void *context, uint32_t index, float *x, float *y) {
    const tf_client *client = context;
    unsigned starts, number;
    (void)index;
    if (sscanf(client->task.name, "%u.%u", &starts, &number) != 2 || number >= TASKS_A_START) abort();
    uint32_t first = 3 * (starts * TASKS_A_START + number);
    if (first + 3 > INPUTS) abort();
    memset(x, 0, INPUTS * sizeof *x);
    x[first] = x[first + 1] = x[first + 2] = 1;
    *y = 1;
}

/* The stock program keeps a lasting state only if it sleeps. This one stays awake and has one, as a board may.
 * It lies in the working folder.
 */
tf_status __wrap_tf_init(tf_client *client, tf_config *config) {
    config->samples = (tf_samples){client, INPUTS, 1, count, read_marks};
    config->state = open_state(".");
    return __real_tf_init(client, config);
}

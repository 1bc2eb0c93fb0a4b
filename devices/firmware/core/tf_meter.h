/* The meter watches a task's time and battery, and learns the device's speed and drain. */
#ifndef TF_METER_H
#define TF_METER_H

#include "tf_basics.h"

/* Asks the application for the battery's state. What it does not give stays unknown. */
tf_power tf_read_power(const tf_config *config);
/* Starts to measure a new task, and sets its deadline. */
void tf_meter_begin(tf_client *client);
/* Returns NULL if another batch may start, or else why not. */
const char *tf_meter_check(tf_client *client);
/* Records that a batch of so many operations has ended. */
void tf_meter_count(tf_client *client, float operations);
/* Updates the estimate of the device's speed from the task that has ended. */
void tf_meter_end(tf_client *client);

#endif

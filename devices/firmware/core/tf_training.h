/* A task's passes over the samples, which train, calibrate or score a model. */
#ifndef TF_TRAINING_H
#define TF_TRAINING_H

#include "tf_basics.h"

/* Starts the passes, once the weights are in place. */
void tf_training_begin(tf_client *client);
/* Does one small piece of work. Returns true at the end, when there is an upload or a `failure`. */
bool tf_training_work(tf_client *client);

#endif

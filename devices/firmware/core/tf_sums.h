/* What a `count`, `sum` or `gradient` task adds up over the samples. */
#ifndef TF_SUMS_H
#define TF_SUMS_H

#include "tf_basics.h"

/* A class's row of features starts with its number and its samples. The mean of each feature follows. */
enum { TF_ROW_LABEL, TF_ROW_SAMPLES, TF_ROW_MEANS };
/* A class's row of the fit has its samples, its right answers, and its summed loss at each scale of the logits. */
enum { TF_FIT_SAMPLES, TF_FIT_RIGHT, TF_FIT_LOSSES, TF_FIT_COLUMNS = TF_FIT_LOSSES + 8 };

/* Drops the fields that mean nothing to the task's kind, and says whether its model can do the rest. */
bool tf_sums_accept(tf_client *client);
/* Returns the floats that the task's sums take. Before the work starts, a solved head is downloaded there. */
uint32_t tf_sums_floats(const tf_client *client);
/* Clears the sums, and any gradient. */
void tf_sums_begin(tf_client *client);
/* Does one unit of adding the batch's sample to the sums, and returns about how many multiplications it took. */
uint32_t tf_sums_step(tf_client *client);

#endif

/* The division of the samples into those that are trained on and those that score models. */
#ifndef TF_HOLDOUT_H
#define TF_HOLDOUT_H

#include "tf_basics.h"

enum { TF_TRAINED_ON, TF_HELD_OUT, TF_UNUSED };

/* Takes every sample in order, and raises the client's `reach` if they are overlapping windows. */
void tf_watch_overlap(tf_client *client, const float *x);
/* Returns TF_TRAINED_ON, TF_HELD_OUT or TF_UNUSED for one sample. */
int tf_side_of(const tf_client *client, uint32_t index);

#endif

/* A task takes each sample through the front end, unless the arena still holds that sample's features. */
#ifndef TF_FEATURES_H
#define TF_FEATURES_H

#include "tf_basics.h"

/* Starts on the sample that was read, which has that index. It is in the batch once the phase is TF_ENDED again. */
void tf_features_begin(tf_client *client, uint32_t index);
/* Does one unit of the front end, and returns about how many multiplications it took. */
uint32_t tf_features_step(tf_client *client);

#endif

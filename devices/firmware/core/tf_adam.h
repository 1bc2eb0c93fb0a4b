/* Adam (Kingma and Ba, 2015) with decoupled weight decay, as torch.optim.AdamW does it. */
#ifndef TF_ADAM_H
#define TF_ADAM_H

#include "tf_basics.h"

static inline bool tf_is_adam(const tf_sgd *sgd) { return TF_ADAM && sgd->adam.is_on; }

/* Starts a task's Adam. `squares` has room for the second moment of each weight, or is NULL if `beta2` is 0. */
void tf_adam_begin(tf_sgd *sgd, float beta2, float *squares, uint32_t parameters);
/* Moves `count` weights from `at` on. Their gradient is first multiplied by `factor`, which clips it. */
void tf_adam_step(const tf_sgd *sgd, uint32_t at, const float *gradient, uint32_t count, float factor);
/* Counts a step, once all the weights have moved. */
void tf_adam_end_step(tf_sgd *sgd);

#endif

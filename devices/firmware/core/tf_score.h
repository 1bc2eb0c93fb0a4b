/* Scoring a model on the held-out samples. */
#ifndef TF_SCORE_H
#define TF_SCORE_H

#include "tf_basics.h"

/* The bytes of the `classes` section that come before its counts: the frame, the name, and two sizes. */
#define TF_CLASSES_HEADER 14

/* Returns the size of the counts by class: a confusion matrix, and two histograms for each class. */
static inline uint32_t tf_class_bytes(uint32_t classes, uint32_t bin_bits) {
    return 2 * classes * (classes + (2u << bin_bits));
}

/* Returns the start of the counts by class, which end where the weights begin. */
uint8_t *tf_class_counts(const tf_training *training);
/* Returns the class with the greatest logit, for one row of the batch. */
uint32_t tf_likeliest(const tf_pass *pass, uint32_t row);
/* Adds the batch's outputs to the metric sums. */
void tf_score_batch(tf_training *training);

#endif

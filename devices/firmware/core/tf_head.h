/* A classifier's head is its last layer, and the features are that layer's input. */
#ifndef TF_HEAD_H
#define TF_HEAD_H

#include "tf_table.h"

/* Further features are folded onto these, which bounds the sums however wide the model is. */
#define TF_MOST_FEATURES 256

static inline const tf_stage *tf_head(const tf_table *table) { return tf_stages(table) + table->stages - 1; }

/* Returns the number of features once they are folded. */
static inline uint32_t tf_folded(const tf_table *table) {
    return tf_min(tf_head(table)->in.channels, TF_MOST_FEATURES);
}

/* Returns the floats in a solved head. Each class has a weight for every folded feature, and then a bias. */
static inline uint32_t tf_head_floats(const tf_table *table) { return table->outputs * (tf_folded(table) + 1); }

/* Says whether a task names a solved head, to run with in place of the one in its weights. */
static inline bool tf_gives_head(const tf_message *task) { return tf_given(&task->blob); }

/* Says whether the model is a classifier whose last stage is a dense layer that gives the logits. */
bool tf_has_head(const tf_table *table);
/* Writes a solved head over the head's place in a vector of the weights' length. NULL writes zeros. */
void tf_put_head(const tf_table *table, const float *solved, float *vector);

#endif

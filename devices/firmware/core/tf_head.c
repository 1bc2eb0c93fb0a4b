#include "tf_head.h"

bool tf_has_head(const tf_table *table) {
    const tf_stage *head = tf_head(table);
    if (table->regression || head->norm || head->pooling || head->activation > TF_IDENTITY) return false;
    return tf_has(head, TF_WEIGHT) && tf_has(head, TF_BIAS) && tf_dense(head) && head->groups == 1;
}

/* Returns one entry of a solved head. One logit takes the second class's row less the first's. */
static float entry(const tf_table *table, const float *solved, uint32_t at) {
    if (!solved) return 0;
    return tf_has_one_logit(table) ? solved[tf_folded(table) + 1 + at] - solved[at] : solved[at];
}

void tf_put_head(const tf_table *table, const float *solved, float *vector) {
    const tf_stage *head = tf_head(table);
    uint32_t folded = tf_folded(table);
    float *weight = vector + head->tensors[TF_WEIGHT];
    for (uint32_t label = 0; label < head->mid.channels; label++) {
        uint32_t row = label * (folded + 1);
        for (uint32_t i = 0; i < head->in.channels; i++) *weight++ = entry(table, solved, row + i % TF_MOST_FEATURES);
        vector[head->tensors[TF_BIAS] + label] = entry(table, solved, row + folded);
    }
}

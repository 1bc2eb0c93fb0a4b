/* The steps of a front end are the fixed arithmetic around its Fourier transform. docs/protocol.md specifies them. */
#ifndef TF_STEPS_H
#define TF_STEPS_H

#include "tf_basics.h"

enum {
    /* These change each value by itself. Those before TF_LOG take an operand. */
    TF_ADD, TF_MULTIPLY, TF_DIVIDE, TF_AT_LEAST, TF_AT_MOST, TF_POWER, TF_LOG, TF_ABSOLUTE,
    /* These leave the values as they are, and find a statistic of each group. */
    TF_GREATEST, TF_LEAST, TF_PEAK, TF_MEAN, TF_VARIANCE,
    /* This transposes each matrix of `count` rows and `stride` columns. */
    TF_TRANSPOSE,
    /* These leave `count` of a frame's values: those from `stride` on, or the outputs of a filter bank. */
    TF_KEEP, TF_FILTERS
};

/* The value at `i` belongs to group `i / stride % count`, and each group has its own operand. */
typedef struct {
    uint8_t kind;
    /* Whether the step changes the statistics, and not the values. */
    uint8_t on_statistics;
    uint16_t count;
    uint32_t stride;
    /* So many words of constants follow. With none, the operands are the statistics. */
    uint32_t words;
} tf_front_step;

/* The arrays that steps work on. `spare` holds the statistics, or a filter bank's outputs. */
typedef struct {
    float *values, *spare;
    uint32_t size, statistics;
} tf_operands;

static inline const tf_front_step *tf_next_step(const tf_front_step *step) {
    return (const tf_front_step *)((const uint32_t *)(step + 1) + step->words);
}

static inline bool tf_takes_statistics(const tf_front_step *step) {
    return step->kind >= TF_GREATEST && step->kind <= TF_VARIANCE;
}

/* Says whether a step stays within arrays of these sizes, and changes the sizes as running it would. */
bool tf_check_step(const tf_front_step *step, tf_operands *operands);
/* Runs a step that has passed its check. */
void tf_run_step(const tf_front_step *step, tf_operands *operands);

#endif

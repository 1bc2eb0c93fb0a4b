/* Arithmetic on runs of floats. */
#ifndef TF_VECTORS_H
#define TF_VECTORS_H

#include "tf_basics.h"

/* Repeats a statement so many times. The fast kernels do four in each turn of the loop. */
#define TF_REPEAT(times, statement)                                        \
    do {                                                                   \
        uint32_t all_ = (times);                                           \
        for (uint32_t n_ = TF_FAST ? all_ / 4 : 0; n_; n_--) {             \
            statement;                                                     \
            statement;                                                     \
            statement;                                                     \
            statement;                                                     \
        }                                                                  \
        for (uint32_t n_ = TF_FAST ? all_ % 4 : all_; n_; n_--) statement; \
    } while (0)

/* These are `count` runs of `length` floats, which start `gap` apart: one channel of a batch, for example. */
typedef struct {
    float *at;
    uint32_t length, count, gap;
} tf_runs;

float tf_sum(const float *values, uint32_t count);
float tf_dot(const float *a, const float *b, uint32_t count);

/* Returns the sum of all the values. */
float tf_runs_sum(const tf_runs *runs);
/* Returns the sum of the values' squared distances from `mean`. */
float tf_runs_squares(const tf_runs *runs, float mean);
/* Takes `mean` from each value, and then multiplies it by `factor`. */
void tf_runs_rescale(const tf_runs *runs, float mean, float factor);

/* These clear and copy floats. A small C library goes byte by byte, so the fast kernels have their own. */
#if TF_FAST
void tf_clear(float *values, uint32_t count);
void tf_copy(float *to, const float *from, uint32_t count);
#else
#define tf_clear(values, count) memset(values, 0, sizeof(float) * (count))
#define tf_copy(to, from, count) memcpy(to, from, sizeof(float) * (count))
#endif

#endif

#include "tf_vectors.h"

TF_ONCE float tf_sum(const float *values, uint32_t count) {
    float sum = 0;
    TF_REPEAT(count, sum += *values++);
    return sum;
}

TF_ONCE float tf_dot(const float *a, const float *b, uint32_t count) {
    float sum = 0;
    TF_REPEAT(count, sum += *a++ * *b++);
    return sum;
}

/* Each run is summed by itself, so that rounding does not grow with the batch. */
float tf_runs_sum(const tf_runs *runs) {
    float total = 0;
    const float *x = runs->at;
    if (TF_FAST && runs->length == 1) TF_REPEAT(runs->count, (total += *x, x += runs->gap));
    else for (uint32_t run = 0; run < runs->count; run++) total += tf_sum(x + run * runs->gap, runs->length);
    return total;
}

static inline float squared(float x) { return x * x; }

float tf_runs_squares(const tf_runs *runs, float mean) {
    float total = 0;
    for (uint32_t run = 0; run < runs->count; run++) {
        const float *x = runs->at + run * runs->gap;
        float sum = 0;
        TF_REPEAT(runs->length, sum += squared(*x++ - mean));
        total += sum;
    }
    return total;
}

void tf_runs_rescale(const tf_runs *runs, float mean, float factor) {
    for (uint32_t run = 0; run < runs->count; run++) {
        float *x = runs->at + run * runs->gap;
        TF_REPEAT(runs->length, (*x = (*x - mean) * factor, x++));
    }
}

#if TF_FAST
/* Without `volatile`, the compiler would call memset and memcpy. */
void tf_clear(float *values, uint32_t count) {
    volatile float *at = values;
    TF_REPEAT(count, *at++ = 0);
}

void tf_copy(float *to, const float *from, uint32_t count) {
    volatile float *at = to;
    TF_REPEAT(count, *at++ = *from++);
}
#endif

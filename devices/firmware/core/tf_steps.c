#include "tf_steps.h"

#include "tf_table.h"

#define LN2 0.693147181f
#define ONE_BITS 0x3f800000u
#define FRACTION_BITS 0x007fffffu
#define LEAST_NORMAL 1.17549435e-38f

/* A filter weighs `taps` neighbouring values. A bank has each filter's place, and then all their weights. */
typedef struct {
    uint16_t first, taps;
} filter;

/* Returns the natural logarithm of any number, from its exponent and the logarithm of its fraction. */
static float logarithm(float x) {
    if (!(x > 0)) return x == 0 ? -INFINITY : NAN;
    if (!tf_finite(x)) return x;
    int exponent = -127;
    for (; x < LEAST_NORMAL; exponent--) x *= 2;
    uint32_t bits = tf_get32(&x);
    exponent += (int)(bits >> 23);
    bits = (bits & FRACTION_BITS) | ONE_BITS;
    memcpy(&x, &bits, sizeof x);
    return (float)exponent * LN2 + tf_log(x);
}

static float power(float x, float exponent) {
    if (exponent == 2) return x * x;
    return exponent == 0.5f ? sqrtf(x) : tf_exp(exponent * logarithm(x));
}

static float changed(uint8_t kind, float x, float operand) {
    switch (kind) {
    case TF_ADD: return x + operand;
    case TF_MULTIPLY: return x * operand;
    case TF_DIVIDE: return x / operand;
    case TF_AT_LEAST: return x < operand ? operand : x;
    case TF_AT_MOST: return x > operand ? operand : x;
    case TF_POWER: return power(x, operand);
    case TF_LOG: return logarithm(x);
    default: return fabsf(x);
    }
}

static void change_each(const tf_front_step *step, const tf_operands *operands) {
    float *values = step->on_statistics ? operands->spare : operands->values;
    uint32_t size = step->on_statistics ? operands->statistics : operands->size;
    const float *given = step->words ? (const float *)(step + 1) : operands->spare;
    for (uint32_t i = 0; i < size; i++) {
        float operand = step->kind < TF_LOG ? given[i / step->stride % step->count] : 0;
        values[i] = changed(step->kind, values[i], operand);
    }
}

/* Returns one group's statistic. It goes by Welford's method, in which a large mean does not cancel the variance. */
static float statistic_of(const tf_front_step *step, const tf_operands *operands, uint32_t group) {
    float extreme = step->kind == TF_LEAST ? INFINITY : -INFINITY;
    float seen = 0;
    float mean = 0;
    float squares = 0;
    for (uint32_t run = group * step->stride; run < operands->size; run += step->count * step->stride) {
        for (uint32_t i = run; i < run + step->stride; i++) {
            float value = step->kind == TF_PEAK ? fabsf(operands->values[i]) : operands->values[i];
            float gap = value - mean;
            mean += gap / ++seen;
            squares += gap * (value - mean);
            if (step->kind == TF_LEAST ? value < extreme : value > extreme) extreme = value;
        }
    }
    if (step->kind == TF_MEAN) return mean;
    return step->kind == TF_VARIANCE ? squares / seen : extreme;
}

static void apply_filters(const tf_front_step *step, const tf_operands *operands) {
    const filter *filters = (const filter *)(step + 1);
    const float *weight = (const float *)(const void *)(step + 1) + step->count;
    for (uint32_t i = 0; i < step->count; i++) {
        const float *value = operands->values + filters[i].first;
        float sum = 0;
        for (uint32_t tap = 0; tap < filters[i].taps; tap++) sum += *weight++ * *value++;
        operands->spare[i] = sum;
    }
    memcpy(operands->values, operands->spare, sizeof(float) * step->count);
}

/* Changes the sizes as the step does. A filter bank overwrites any statistics. */
static void resize(const tf_front_step *step, tf_operands *operands) {
    if (tf_takes_statistics(step)) operands->statistics = step->count;
    if (step->kind < TF_KEEP) return;
    operands->size = step->count;
    operands->statistics = 0;
}

void tf_run_step(const tf_front_step *step, tf_operands *operands) {
    float *values = operands->values;
    if (step->kind <= TF_ABSOLUTE) {
        change_each(step, operands);
    } else if (tf_takes_statistics(step)) {
        for (uint32_t i = 0; i < step->count; i++) operands->spare[i] = statistic_of(step, operands, i);
    } else if (step->kind == TF_TRANSPOSE) {
        for (uint32_t at = 0; at < operands->size; at += step->count * step->stride)
            tf_transpose(values + at, step->count, step->stride);
    } else if (step->kind == TF_KEEP) {
        for (uint32_t i = 0; i < step->count; i++) values[i] = values[step->stride + i];
    } else {
        apply_filters(step, operands);
    }
    resize(step, operands);
}

static bool has_valid_filters(const tf_front_step *step, uint32_t size) {
    const filter *filters = (const filter *)(step + 1);
    uint32_t words = step->count;
    if (words > step->words) return false;
    for (uint32_t i = 0; i < step->count; i++) {
        if ((uint32_t)filters[i].first + filters[i].taps > size) return false;
        words += filters[i].taps;
    }
    return words == step->words;
}

static bool is_valid(const tf_front_step *step, const tf_operands *operands) {
    uint32_t size = step->on_statistics ? operands->statistics : operands->size;
    if (!step->count || step->kind > TF_FILTERS || (step->on_statistics && step->kind > TF_ABSOLUTE)) return false;
    if (step->kind == TF_FILTERS) return has_valid_filters(step, size);
    if (step->kind == TF_KEEP) return step->stride <= size && step->count <= size - step->stride;
    if (!step->stride || step->stride > size / step->count || size % (step->count * step->stride)) return false;
    return step->kind >= TF_LOG || step->count == (step->words ? step->words : operands->statistics);
}

bool tf_check_step(const tf_front_step *step, tf_operands *operands) {
    if (!is_valid(step, operands)) return false;
    resize(step, operands);
    return true;
}

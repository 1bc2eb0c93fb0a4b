/* Which parts of a filter or of a pool's window fall within the input, and not on the padding. */
#ifndef TF_FILTER_H
#define TF_FILTER_H

#include "tf_table.h"

/* A span is the places along one axis that fall within the input: `count` of them from number `from`, the first at
 * input `at`.
 */
typedef struct {
    uint32_t from, count, at;
} tf_span;

/* Returns the span of `most` places, which start at input `start` and go on by `step`. */
tf_span tf_inside(int32_t start, uint32_t step, uint32_t most, int32_t inputs);

/* Returns the taps of the filter that fall within the input, for one output. */
static inline tf_span tf_taps_of(const tf_window *window, uint32_t output, int32_t inputs) {
    return tf_inside((int32_t)(output * window->stride) - window->pad, window->dilation, window->size, inputs);
}

/* Returns the outputs for which one tap of the filter falls within the input. */
static inline tf_span tf_outputs_of(const tf_window *window, uint32_t tap, uint32_t most, int32_t inputs) {
    return tf_inside((int32_t)(tap * window->dilation) - window->pad, window->stride, most, inputs);
}

/* A range is the places from `from` up to `to`. */
typedef struct {
    uint32_t from, to;
} tf_range;

/* Returns the inputs that one output of a pool covers along an axis. */
static inline tf_range tf_covered(const tf_window *window, uint32_t at, uint32_t inputs, uint32_t outputs) {
    if (!window->stride) return (tf_range){at * inputs / outputs, ((at + 1) * inputs + outputs - 1) / outputs};
    uint32_t from = at * window->stride;
    uint32_t pad = window->pad;
    return (tf_range){tf_max(from, pad) - pad, tf_min(tf_max(from + window->size, pad) - pad, inputs)};
}

#endif

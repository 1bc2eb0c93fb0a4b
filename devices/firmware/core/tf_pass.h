/* One batch through a model, in units of work that each cover a few channels or positions.
 *
 * The backward pass leaves each stage's gradient in `z`, over the values that it no longer needs. Weight gradients
 * follow from those, a few channels at a time, so that a step needs no room for the whole gradient.
 */
#ifndef TF_PASS_H
#define TF_PASS_H

#include "tf_table.h"

/* All but inference normalise by the batch, unless the norm is frozen. Training alone has dropout. */
enum { TF_TRAIN, TF_POLL, TF_MEASURE, TF_INFER };
enum { TF_LINEAR, TF_PLANES, TF_LOSS, TF_PLANES_BACK, TF_LINEAR_BACK, TF_SIZE, TF_STEP, TF_ENDED };
/* In place of the loss, a front waits at its cut. Then it goes on as a loss with no rows would. */
enum { TF_CUT = TF_ENDED + 1, TF_ANSWERED };

static inline bool tf_is_front(const tf_shape *shape) { return TF_SPLIT && shape->note; }

/* The work area starts with scratch, and then has the gradient between two stages, the targets and the samples. */
static inline float *tf_carried(const tf_pass *pass) { return pass->work + pass->shape.scratch; }

static inline float *tf_target(const tf_pass *pass, uint32_t row) {
    return tf_carried(pass) + pass->capacity * pass->shape.carried + row * pass->shape.targets;
}

static inline float *tf_input(const tf_pass *pass, uint32_t row) {
    return tf_target(pass, pass->capacity) + (pass->shape.front ? 0 : row * pass->shape.values);
}

/* The key of a stream of random draws within the batch. */
static inline uint32_t tf_key(const tf_pass *pass, uint32_t stream) { return tf_mix(pass->noise ^ tf_mix(stream)); }

/* Adds the sample that was read into `tf_input(pass, pass->rows)` to the batch. */
void tf_pass_take(tf_pass *pass);
void tf_pass_begin(tf_pass *pass);
/* Does one unit, and returns about how many multiplications it took. The outputs end in `view.out`. */
uint32_t tf_pass_step(tf_pass *pass);

/* tf_input.c: augments and scales the next row, and undoes the scaling of a regression's output. */
void tf_prepare(const tf_pass *pass);
float tf_unscaled(const tf_table *table, uint32_t output, float value);

/* tf_linear.c: goes forward or back, as the phase says, at some positions of one sample, and returns how many. */
uint32_t tf_linear(const tf_pass *pass, uint32_t place);
/* For one channel, or TF_LANES of a convolution's group. */
void tf_linear_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, float *gradient);
float tf_sum(const float *values, uint32_t count);
float tf_dot(const float *a, const float *b, uint32_t count);

/* tf_planes.c: from one plane of `z` to the stage's output, and from `tf_carried` back to the norm's output. */
void tf_plane_forward(const tf_pass *pass, uint32_t row, uint32_t channel);
const float *tf_plane_back(const tf_pass *pass, uint32_t row, uint32_t channel);
/* Applies dropout to one plane of the stage's output, or with the same draws to that of its gradient. */
void tf_drop(const tf_pass *pass, float *values, uint32_t row, uint32_t channel);

/* tf_norm.c: a set is the planes that are normalised together. These return its size. */
uint32_t tf_sets(const tf_pass *pass);
uint32_t tf_set_forward(const tf_pass *pass, uint32_t set);
uint32_t tf_set_back(const tf_pass *pass, uint32_t set);

/* tf_sgd.c: adds some channels' gradient to `squares`, or steps their weights, and returns how many. */
uint32_t tf_learn(tf_pass *pass, uint32_t channel);

/* A channel's bias, gain or shift. */
static inline float tf_entry(const tf_pass *pass, int tensor, uint32_t channel) {
    const tf_stage *stage = pass->view.stage;
    return tf_has(stage, tensor) ? pass->weights[stage->tensors[tensor] + channel] : (float)(tensor == TF_GAIN);
}

static inline float *tf_z(const tf_view *view, uint32_t row, uint32_t channel) {
    return view->z + (row * view->stage->mid.channels + channel) * view->plane;
}

#endif

/* One batch through a model, in units of work that each cover a few channels or positions.
 *
 * The backward pass leaves each stage's gradient in `z`, over the values that it no longer needs. Weight gradients
 * follow from those, a few channels at a time, so that a step needs no room for the whole gradient. Where a model
 * branches, the gradient of a stage's output is added up from the `z` of each stage that reads it.
 */
#ifndef TF_PASS_H
#define TF_PASS_H

#include "tf_table.h"
#include "tf_vectors.h"

/* These are the modes of a pass. TF_POLL finds the loss without learning, and TF_MEASURE is batch-norm calibration.
 * Those before inference normalize by the batch, unless the norm is frozen. Training alone has dropout.
 */
enum { TF_TRAIN, TF_POLL, TF_MEASURE, TF_INFER, TF_SUM, TF_GRADIENT, TF_COUNT };
/* These are its phases: forward, the loss, backward, the gradient's L2 norm, and the step of the weights. A part of a
 * batch ends with TF_ADD_UP, which adds its gradient to that of the earlier parts.
 */
enum { TF_LINEAR, TF_PLANES, TF_LOSS, TF_PLANES_BACK, TF_LINEAR_BACK, TF_ADD_UP, TF_SIZE, TF_STEP, TF_ENDED };
/* In place of the loss, a client half waits at its cut layer. Then it goes on as a loss with no rows would. */
enum { TF_CUT = TF_ENDED + 1, TF_ANSWERED };
/* In place of the loss, a `sum` task adds its sample to the sums. tf_sums.c does that phase. */
enum { TF_SUMMING = TF_ANSWERED + 1 };
/* Before a batch starts, each sample goes through any spectral front end. tf_features.c does that phase. */
enum { TF_TRANSFORMING = TF_SUMMING + 1 };

/* Says whether a mode is one of those that take one sample at a time, and add up what they find. */
static inline bool tf_adds_up(uint8_t mode) { return TF_PASSES && mode > TF_INFER; }
static inline bool tf_is_gradient(uint8_t mode) { return TF_PASSES && mode == TF_GRADIENT; }
static inline bool tf_is_count(uint8_t mode) { return TF_PASSES && mode == TF_COUNT; }
/* Says whether a mode has a backward pass, and so gives an update. */
static inline bool tf_goes_back(uint8_t mode) { return mode == TF_TRAIN || tf_is_gradient(mode); }

/* Says whether the batch goes through the model in parts. Losses and gradients are then sums until it is over. */
static inline bool tf_accumulates(const tf_pass *pass) { return TF_ACCUMULATE && pass->whole; }
static inline bool tf_is_adding(const tf_pass *pass) { return TF_ACCUMULATE && pass->phase == TF_ADD_UP; }
/* Returns the number that a row has in its whole batch, on which its random draws depend. */
static inline uint32_t tf_place_of(const tf_pass *pass, uint32_t row) {
    return TF_ACCUMULATE ? pass->earlier + row : row;
}

/* Says whether the table is the device's half of a split model. */
static inline bool tf_is_client_half(const tf_shape *shape) { return TF_SPLIT && shape->note; }

/* Returns the gradient that is carried between two stages. The work area starts with scratch, and then has this
 * gradient, the targets and the samples.
 */
static inline float *tf_carried(const tf_pass *pass) { return pass->work + pass->shape.scratch; }

static inline float *tf_target(const tf_pass *pass, uint32_t row) {
    return tf_carried(pass) + pass->capacity * pass->shape.carried + row * pass->shape.targets;
}

static inline float *tf_input(const tf_pass *pass, uint32_t row) {
    return tf_target(pass, pass->capacity) + (pass->shape.eager_stages ? 0 : row * pass->shape.features);
}

/* Returns where the batch's next sample is read to. With a spectral front end, only one is held at a time. */
static inline float *tf_sample(const tf_pass *pass) {
    return tf_has_spectra(&pass->shape) ? pass->work : tf_input(pass, pass->rows);
}

/* Returns what an autoencoder should rebuild of one row, which follows the row's own target. */
static inline float *tf_original(const tf_pass *pass, uint32_t row) { return tf_target(pass, row) + 1; }

/* tf_loss.c: Returns the mean squared error of the values that a row has. With no `rebuilt`, that is of zeros. */
float tf_anomaly_score(const tf_pass *pass, uint32_t row, const float *rebuilt);

/* Returns one row's outputs, once the forward pass is over. One logit stands for the second of two, after a zero. An
 * autoencoder's output is its anomaly score.
 */
static inline const float *tf_outputs(const tf_pass *pass, uint32_t row) {
    if (tf_is_autoencoder(pass->shape.table)) {
        pass->work[0] = tf_anomaly_score(pass, row, pass->view.out + row * pass->shape.values);
        return pass->work;
    }
    if (!tf_has_one_logit(pass->shape.table)) return pass->view.out + row * pass->shape.table->outputs;
    pass->work[0] = 0;
    pass->work[1] = pass->view.out[row];
    return pass->work;
}

/* Returns the key of a stream of random draws within the batch. */
static inline uint32_t tf_key(const tf_pass *pass, uint32_t stream) { return tf_mix(pass->noise ^ tf_mix(stream)); }

/* Adds the sample that was read into `tf_sample(pass)` to the batch. */
void tf_pass_take(tf_pass *pass);
/* Does only the last part of that, for a sample whose features are in the batch's next row. */
void tf_pass_add(tf_pass *pass);
/* Starts the pass, once the batch has all its samples. */
void tf_pass_begin(tf_pass *pass);
/* Starts the step of the weights, once all the parts of a batch have been added up. */
void tf_pass_finish(tf_pass *pass);
/* Does one unit, and returns about how many multiplications it took. The outputs end in `view.out`. */
uint32_t tf_pass_step(tf_pass *pass);

/* tf_view.c: Makes a stage the present one, and points the pass's view at its arrays. */
void tf_look_at(tf_pass *pass, uint32_t index);
/* Returns where the batch has a value: the model's input for 0, and otherwise the output of stage `value - 1`. */
float *tf_value(const tf_pass *pass, uint32_t value);

/* tf_join.c: Takes one sample forward or back through a join, and returns about how many multiplications that took. */
uint32_t tf_join(const tf_pass *pass, uint32_t row);

/* tf_input.c: Augments and scales the sample that was read. */
void tf_prepare(const tf_pass *pass);
/* Undoes the scaling of a regression's output. A logit is returned as it is. */
float tf_unscaled(const tf_table *table, uint32_t output, float value);

/* tf_loss.c: Adds one sample to the batch's loss, and returns about how many multiplications that took. */
uint32_t tf_take_loss(tf_pass *pass, uint32_t row);

/* tf_linear.c or tf_linear_fast.c: Goes forward or back, as the phase says, at some of the batch's positions, and
 * returns how many.
 */
uint32_t tf_linear(const tf_pass *pass, uint32_t place);
/* Computes the gradient of the weights of up to TF_LANES channels of a group. In TF_ADD_UP it adds it. */
void tf_linear_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, float *gradient);

/* tf_linear_fast.c: Does the same for a dense layer, but only for `count` of each channel's weights from `first` on. */
void tf_dense_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, uint32_t first, uint32_t count,
                       float *gradient);
/* Returns the share that up to TF_LANES samples have in the squared L2 norm of a dense layer's weight gradient. */
float tf_dense_squares(const tf_pass *pass, uint32_t row, uint32_t count);

/* tf_depthwise.c: Goes forward or back at up to `most` positions of one sample, and returns how many. */
uint32_t tf_depthwise(const tf_pass *pass, uint32_t row, uint32_t first, uint32_t most);

/* tf_transposed.c: Goes forward or back from one of the batch's input planes, and returns the multiplications. */
uint32_t tf_transposed(const tf_pass *pass, uint32_t plane);
/* Computes the gradient of `count` of the stage's weights, from its `first` on. */
void tf_transposed_gradient(const tf_pass *pass, uint32_t first, uint32_t count, float *gradient);

/* tf_activations.c: Applies dropout to one plane of the output, or with the same draws to that of its gradient. */
void tf_drop(const tf_pass *pass, float *values, uint32_t row, uint32_t channel);

/* These give any activation but ReLU, and its derivative. */
float tf_activated(const tf_stage *stage, float x);
float tf_derivative(const tf_stage *stage, float x);

/* These are `count` planes of `z`. From one to the next, row and channel rise by `next_row` and `next_channel`. */
typedef struct {
    uint32_t row, channel;
    uint32_t next_row, next_channel;
    uint32_t count;
} tf_planes;

/* Loops over planes, with `plane.row` and `plane.channel` at each in turn. */
#define TF_EACH_PLANE(plane, all) \
    for (tf_planes plane = all; plane.count--; plane.row += plane.next_row, plane.channel += plane.next_channel)

/* A flow is one channel's gradient on its way back through a norm, where it is `g` at the norm's output. */
typedef struct {
    /* These are the sums of `g`, and of `g * z`. */
    float sum, dot;
    /* At the norm's input, the gradient is `gain * g + offset - along * z`. */
    float gain, offset, along;
} tf_flow;

/* tf_planes.c or tf_planes_fast.c: Takes planes of `z` through the gain, activation, pool and dropout, to the stage's
 * output. The small kernels take one plane, and the fast ones any that share a gain and a shift.
 */
void tf_planes_forward(const tf_pass *pass, const tf_planes *planes);
/* Takes `tf_carried` back through those. With a norm, it finds the flow's sums, which must start at zero. */
void tf_planes_gate(const tf_pass *pass, const tf_planes *planes, tf_flow *flow);
/* After that, overwrites the planes of `z` with their gradient. */
void tf_planes_spread(const tf_pass *pass, const tf_planes *planes, tf_flow *flow);

/* tf_norm.c: Returns the number of sets in the stage. A set is the planes that are normalized together. */
uint32_t tf_sets(const tf_pass *pass);
/* These take one set forward or back through all of the stage but its linear part, and return its size in floats. */
uint32_t tf_set_forward(const tf_pass *pass, uint32_t set);
uint32_t tf_set_back(const tf_pass *pass, uint32_t set);

/* tf_sgd.c: Adds some channels' gradient to `squares`, or steps their weights, and returns how many. */
uint32_t tf_learn(tf_pass *pass, uint32_t channel);

/* Returns a channel's bias, gain or shift. If the stage has none, it returns the value that changes nothing. */
static inline float tf_entry(const tf_pass *pass, int tensor, uint32_t channel) {
    const tf_stage *stage = pass->view.stage;
    if (tf_has(stage, tensor)) return pass->weights[stage->tensors[tensor] + channel];
    return tensor == TF_GAIN ? 1.0f : 0.0f;
}

/* Returns one plane of `z`, which is one channel of one sample. */
static inline float *tf_z(const tf_view *view, uint32_t row, uint32_t channel) {
    return view->z + (row * view->stage->mid.channels + channel) * view->plane;
}

#endif

/* The small kernels' gain, activation and pool, a plane at a time. tf_planes_fast.c has the fast ones.
 *
 * The backward pass recomputes what it needs from `z`, so nothing else is kept.
 */
#include "tf_filter.h"
#include "tf_pass.h"

#if !TF_FAST
/* A neuron is what takes one channel from `z` to the activation's output. */
typedef struct {
    const tf_stage *stage;
    const float *z;
    float gain, shift;
} neuron;

/* Returns the neuron's output. ReLU is the usual activation, so it is spared a call. */
static inline float forward(const neuron *self, float z) {
    float x = self->gain * z + self->shift;
    if (self->stage->activation != TF_RELU) return tf_activated(self->stage, x);
    return x < 0 ? x * self->stage->slope : x;
}

/* Returns the derivative of the neuron's activation. */
static inline float backward(const neuron *self, float z) {
    float x = self->gain * z + self->shift;
    if (self->stage->activation != TF_RELU) return tf_derivative(self->stage, x);
    return x > 0 ? 1 : self->stage->slope;
}

/* Fills `out`, or with `back` adds each of `out` to the places that it came from. A max pool follows only activations
 * that never fall, so it can choose first, and activate what it chose.
 */
static void pool(neuron self, float *out, float *back) {
    const tf_stage *stage = self.stage;
    uint32_t width = stage->mid.width;
    for (uint32_t line = 0; line < stage->out.height; line++) {
        tf_range y = tf_covered(stage->pool, line, stage->mid.height, stage->out.height);
        for (uint32_t column = 0; column < stage->out.width; column++, out++) {
            tf_range x = tf_covered(stage->pool + 1, column, width, stage->out.width);
            uint32_t first = y.from * width + x.from;
            uint32_t end = y.to * width;
            uint32_t count = x.to - x.from;
            if (y.from >= y.to || x.from >= x.to) {
                *out = 0;
            } else if (stage->pooling == TF_MAX_POOL) {
                const float *best = self.z + first;
                float greatest = self.gain * *best;
                for (; first < end; first += width) {
                    for (const float *at = self.z + first, *stop = at + count; at < stop; at++) {
                        if (self.gain * *at > greatest) {
                            best = at;
                            greatest = self.gain * *at;
                        }
                    }
                }
                if (back) back[best - self.z] += *out * backward(&self, *best);
                else *out = forward(&self, *best);
            } else {
                uint32_t window = (uint32_t)stage->pool[0].size * stage->pool[1].size;
                float size = (float)(stage->pooling == TF_MEAN_OF_WINDOW ? window : (y.to - y.from) * count);
                float sum = back ? *out / size : 0;
                for (; first < end; first += width)
                    for (uint32_t at = first; at < first + count; at++)
                        if (back) back[at] += sum * backward(&self, self.z[at]);
                        else sum += forward(&self, self.z[at]);
                if (!back) *out = sum / size;
            }
        }
    }
}

/* Takes one plane forward into `out`. With `back`, `out` is a gradient, and is taken backward into `back`. */
TF_ONCE static void through(const tf_pass *pass, uint32_t row, uint32_t channel, float *out, float *back) {
    const tf_view *view = &pass->view;
    const float *z = tf_z(view, pass->index < pass->shape.eager_stages ? 0 : row, channel);
    const float *end = z + view->plane;
    neuron self = {view->stage, z, tf_entry(pass, TF_GAIN, channel), tf_entry(pass, TF_SHIFT, channel)};
    out += (row * view->stage->mid.channels + channel) * view->pooled;
    if (view->stage->pooling) {
        if (back) tf_clear(back, view->plane);
        pool(self, out, back);
    } else if (back) {
        while (z < end) *back++ = *out++ * backward(&self, *z++);
    } else {
        while (z < end) *out++ = forward(&self, *z++);
    }
}

void tf_planes_forward(const tf_pass *pass, const tf_planes *planes) {
    through(pass, planes->row, planes->channel, pass->view.out, NULL);
    tf_drop(pass, pass->view.out, planes->row, planes->channel);
}

void tf_planes_gate(const tf_pass *pass, const tf_planes *planes, tf_flow *flow) {
    tf_drop(pass, tf_carried(pass), planes->row, planes->channel);
    if (!pass->view.stage->norm) return;
    through(pass, planes->row, planes->channel, tf_carried(pass), pass->work);
    flow->sum = tf_sum(pass->work, pass->view.plane);
    flow->dot = tf_dot(pass->work, tf_z(&pass->view, planes->row, planes->channel), pass->view.plane);
}

void tf_planes_spread(const tf_pass *pass, const tf_planes *planes, tf_flow *flow) {
    through(pass, planes->row, planes->channel, tf_carried(pass), pass->work);
    const float *back = pass->work;
    float *z = tf_z(&pass->view, planes->row, planes->channel);
    float gain = flow->gain, offset = flow->offset, along = flow->along;
    for (float *end = z + pass->view.plane; z < end; z++) *z = gain * *back++ + offset - along * *z;
}
#endif

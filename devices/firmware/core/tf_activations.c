/* Activations and dropout, which both sets of kernels use. */
#include "tf_pass.h"

TF_ONCE static float sigmoid(float x) { return 1 / (1 + tf_exp(-x)); }

static float clamped(float x) {
    if (x < 0) return 0;
    return x > 6 ? 6 : x;
}

TF_ONCE float tf_activated(const tf_stage *stage, float x) {
    switch (stage->activation) {
    case TF_RELU6: return clamped(x);
    case TF_SIGMOID: return sigmoid(x);
    case TF_TANH: return 2 * sigmoid(2 * x) - 1;
    case TF_SILU: return x * sigmoid(x);
    case TF_HARDSWISH: return x * clamped(x + 3) / 6;
#if TF_BRANCHES
    case TF_HARDSIGMOID: return clamped(x + 3) / 6;
    case TF_ELU: return x > 0 ? x : stage->slope * (tf_exp(x) - 1);
#endif
    default: return x;
    }
}

TF_ONCE float tf_derivative(const tf_stage *stage, float x) {
    float s;
    switch (stage->activation) {
    case TF_RELU6: return x > 0 && x < 6 ? 1.0f : 0.0f;
    case TF_SIGMOID:
        s = sigmoid(x);
        return s * (1 - s);
    case TF_TANH:
        s = sigmoid(2 * x);
        return 4 * s * (1 - s);
    case TF_SILU:
        s = sigmoid(x);
        return s * (1 + x * (1 - s));
    case TF_HARDSWISH:
        if (x <= -3) return 0;
        return x >= 3 ? 1 : x / 3 + 0.5f;
#if TF_BRANCHES
    case TF_HARDSIGMOID: return x > -3 && x < 3 ? 1.0f / 6 : 0;
    case TF_ELU: return x > 0 ? 1 : stage->slope * tf_exp(x);
#endif
    default: return 1;
    }
}

void tf_drop(const tf_pass *pass, float *values, uint32_t row, uint32_t channel) {
    const tf_stage *stage = pass->view.stage;
    if (pass->mode != TF_TRAIN || !(stage->dropout > 0)) return;
    uint32_t key = tf_key(pass, pass->index);
    uint32_t count = pass->view.pooled;
    uint32_t plane = tf_place_of(pass, row) * stage->mid.channels + channel;
    values += (row * stage->mid.channels + channel) * count;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t place = stage->flags & TF_DROPS_CHANNELS ? plane : plane * count + i;
        values[i] = tf_share(tf_mix(key + place)) < stage->dropout ? 0 : values[i] / (1 - stage->dropout);
    }
}

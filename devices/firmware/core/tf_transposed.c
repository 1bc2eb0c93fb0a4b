/* Transposed convolutions. Their weights lie by input channel, and each spreads an input plane over one of `z`. */
#include "tf_pass.h"

/* Goes through the places of one sample that a weight links. Forward it adds to `z`, and backward to the carried
 * gradient. In any later phase it returns the sample's share of the weight's gradient.
 */
static float sweep(const tf_pass *pass, uint32_t row, uint32_t weight) {
    const tf_stage *stage = pass->view.stage;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    uint32_t outputs = (uint32_t)stage->mid.channels / stage->groups;
    uint32_t link = weight / across->size / down->size;
    uint32_t channel = link / outputs;
    uint32_t group = channel / ((uint32_t)stage->in.channels / stage->groups);
    /* A place before the first wraps around, and so counts as beyond the last. */
    uint32_t top = weight / across->size % down->size * down->dilation - down->pad;
    uint32_t left = weight % across->size * across->dilation - across->pad;
    float *z = tf_z(&pass->view, row, group * outputs + link % outputs);
    float *x = pass->phase == TF_LINEAR_BACK ? tf_carried(pass) : pass->view.in;
    float factor = pass->weights[stage->tensors[TF_WEIGHT] + weight];
    float gradient = 0;
    if (pass->phase == TF_LINEAR) factor *= stage->scale;
    x += (row * stage->in.channels + channel) * tf_plane(&stage->in);
    for (uint32_t i = 0; i < stage->in.height; i++, x += stage->in.width) {
        uint32_t line = top + i * down->stride;
        for (uint32_t j = 0; line < stage->mid.height && j < stage->in.width; j++) {
            uint32_t column = left + j * across->stride;
            if (column >= stage->mid.width) continue;
            float *linked = z + line * stage->mid.width + column;
            if (pass->phase == TF_LINEAR) *linked += factor * x[j];
            else if (pass->phase == TF_LINEAR_BACK) x[j] += factor * *linked;
            else gradient += x[j] * *linked;
        }
    }
    return gradient;
}

uint32_t tf_transposed(const tf_pass *pass, uint32_t plane) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    uint32_t row = plane / stage->in.channels;
    uint32_t channel = plane % stage->in.channels;
    uint32_t weights = stage->mid.channels * tf_fan_in(stage) / stage->in.channels;
    for (uint32_t i = 0; pass->phase == TF_LINEAR && !channel && i < tf_volume(&stage->mid); i++)
        tf_z(view, row, 0)[i] = stage->scale * tf_entry(pass, TF_BIAS, i / view->plane);
    for (uint32_t i = 0; i < weights; i++) sweep(pass, row, channel * weights + i);
    return 16 + tf_min(weights, 0xffff) * tf_min(tf_plane(&stage->in), 0xffff);
}

void tf_transposed_gradient(const tf_pass *pass, uint32_t first, uint32_t count, float *gradient) {
    for (uint32_t i = 0; i < count; i++) {
        if (!tf_is_adding(pass)) gradient[i] = 0;
        for (uint32_t row = 0; row < pass->rows; row++) gradient[i] += sweep(pass, row, first + i);
    }
}

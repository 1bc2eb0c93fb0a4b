/* Dense layers and convolutions in the small kernels. tf_linear_fast.c has the fast ones.
 *
 * The inputs under the filter are gathered into a patch, which makes each position a dense layer. The loops then take
 * four rows at once, so that a value that is loaded serves four products.
 */
#include "tf_filter.h"
#include "tf_pass.h"

#if !TF_FAST
/* This plans the dot products of one shared vector with one or four rows. */
typedef struct {
    /* There are `lanes` rows of `count` values, which start `gap` apart. */
    uint32_t lanes, count, gap;
    /* The shared vector's values lie this far apart. */
    uint32_t stride;
    /* The sums run over so many lines. In each, the shared vector and the rows start so much later than in the last. */
    uint32_t lines, shared_line, row_line;
} products;

/* Adds the planned dot products of `shared` with `rows` to `sums`, whose entries lie `apart`. */
TF_ONCE static void dots(const products *plan, const float *shared, const float *rows, float *sums, uint32_t apart) {
    uint32_t stride = plan->stride;
    uint32_t gap = plan->gap;
    float a = 0, b = 0, c = 0, d = 0;
    for (uint32_t line = 0; line < plan->lines; line++) {
        const float *x = shared + line * plan->shared_line;
        const float *p = rows + line * plan->row_line;
        const float *end = p + plan->count;
        if (plan->lanes == 1) {
            a += *x * *p++;
            while (p < end) {
                x += stride;
                a += *x * *p++;
            }
            continue;
        }
        for (const float *q = p + gap, *r = q + gap, *s = r + gap;; x += stride) {
            float value = *x;
            a += value * *p++;
            b += value * *q++;
            c += value * *r++;
            d += value * *s++;
            if (p == end) break;
        }
    }
    sums[0] += a;
    if (plan->lanes > 1) {
        sums[apart] += b;
        sums[2 * apart] += c;
        sums[3 * apart] += d;
    }
}

/* Adds to `sum` so many rows that lie `gap` apart, each times its factor. The factors lie `apart`. */
TF_ONCE static void add_rows(float *sum, uint32_t count, const float *rows, uint32_t gap, uint32_t lines,
                             const float *factors, uint32_t apart) {
    float *end = sum + count;
    uint32_t line = 0;
    for (; line + TF_LANES <= lines; line += TF_LANES) {
        const float *p = rows + line * gap;
        const float *q = p + gap;
        const float *r = q + gap;
        const float *s = r + gap;
        const float *factor = factors + line * apart;
        float a = factor[0], b = factor[apart], c = factor[2 * apart], d = factor[3 * apart];
        for (float *at = sum; at < end; at++) *at += a * *p++ + b * *q++ + (c * *r++ + d * *s++);
    }
    for (; line < lines; line++) {
        const float *p = rows + line * gap;
        float a = factors[line * apart];
        for (float *at = sum; at < end; at++) *at += a * *p++;
    }
}

/* Copies a group's inputs under the filter into the patch, or with `back` adds the patch to them. */
TF_ONCE static void move_patch(const tf_stage *stage, uint32_t position, float *inputs, float *patch, bool back) {
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    tf_span y = tf_taps_of(down, position / stage->mid.width, stage->in.height);
    tf_span x = tf_taps_of(across, position % stage->mid.width, stage->in.width);
    uint32_t width = stage->in.width;
    uint32_t plane = tf_plane(&stage->in);
    uint32_t area = (uint32_t)down->size * across->size;
    uint32_t channels = (uint32_t)stage->in.channels / stage->groups;
    uint32_t step = across->dilation;
    if (!back && x.count * y.count < area) memset(patch, 0, sizeof *patch * channels * area);
    for (uint32_t line = 0; x.count && line < y.count; line++) {
        uint32_t from = (y.at + line * down->dilation) * width + x.at;
        uint32_t to = (y.from + line) * across->size + x.from;
        for (uint32_t left = channels; left--; from += plane, to += area) {
            float *input = inputs + from;
            float *at = patch + to;
            float *end = at + x.count;
            if (back) {
                *input += *at++;
                while (at < end) {
                    input += step;
                    *input += *at++;
                }
            } else {
                *at++ = *input;
                while (at < end) {
                    input += step;
                    *at++ = *input;
                }
            }
        }
    }
}

uint32_t tf_linear(const tf_pass *pass, uint32_t place) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    bool back = pass->phase == TF_LINEAR_BACK;
    bool dense = tf_dense(stage);
    uint32_t plane = view->plane;
    uint32_t row = place / plane;
    uint32_t first = place % plane;
    uint32_t last = tf_min(first + 16, plane);
    uint32_t fan_in = tf_fan_in(stage);
    uint32_t channels = (uint32_t)stage->mid.channels / stage->groups;
    uint32_t volume = tf_volume(&stage->in);
    for (uint32_t group = 0; group < stage->groups; group++) {
        float *inputs = (back ? tf_carried(pass) : view->in) + row * volume + group * (volume / stage->groups);
        float *patch = dense ? inputs : pass->work;
        float *z = tf_z(view, row, group * channels);
        const float *weights = pass->weights + stage->tensors[TF_WEIGHT] + group * channels * fan_in;
        if (back) {
            for (uint32_t at = first; at < last; at++) {
                if (!dense) memset(patch, 0, sizeof *patch * fan_in);
                add_rows(patch, fan_in, weights, fan_in, channels, z + at, plane);
                if (!dense) move_patch(stage, at, inputs, patch, true);
            }
            continue;
        }
        for (uint32_t channel = 0; channel < channels; channel++) {
            float bias = tf_entry(pass, TF_BIAS, group * channels + channel);
            for (uint32_t at = first; at < last; at++) z[channel * plane + at] = bias;
        }
        for (uint32_t at = first; at < last; at++) {
            products plan = {.lanes = TF_LANES, .count = fan_in, .gap = fan_in, .stride = 1, .lines = 1};
            if (!dense) move_patch(stage, at, inputs, patch, false);
            for (uint32_t channel = 0; channel < channels; channel += plan.lanes) {
                if (channels - channel < TF_LANES) plan.lanes = 1;
                dots(&plan, patch, weights + channel * fan_in, z + channel * plane + at, plane);
            }
        }
        for (uint32_t channel = 0; stage->scale != 1 && channel < channels; channel++)
            for (uint32_t at = first; at < last; at++) z[channel * plane + at] *= stage->scale;
    }
    return last - first;
}

void tf_linear_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, float *gradient) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    uint32_t fan_in = tf_fan_in(stage);
    uint32_t volume = tf_volume(&stage->in);
    uint32_t area = (uint32_t)down->size * across->size;
    uint32_t group = channel / ((uint32_t)stage->mid.channels / stage->groups);
    uint32_t produced = tf_volume(&stage->mid);
    const float *inputs = view->in + group * (volume / stage->groups);
    const float *z = tf_z(view, 0, channel);
    if (!tf_is_adding(pass)) tf_clear(gradient, lanes * fan_in);
    if (tf_dense(stage)) {
        add_rows(gradient, fan_in, inputs, volume, pass->rows, z, produced);
        return;
    }
    for (uint32_t tap = 0; tap < area; tap++) {
        tf_span y = tf_outputs_of(down, tap / across->size, stage->mid.height, stage->in.height);
        tf_span x = tf_outputs_of(across, tap % across->size, stage->mid.width, stage->in.width);
        /* The plan's lines are the samples, so a one-dimensional signal needs no further loop. */
        products plan = {lanes, x.count, view->plane, across->stride, pass->rows, volume, produced};
        for (uint32_t line = 0; x.count && line < y.count; line++) {
            uint32_t from = (y.at + line * down->stride) * stage->in.width + x.at;
            const float *back = z + (y.from + line) * stage->mid.width + x.from;
            for (uint32_t at = tap; at < fan_in; at += area, from += tf_plane(&stage->in))
                dots(&plan, inputs + from, back, gradient + at, fan_in);
        }
    }
}
#endif

/* The fast kernels for convolutions with one or two channels to a group, which could not fill a tile.
 *
 * Each weight in turn adds its share to a rectangle of one plane.
 */
#include "tf_filter.h"
#include "tf_pass.h"

#if TF_FAST
/* One axis of a rectangle has `count` places, which lie so far apart in `z` and in the input. */
typedef struct {
    uint32_t count, z_step, x_step;
} axis;

/* Adds a rectangle of `from`, times a weight, to one of `to`. With `back`, `from` is `z`. */
TF_ONCE static void add_scaled(float *to, const float *from, float weight, const axis *outer, const axis *inner,
                               bool back) {
    uint32_t to_step = back ? inner->x_step : inner->z_step;
    uint32_t from_step = back ? inner->z_step : inner->x_step;
    uint32_t to_line = back ? outer->x_step : outer->z_step;
    uint32_t from_line = back ? outer->z_step : outer->x_step;
    uint32_t count = inner->count;
    for (uint32_t lines = outer->count; lines--; to += to_line, from += from_line) {
        float *sum = to;
        const float *value = from;
        if (to_step == 1 && from_step == 1) TF_REPEAT(count, *sum++ += weight * *value++);
        else TF_REPEAT(count, (*sum += weight * *value, sum += to_step, value += from_step));
    }
}

/* Returns those of `count` outputs from `first` on for which one tap falls within the input. */
static tf_span reached(const tf_window *window, uint32_t tap, uint32_t first, uint32_t count, int32_t inputs) {
    int32_t start = (int32_t)(first * window->stride + tap * window->dilation) - window->pad;
    tf_span span = tf_inside(start, window->stride, count, inputs);
    span.from += first;
    return span;
}

uint32_t tf_depthwise(const tf_pass *pass, uint32_t row, uint32_t first, uint32_t most) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    bool back = pass->phase == TF_LINEAR_BACK;
    uint32_t width = stage->mid.width;
    uint32_t top = first / width;
    uint32_t left = first % width;
    uint32_t columns = tf_min(most, width - left);
    uint32_t lines = columns == width ? most / width : 1;
    uint32_t area = (uint32_t)down->size * across->size;
    uint32_t reads = (uint32_t)stage->in.channels / stage->groups;
    uint32_t writes = (uint32_t)stage->mid.channels / stage->groups;
    uint32_t plane = tf_plane(&stage->in);
    float *inputs = (back ? tf_carried(pass) : view->in) + row * tf_volume(&stage->in);
    for (uint32_t channel = 0; !back && channel < stage->mid.channels; channel++) {
        float bias = tf_entry(pass, TF_BIAS, channel);
        float *z = tf_z(view, row, channel) + first;
        TF_REPEAT(lines * columns, *z++ = bias);
    }
    for (uint32_t tap = 0; tap < area; tap++) {
        tf_span y = reached(down, tap / across->size, top, lines, stage->in.height);
        tf_span x = reached(across, tap % across->size, left, columns, stage->in.width);
        if (!x.count || !y.count) continue;
        axis axes[2] = {{y.count, width, (uint32_t)down->stride * stage->in.width}, {x.count, 1, across->stride}};
        /* Short lines would cost more in their loops than in their products. */
        bool goes_down = x.count < 8 && y.count > x.count;
        const axis *inner = goes_down ? axes : axes + 1;
        const axis *outer = goes_down ? axes + 1 : axes;
        const float *weight = pass->weights + stage->tensors[TF_WEIGHT] + tap;
        float *z = tf_z(view, row, 0) + y.from * width + x.from;
        for (uint32_t channel = 0; channel < stage->mid.channels; channel++, z += view->plane) {
            float *input = inputs + channel / writes * reads * plane + y.at * stage->in.width + x.at;
            for (uint32_t read = 0; read < reads; read++, input += plane, weight += area)
                add_scaled(back ? input : z, back ? z : input, *weight, outer, inner, back);
        }
    }
    return lines * columns;
}
#endif

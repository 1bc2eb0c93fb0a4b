/* Dense layers and convolutions in the fast kernels, as matrix products. tf_linear.c has the small ones.
 *
 * A convolution slides along its inputs if it can. Otherwise they go through a patch, four positions at a time.
 */
#include "tf_filter.h"
#include "tf_group.h"
#include "tf_pass.h"
#include "tf_product.h"

#if TF_FAST
/* A unit of work has about so many multiplications, unless the fewest positions take more. */
#define UNIT 16384u
#define FEWEST_POSITIONS 16u
#define FEWEST_DEPTHWISE_POSITIONS 128u
/* A group with fewer channels than this goes to tf_depthwise.c. */
#define FEWEST_CHANNELS 3u
/* A filter with so many taps along a line, on too few channels to fill a tile, fills its tiles with taps instead. */
#define LONG_FILTER 8u

/* Returns a side whose vectors are single lines. */
TF_INLINE tf_side flat(const float *at, uint32_t size, uint32_t gap, uint32_t step, uint32_t to_gap,
                       uint32_t from_gap) {
    return (tf_side){at, size, gap, (int32_t)step, 0, 0, to_gap, from_gap};
}

/* Says whether each output is summed from the inputs at its own position, as in a dense layer. */
static bool is_pointwise(const tf_stage *stage) {
    const tf_window *y = stage->filter;
    const tf_window *x = y + 1;
    bool keeps_shape = stage->in.height == stage->mid.height && stage->in.width == stage->mid.width;
    return keeps_shape && (y->size | x->size | y->stride | x->stride) == 1 && !(y->pad | x->pad);
}

/* Takes so many samples through a dense layer. */
static void dense(const tf_group *group, uint32_t rows, bool back) {
    uint32_t inputs = group->stage->in.channels;
    uint32_t outputs = group->stage->mid.channels;
    if (back) {
        tf_side gradients = flat(group->z, rows, outputs, 1, inputs, inputs);
        tf_side weights = flat(group->weights, group->fan_in, 1, group->fan_in, 1, 1);
        tf_multiply(&(tf_product){gradients, weights, group->channels, 1, 1, group->inputs, group->inputs});
        return;
    }
    tf_side samples = flat(group->inputs, rows, inputs, 1, outputs, 0);
    tf_side weights = flat(group->weights, group->channels, group->fan_in, 1, 1, 1);
    tf_multiply(&(tf_product){samples, weights, group->fan_in, 1, 1, group->biases, group->z});
}

/* Goes forward at `count` positions, whose inputs lie abreast, with `step` from one weight's to the next. */
static void forward_abreast(const tf_group *group, uint32_t at, uint32_t count, const float *inputs, uint32_t step) {
    tf_side weights = flat(group->weights, group->channels, group->fan_in, 1, group->plane, 1);
    tf_side positions = flat(inputs, count, 1, step, 1, 0);
    tf_multiply(&(tf_product){weights, positions, group->fan_in, 1, 1, group->biases, group->z + at});
}

/* Goes back likewise. The gradients of the inputs are added to `from`. */
static void back_abreast(const tf_group *group, uint32_t at, uint32_t count, const float *from, float *to,
                         uint32_t step) {
    tf_side weights = flat(group->weights, group->fan_in, 1, group->fan_in, step, step);
    tf_side positions = flat(group->z + at, count, 1, group->plane, 1, 1);
    tf_multiply(&(tf_product){weights, positions, group->channels, 1, 1, from, to});
}

/* Takes the positions from `at` up to `end` through a convolution. */
static void convolve(const tf_group *group, uint32_t at, uint32_t end, bool back) {
    const tf_stage *stage = group->stage;
    if (is_pointwise(stage)) {
        if (back) back_abreast(group, at, end - at, group->inputs + at, group->inputs + at, group->plane);
        else forward_abreast(group, at, end - at, group->inputs + at, group->plane);
        return;
    }
    if (tf_slides(group, back)) {
        tf_slide(group, at, end, back);
        return;
    }
    for (; at < end; at += TF_LANES) {
        uint32_t count = tf_min(end - at, TF_LANES);
        if (back) {
            back_abreast(group, at, count, NULL, group->scratch, TF_LANES);
            tf_patch_scatter(group, at);
        } else {
            tf_patch_gather(group, at);
            forward_abreast(group, at, count, group->scratch, TF_LANES);
        }
    }
}

/* Takes `count` places through each group in turn: samples of a dense layer, or else positions of one sample. */
static void run_groups(const tf_pass *pass, uint32_t row, uint32_t first, uint32_t count) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    bool back = pass->phase == TF_LINEAR_BACK;
    uint32_t volume = tf_volume(&stage->in);
    tf_group group = {
        .stage = stage,
        .weights = pass->weights + stage->tensors[TF_WEIGHT],
        .biases = tf_has(stage, TF_BIAS) ? pass->weights + stage->tensors[TF_BIAS] : NULL,
        .inputs = (back ? tf_carried(pass) : view->in) + row * volume,
        .z = tf_z(view, row, 0),
        .scratch = pass->work,
        .room = pass->shape.scratch,
        .channels = (uint32_t)stage->mid.channels / stage->groups,
        .fan_in = tf_fan_in(stage),
        .plane = view->plane,
    };
    for (uint32_t left = stage->groups; left; left--) {
        if (tf_dense(stage)) dense(&group, count, back);
        else convolve(&group, first, first + count, back);
        group.weights += group.channels * group.fan_in;
        if (group.biases) group.biases += group.channels;
        group.inputs += volume / stage->groups;
        group.z += group.channels * group.plane;
    }
}

uint32_t tf_linear(const tf_pass *pass, uint32_t place) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    uint32_t row = place / view->plane;
    uint32_t first = place % view->plane;
    uint32_t count = UNIT / (stage->mid.channels * tf_fan_in(stage)) & ~3u;
    bool is_dense = tf_dense(stage);
    if (!is_dense && stage->mid.channels < FEWEST_CHANNELS * stage->groups) {
        count = tf_depthwise(pass, row, first, tf_min(tf_max(count, FEWEST_DEPTHWISE_POSITIONS), view->plane - first));
    } else {
        if (is_dense) count = tf_min(tf_max(count, TF_LANES), pass->rows - row);
        else count = tf_min(tf_max(count, FEWEST_POSITIONS), view->plane - first);
        run_groups(pass, row, first, count);
    }
    if (pass->phase == TF_LINEAR && stage->scale != 1) {
        tf_runs made = {tf_z(view, row, 0) + first, count, stage->mid.channels, view->plane};
        if (is_dense) made = (tf_runs){made.at, count * made.count, 1, 0};
        tf_runs_rescale(&made, 0, stage->scale);
    }
    return count;
}

/* Returns the batch's inputs to the group that has this channel. */
static const float *inputs_of(const tf_view *view, uint32_t channel) {
    const tf_stage *stage = view->stage;
    uint32_t group = channel / ((uint32_t)stage->mid.channels / stage->groups);
    return view->in + group * (tf_volume(&stage->in) / stage->groups);
}

void tf_dense_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, uint32_t first, uint32_t count,
                       float *gradient) {
    const tf_view *view = &pass->view;
    tf_side z = flat(view->z + channel, lanes, 1, view->stage->mid.channels, count, count);
    tf_side inputs = flat(inputs_of(view, channel) + first, count, 1, view->stage->in.channels, 1, 1);
    tf_multiply(&(tf_product){z, inputs, pass->rows, 1, 1, tf_is_adding(pass) ? gradient : NULL, gradient});
}

/* Adds the products of `z` with the inputs `x` over a rectangle of outputs. */
static void add_rectangle(const tf_pass *pass, const tf_side *z, const tf_side *x, tf_span lines, tf_span columns,
                          float *gradient) {
    const tf_stage *stage = pass->view.stage;
    if (!lines.count || !columns.count) return;
    tf_product product = {*z, *x, columns.count, lines.count, pass->rows, gradient, gradient};
    product.a.at += lines.from * stage->mid.width + columns.from;
    product.b.at += lines.at * stage->in.width + columns.at;
    if (columns.count == stage->mid.width && (int32_t)columns.count * x->step == x->line) { /* The lines join up. */
        product.count *= product.lines;
        product.lines = 1;
    }
    tf_multiply(&product);
}

/* Returns the outputs along a line for which all of a long filter's taps fall within the input, or else none. */
static tf_span middle_of(const tf_stage *stage) {
    const tf_window *across = stage->filter + 1;
    bool is_long = across->size >= LONG_FILTER && across->dilation == 1 && across->size <= stage->in.width;
    if (!is_long || stage->in.channels >= FEWEST_CHANNELS * stage->groups) return (tf_span){0, 0, 0};
    return tf_outputs_of(across, 0, stage->mid.width, stage->in.width - across->size + 1);
}

/* A convolution takes a product for each tap, of some channels of `z` with all the group's input channels. */
void tf_linear_gradient(const tf_pass *pass, uint32_t channel, uint32_t lanes, float *gradient) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    uint32_t fan_in = tf_fan_in(stage);
    if (tf_dense(stage)) {
        tf_dense_gradient(pass, channel, lanes, 0, fan_in, gradient);
        return;
    }
    uint32_t taps = across->size;
    uint32_t area = down->size * taps;
    int32_t line = down->stride * stage->in.width;
    int32_t read = (int32_t)tf_volume(&stage->in);
    int32_t written = (int32_t)tf_volume(&stage->mid);
    tf_side z = {tf_z(view, 0, channel), lanes, view->plane, 1, stage->mid.width, written, fan_in, fan_in};
    tf_side x = {inputs_of(view, channel), fan_in / area, tf_plane(&stage->in), across->stride, line, read, area, area};
    tf_span middle = middle_of(stage);
    if (!tf_is_adding(pass)) tf_clear(gradient, lanes * fan_in);
    for (uint32_t y = 0; y < down->size; y++, gradient += taps) {
        tf_span lines = tf_outputs_of(down, y, stage->mid.height, stage->in.height);
        for (uint32_t i = 0; middle.count && i < x.size; i++) {
            tf_side under_taps = {x.at + i * x.gap, taps, 1, x.step, line, read, 1, 1};
            add_rectangle(pass, &z, &under_taps, lines, middle, gradient + i * area);
        }
        for (uint32_t tap = 0; tap < taps; tap++) {
            tf_span columns = tf_outputs_of(across, tap, stage->mid.width, stage->in.width);
            if (middle.count) { /* Only the outputs before the middle and after it are left. */
                uint32_t before = middle.from - columns.from;
                uint32_t done = before + middle.count;
                add_rectangle(pass, &z, &x, lines, (tf_span){columns.from, before, columns.at}, gradient + tap);
                columns = (tf_span){columns.from + done, columns.count - done, columns.at + done * across->stride};
            }
            add_rectangle(pass, &z, &x, lines, columns, gradient + tap);
        }
    }
}

/* Takes the dot products of `count` samples from `row` on with `others` from `other` on. Each has `size` values. */
static void compare(const float *values, uint32_t size, uint32_t row, uint32_t count, uint32_t other, uint32_t others,
                    float *dots) {
    tf_side a = flat(values + row * size, count, size, 1, others, 0);
    tf_side b = flat(values + other * size, others, size, 1, 1, 0);
    tf_multiply(&(tf_product){a, b, size, 1, 1, NULL, dots});
}

/* The gradient is a sum over samples of outer products of `z` and the input. So its squared norm is the sum, over all
 * pairs of samples, of their inputs' dot product times that of their `z`. Each pair is taken in one order, twice.
 */
float tf_dense_squares(const tf_pass *pass, uint32_t row, uint32_t count) {
    const tf_view *view = &pass->view;
    float squares = 0;
    for (uint32_t other = row, others = count; others; other += others, others = tf_min(TF_LANES, pass->rows - other)) {
        float of_inputs[TF_LANES * TF_LANES], of_z[TF_LANES * TF_LANES];
        compare(view->in, view->stage->in.channels, row, count, other, others, of_inputs);
        compare(view->z, view->stage->mid.channels, row, count, other, others, of_z);
        squares += (other == row ? 1.0f : 2.0f) * tf_dot(of_inputs, of_z, count * others);
    }
    return squares;
}
#endif

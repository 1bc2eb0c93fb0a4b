/* The fast kernels for a filter whose taps along a line are neighbours. A product then reads its inputs where they lie.
 *
 * With no stride, the backward pass is such a convolution too: over `z`, with the filter turned around. At the ends of
 * a line, the window under four positions is copied to scratch, with zeros for the padding.
 */
#include "tf_filter.h"
#include "tf_group.h"
#include "tf_product.h"

#if TF_FAST
/* With a stride and so many channels for each tap along a line, a patch costs less than short lines would. */
#define CHANNELS_TO_A_TAP 5u

/* A slide takes one group's planes through the filter, in either direction. */
typedef struct {
    const tf_window *filter;
    /* The planes that are read have the shape `read`, and those that are written the shape `written`. */
    const float *source;
    float *target;
    tf_dims read, written;
    int32_t pad_above, pad_left;
    /* This has the weights of each written channel, from the line that lies on top. */
    tf_side weights;
    /* These are the biases going forward, or NULL. The backward pass adds to its target instead. */
    const float *biases;
    bool back;
} slide;

/* Returns the inputs along a line that four positions read. */
static uint32_t window_of(const tf_window *across) { return (TF_LANES - 1u) * across->stride + across->size; }

bool tf_slides(const tf_group *group, bool back) {
    const tf_window *down = group->stage->filter;
    const tf_window *across = down + 1;
    if (across->dilation > 1 || across->size < 2 || group->stage->mid.width < TF_LANES) return false;
    if (back) return down->stride == 1 && across->stride == 1;
    if (across->stride == 1) return true;
    return across->stride <= across->size && group->channels < CHANNELS_TO_A_TAP * across->size;
}

/* Computes `count` results from `at` on, from so many `lines` of so many `channels` of the source. */
static void multiply(const slide *self, const float *weights, tf_side *source, uint32_t lines, uint32_t channels,
                     uint32_t at, bool adds) {
    float *to = self->target + at;
    tf_product product = {self->weights, *source, self->filter[1].size, lines, channels, adds ? to : self->biases, to};
    product.a.at = weights;
    product.a.from_gap = adds ? product.a.to_gap : 1;
    product.b.from_gap = adds ? 1 : 0;
    if (self->back) { /* Along a line it is the source that is turned around, since rising loads cost less. */
        product.b.at += product.count - 1;
        product.b.step = -1;
    }
    tf_multiply(&product);
}

/* Copies a window of `size` floats from each of so many lines. Only the span `inside` lies within them. */
static void copy_windows(float *to, uint32_t to_gap, const float *from, uint32_t from_gap, uint32_t lines,
                         uint32_t size, tf_span inside) {
    for (uint32_t place = 0; place < size; place++) {
        volatile float *copy = to + place;
        const float *value = from + (place - inside.from < inside.count ? inside.at + place - inside.from : 0);
        if (place - inside.from < inside.count) TF_REPEAT(lines, (*copy = *value, copy += to_gap, value += from_gap));
        else TF_REPEAT(lines, (*copy = 0, copy += to_gap));
    }
}

/* Does up to `most` positions of one line from `at` on, and returns how many. */
static uint32_t slide_along(const slide *self, const tf_group *group, uint32_t at, uint32_t most) {
    const tf_window *down = self->filter;
    const tf_window *across = down + 1;
    uint32_t width = self->read.width;
    uint32_t plane = tf_plane(&self->read);
    uint32_t column = at % self->written.width;
    int32_t top = (int32_t)(at / self->written.width * down->stride) - self->pad_above;
    int32_t left = (int32_t)(column * across->stride) - self->pad_left;
    int32_t spare = (int32_t)width - left - across->size;
    tf_span lines = tf_inside(top, down->dilation, down->size, self->read.height);
    uint32_t count = tf_min(most, self->written.width - column);
    /* A filter that lies wholly on the padding is given one line of zeros. */
    bool is_outside = !lines.count;
    if (is_outside) lines = (tf_span){0, 1, 0};
    const float *weights = self->weights.at + (int32_t)lines.from * self->weights.line;
    const float *first = self->source + lines.at * width;
    int32_t line = down->dilation * (int32_t)width;

    uint32_t within = is_outside || left < 0 || spare < 0 ? 0 : (uint32_t)spare / across->stride + 1;
    if (within >= tf_min(count, TF_LANES)) {
        if (count > within) count = within - within % TF_LANES;
        tf_side source = {first + left, count, across->stride, 1, line, (int32_t)plane, 1, 0};
        multiply(self, weights, &source, lines.count, self->read.channels, at, self->back);
        return count;
    }
    count = tf_min(count, TF_LANES);
    uint32_t size = window_of(across);
    uint32_t each = lines.count * size;
    tf_span inside = tf_inside(left, 1, is_outside ? 0 : size, (int32_t)width);
    tf_side source = {group->scratch, count, across->stride, 1, (int32_t)size, (int32_t)each, 1, 0};
    /* Going back, scratch may not hold all the channels at once. */
    for (uint32_t done = 0, channels; done < self->read.channels; done += channels) {
        channels = tf_min(self->read.channels - done, group->room / each);
        for (uint32_t y = 0; y < lines.count; y++) {
            const float *from = first + done * plane + y * (uint32_t)line;
            copy_windows(group->scratch + y * size, each, from, plane, channels, size, inside);
        }
        multiply(self, weights + done * (uint32_t)self->weights.block, &source, lines.count, channels, at, self->back);
    }
    return count;
}

void tf_slide(const tf_group *group, uint32_t at, uint32_t end, bool back) {
    const tf_stage *stage = group->stage;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    int32_t taps = across->size;
    int32_t area = down->size * taps;
    tf_dims in = {(uint16_t)(group->fan_in / (uint32_t)area), stage->in.height, stage->in.width};
    tf_dims mid = {(uint16_t)group->channels, stage->mid.height, stage->mid.width};
    slide self;
    if (back) {
        const float *last_line = group->weights + area - taps;
        tf_side weights = {last_line, in.channels, (uint32_t)area, 1, -taps, (int32_t)group->fan_in, tf_plane(&in), 0};
        int32_t pad_above = (down->size - 1) * down->dilation - down->pad;
        self = (slide){down, group->z, group->inputs, mid, in, pad_above, taps - 1 - across->pad, weights, NULL, true};
        /* Units of work count positions of `z`, and the last takes any further ones that the input has. */
        if (end == group->plane || end > tf_plane(&in)) end = tf_plane(&in);
    } else {
        tf_side weights = {group->weights, mid.channels, group->fan_in, 1, taps, area, group->plane, 0};
        self = (slide){down, group->inputs, group->z, in, mid, down->pad, across->pad, weights, group->biases, false};
    }
    while (at < end) at += slide_along(&self, group, at, end - at);
}
#endif

/* A patch serves any filter. It holds a group's inputs under the filter at four positions, abreast: four floats for
 * each weight of a channel. It has zeros where the filter is on the padding.
 */
#include "tf_group.h"

#if TF_FAST
/* A cursor goes through the channels of one input. On the padding it stays at a spare float. */
typedef struct {
    float *at;
    uint32_t step;
} cursor;

/* A corner is the input under the filter's first tap. One before the first wraps around, and so is beyond the last. */
typedef struct {
    uint32_t line, column;
} corner;

/* Moves one tap's values of all the channels, with four cursors. */
TF_INLINE void move_tap(cursor *four, float *patch, uint32_t gap, uint32_t channels, bool back) {
    cursor a = four[0], b = four[1], c = four[2], d = four[3];
    do {
        if (back) {
            *a.at += patch[0];
            *b.at += patch[1];
            *c.at += patch[2];
            *d.at += patch[3];
        } else {
            patch[0] = *a.at;
            patch[1] = *b.at;
            patch[2] = *c.at;
            patch[3] = *d.at;
        }
        a.at += a.step;
        b.at += b.step;
        c.at += c.step;
        d.at += d.step;
        patch += gap;
    } while (--channels);
}

/* Copies the inputs into the patch, or with `back` adds the patch to them. */
TF_INLINE void move(const tf_group *group, uint32_t position, bool back) {
    const tf_stage *stage = group->stage;
    float *inputs = group->inputs;
    float *patch = group->scratch;
    const tf_window *down = stage->filter;
    const tf_window *across = down + 1;
    uint32_t width = stage->in.width;
    uint32_t plane = tf_plane(&stage->in);
    uint32_t gap = TF_LANES * (uint32_t)down->size * across->size;
    uint32_t channels = (uint32_t)stage->in.channels / stage->groups;
    float spare = 0;
    corner corners[TF_LANES];
    for (uint32_t i = 0; i < TF_LANES; i++, position++) {
        corners[i].line = position / stage->mid.width * down->stride - down->pad;
        corners[i].column = position % stage->mid.width * across->stride - across->pad;
        if (position >= tf_plane(&stage->mid)) corners[i].line = stage->in.height;
    }
    for (uint32_t y = 0; y < down->size; y++) {
        /* A line on the padding starts beyond the last column, so that all its taps miss. */
        uint32_t starts[TF_LANES], columns[TF_LANES];
#define ENTER_LINE(i)                                                      \
    starts[i] = corners[i].line + y * down->dilation;                      \
    columns[i] = starts[i] < stage->in.height ? corners[i].column : width; \
    starts[i] *= width
        ENTER_LINE(0);
        ENTER_LINE(1);
        ENTER_LINE(2);
        ENTER_LINE(3);
        for (uint32_t x = 0; x < (uint32_t)across->size * across->dilation; x += across->dilation, patch += TF_LANES) {
#define CURSOR(i) \
    (columns[i] + x < width ? (cursor){inputs + (starts[i] + columns[i] + x), plane} : (cursor){&spare, 0})
            cursor four[TF_LANES] = {CURSOR(0), CURSOR(1), CURSOR(2), CURSOR(3)};
            move_tap(four, patch, gap, channels, back);
        }
    }
}

void tf_patch_gather(const tf_group *group, uint32_t position) { move(group, position, false); }
void tf_patch_scatter(const tf_group *group, uint32_t position) { move(group, position, true); }
#endif

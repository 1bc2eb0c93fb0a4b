/* A fixed spectral front end, which turns one scaled sample into the features that the first stage takes.
 *
 * It cuts the sample's signals into frames, and takes each frame's power spectrum. Steps run on the sample before that,
 * on each spectrum, and last on all the features. Nothing in it learns, so it has no backward pass.
 */
#ifndef TF_FRONT_END_H
#define TF_FRONT_END_H

#include "tf_basics.h"

/* This is a front end's header. Its window follows, and then its steps. */
struct tf_front_end {
    /* The size of all three, in words of 4 bytes. */
    uint32_t words;
    /* The first signal starts at `first` in the sample, and each further one `pitch` later. */
    uint32_t first, pitch;
    /* Where the first frame starts in a signal. Beyond its ends, a signal is zero or is reflected. */
    int32_t start;
    uint16_t signals, length;
    uint16_t frames, hop;
    /* A frame has `size` values, and those after the window's `taps` are zero. With no taps there is no window. */
    uint16_t size, taps;
    uint8_t sample_steps, frame_steps, feature_steps;
    uint8_t flags;
};

/* With TF_AVERAGES, the features are the mean of each signal's frames. */
enum { TF_REFLECTS = 1, TF_AVERAGES = 2 };

/* Checks the front end that follows `shape->bytes` of a table of `size` bytes, and adds its sizes to the shape. */
bool tf_front_end_open(tf_shape *shape, const void *table, uint32_t size);
/* Returns the units of work that one sample takes. Each is a frame, or a step on the whole sample. */
uint32_t tf_front_end_units(const tf_shape *shape);
/* Does one unit, and returns about how many multiplications it took. The sample lies at the start of `scratch`. */
uint32_t tf_front_end_work(const tf_shape *shape, uint32_t unit, float *scratch, float *features);

#endif

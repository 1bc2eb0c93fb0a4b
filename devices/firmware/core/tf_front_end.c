/* A front end works in the pass's scratch, which no stage needs while a batch is being read:
 *
 *     sample | spectrum | spare
 *
 * sdk/tierfed/submodels/front_end.py counts the same.
 */
#include "tf_front_end.h"

#include "tf_fft.h"
#include "tf_steps.h"
#include "tf_table.h"

#define FARTHEST_START (1 << 20)
#define LAST_FRAME_START (1u << 30)

static const float *window_of(const tf_front_end *front) { return (const float *)(front + 1); }

static const tf_front_step *step_at(const tf_front_end *front, uint32_t index) {
    const tf_front_step *step = (const tf_front_step *)(window_of(front) + front->taps);
    while (index--) step = tf_next_step(step);
    return step;
}

static uint32_t count_frames(const tf_front_end *front) { return (uint32_t)front->signals * front->frames; }

/* Returns how many spectra the features hold. */
static uint32_t count_spectra(const tf_front_end *front) {
    return front->flags & TF_AVERAGES ? front->signals : count_frames(front);
}

static bool is_valid_header(const tf_front_end *front, uint32_t values) {
    if (!front->signals || !front->length || !front->frames || !front->size || front->taps > front->size) return false;
    if (front->start < -FARTHEST_START || front->start > FARTHEST_START) return false;
    if ((uint32_t)front->frames * front->hop > LAST_FRAME_START || count_frames(front) > TF_MOST_FLOATS) return false;
    if (front->flags > (TF_REFLECTS | TF_AVERAGES) || front->words < sizeof *front / 4 + front->taps) return false;
    return front->first + (uint64_t)front->pitch * (front->signals - 1u) + front->length <= values;
}

/* A walk goes through the steps of a front end that has yet to be trusted. */
typedef struct {
    const tf_front_step *step;
    /* The words that the front end has from `step` on, and the most spare floats that a step has needed. */
    uint32_t words, spare;
} walk;

/* Checks the next `count` steps, and returns the size that they leave of `size` values, or 0 if one is not valid.
 * Only steps on a frame may change the size, within the spectrum's `room`. For the others that is 0.
 */
static uint32_t check_steps(walk *self, uint32_t count, uint32_t size, uint32_t room) {
    tf_operands operands = {.size = size};
    for (; count--; self->step = tf_next_step(self->step)) {
        const tf_front_step *step = self->step;
        if (self->words < sizeof *step / 4 || self->words - sizeof *step / 4 < step->words) return 0;
        self->words -= (uint32_t)(sizeof *step / 4) + step->words;
        if (!tf_check_step(step, &operands) || (step->kind >= TF_KEEP && step->count > room)) return 0;
        if (tf_takes_statistics(step) || step->kind == TF_FILTERS) self->spare = tf_max(self->spare, step->count);
    }
    return operands.size;
}

bool tf_front_end_open(tf_shape *shape, const void *table, uint32_t size) {
    const tf_front_end *front = (const tf_front_end *)((const uint32_t *)table + shape->bytes / 4);
    uint32_t words = (size - shape->bytes) / 4;
    if (words < sizeof *front / 4 || front->words > words || !is_valid_header(front, shape->values)) return false;
    tf_fft fft;
    tf_fft_plan(&fft, front->size);
    walk steps = {step_at(front, 0), front->words - (uint32_t)(sizeof *front / 4) - front->taps, tf_fft_scratch(&fft)};
    if (tf_fft_radix(&fft) > TF_LARGEST_RADIX || !check_steps(&steps, front->sample_steps, shape->values, 0))
        return false;
    uint32_t bins = check_steps(&steps, front->frame_steps, front->size / 2u + 1, tf_fft_array(&fft));
    if (!bins || count_spectra(front) > TF_MOST_FLOATS / bins) return false;
    shape->front_end = front;
    shape->features = count_spectra(front) * bins;
    shape->bytes += 4 * front->words;
    if (!check_steps(&steps, front->feature_steps, shape->features, 0)) return false;
    shape->scratch = shape->values + tf_fft_array(&fft) + steps.spare;
    return true;
}

/* Returns a signal's value at any time, even beyond its ends. */
static float value_at(const tf_front_end *front, const float *signal, int32_t time) {
    int32_t last = front->length - 1;
    if (front->flags & TF_REFLECTS) {
        if (time < 0) time = -time;
        else if (time > last) time = 2 * last - time;
    }
    return time >= 0 && time <= last ? signal[time] : 0;
}

/* Leaves one frame's power spectrum in `spectrum->values`. Frames count through all the signals. */
static void transform(const tf_front_end *front, const tf_fft *fft, const float *sample, uint32_t frame,
                      const tf_operands *spectrum) {
    const float *signal = sample + front->first + frame / front->frames * front->pitch;
    int32_t start = front->start + (int32_t)(frame % front->frames * front->hop);
    memset(spectrum->values, 0, sizeof(float) * tf_fft_array(fft));
    for (uint32_t i = 0; i < (front->taps ? front->taps : front->size); i++) {
        float value = value_at(front, signal, start + (int32_t)i);
        spectrum->values[tf_fft_place(fft, i)] = front->taps ? value * window_of(front)[i] : value;
    }
    tf_fft_power(fft, spectrum->values, spectrum->spare);
}

/* Puts a finished frame among the features, or adds it to its signal's mean. */
static void keep(const tf_front_end *front, uint32_t frame, const tf_operands *spectrum, float *features) {
    uint32_t averaged = front->flags & TF_AVERAGES ? front->frames : 1;
    float *out = features + frame / averaged * spectrum->size;
    if (frame % averaged == 0) memset(out, 0, sizeof *out * spectrum->size);
    for (uint32_t i = 0; i < spectrum->size; i++) out[i] += spectrum->values[i] / (float)averaged;
}

/* Runs one step on a whole array, and returns about how many multiplications that took. The steps before it say how
 * many statistics there are.
 */
static uint32_t run_alone(const tf_front_end *front, uint32_t index, tf_operands operands) {
    const tf_front_step *step = step_at(front, 0);
    for (; index--; step = tf_next_step(step))
        if (tf_takes_statistics(step)) operands.statistics = step->count;
    tf_run_step(step, &operands);
    return 8 * operands.size;
}

uint32_t tf_front_end_units(const tf_shape *shape) {
    const tf_front_end *front = shape->front_end;
    return front->sample_steps + count_frames(front) + front->feature_steps;
}

uint32_t tf_front_end_work(const tf_shape *shape, uint32_t unit, float *scratch, float *features) {
    const tf_front_end *front = shape->front_end;
    tf_fft fft;
    tf_fft_plan(&fft, front->size);
    float *spare = scratch + shape->values + tf_fft_array(&fft);
    if (unit < front->sample_steps) return run_alone(front, unit, (tf_operands){scratch, spare, shape->values, 0});
    uint32_t frame = unit - front->sample_steps;
    if (frame >= count_frames(front)) {
        uint32_t index = unit - count_frames(front) + front->frame_steps;
        return run_alone(front, index, (tf_operands){features, spare, shape->features, 0});
    }
    tf_operands spectrum = {scratch + shape->values, spare, front->size / 2u + 1, 0};
    transform(front, &fft, scratch, frame, &spectrum);
    const tf_front_step *step = step_at(front, front->sample_steps);
    for (uint32_t left = front->frame_steps; left--; step = tf_next_step(step)) tf_run_step(step, &spectrum);
    keep(front, frame, &spectrum, features);
    return fft.size * (8 + 2 * fft.factors + tf_fft_radix(&fft));
}

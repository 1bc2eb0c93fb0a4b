/* Which samples are trained on, and which are held out to score models.
 *
 * Neighbouring samples are alike, and overlapping windows even share readings. So whole stretches are held out, with a
 * margin on both sides that is not used. A sample's index decides, so it keeps its side as others come and go.
 */
#include "tf_holdout.h"

#define LEAST_MARGIN 2
#define LEAST_STRETCH 8
/* A short first stretch gives a device with few samples something to score. */
#define FIRST_STRETCH_AT 2
#define FIRST_STRETCH 2
#define LONGEST_PERIOD 1e9f

static bool has_tail_at(const tf_overlap *overlap, const float *x, uint32_t at) {
    return !memcmp(x + at, overlap->tail, sizeof overlap->tail);
}

/* The last values of a window come again in every later window that overlaps it, each time one stride earlier. */
void tf_watch_overlap(tf_client *client, const float *x) {
    tf_overlap *overlap = &client->training.survey.in_turn.overlap;
    if (client->training.pass.shape.values < TF_TAIL) return;
    uint32_t last = client->training.pass.shape.values - TF_TAIL;
    if (!overlap->reach) {
        uint32_t found = 0;
        while (found < overlap->at && !has_tail_at(overlap, x, found)) found++;
        overlap->stride = overlap->at - found;
    }
    if (overlap->stride && overlap->stride <= overlap->at && has_tail_at(overlap, x, overlap->at - overlap->stride)) {
        overlap->at -= overlap->stride;
        overlap->reach++;
        /* Coarse readings can match by chance, so a reach counts only when two searches in a row find it. */
        client->reach = tf_max(client->reach, tf_min(overlap->reach, overlap->last_reach));
    } else {
        memcpy(overlap->tail, x + last, sizeof overlap->tail);
        overlap->at = last;
        overlap->last_reach = overlap->reach;
        overlap->reach = 0;
    }
}

/* Returns the side of a sample near a held-out stretch. `place` counts from the start of the margin before it. */
static int side_at(uint32_t place, uint32_t margin, uint32_t stretch) {
    if (place >= stretch + 2 * margin) return TF_TRAINED_ON;
    return place >= margin && place < margin + stretch ? TF_HELD_OUT : TF_UNUSED;
}

int tf_side_of(const tf_client *client, uint32_t index) {
    if (!(client->task.holdout > 0)) return TF_TRAINED_ON;
    uint32_t samples = client->training.samples;
    uint32_t margin = tf_max(tf_max(client->task.overlap, client->reach), LEAST_MARGIN);
    /* The margins would take most of so few samples. Without them, overlapping windows cannot be held out. */
    if (samples / 4 < margin) {
        bool overlaps = client->task.overlap || margin > LEAST_MARGIN;
        return overlaps ? TF_TRAINED_ON : side_at(index - FIRST_STRETCH_AT, 0, FIRST_STRETCH);
    }
    uint32_t stretch = tf_max(2 * margin, LEAST_STRETCH);
    float wanted_period = (float)stretch / client->task.holdout;
    uint32_t period = (uint32_t)(wanted_period < LONGEST_PERIOD ? wanted_period : LONGEST_PERIOD);
    /* At a share of a half, the margins could take all that is left. */
    period = tf_max(period, stretch + 3 * margin);
    /* With this start, the share that is held out is as often above the task's as below it. */
    uint32_t start = period - period / 4;
    int side = index < start ? TF_TRAINED_ON : side_at((index - start) % period, margin, stretch);
    if (side != TF_TRAINED_ON) return side;

    /* In a ring, the first sample follows the last, so this margin may wrap around. */
    return side_at((index + samples + margin - FIRST_STRETCH_AT) % samples, margin, FIRST_STRETCH);
}

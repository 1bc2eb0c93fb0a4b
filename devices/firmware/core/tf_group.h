/* The ways in which the fast kernels take one sample through one group of a convolution. */
#ifndef TF_GROUP_H
#define TF_GROUP_H

#include "tf_table.h"
#include "tf_vectors.h"

/* These are one group's arrays. A layer with no groups is one. */
typedef struct {
    const tf_stage *stage;
    /* `biases` is NULL if there are none. */
    const float *weights, *biases;
    /* In the backward pass, `inputs` and `z` are gradients. */
    float *inputs, *z;
    /* Scratch has `room` floats, which is at least four for each weight of a channel. */
    float *scratch;
    uint32_t room;
    /* `z` has so many channels of a `plane` each, and each channel has `fan_in` weights. */
    uint32_t channels, plane, fan_in;
} tf_group;

/* tf_sliding.c: Says whether tf_slide suits the group. */
bool tf_slides(const tf_group *group, bool back);
/* Goes forward or back at the positions from `at` up to `end`. */
void tf_slide(const tf_group *group, uint32_t at, uint32_t end, bool back);

/* tf_patch.c: Fills scratch with the patch of four positions. Any that lie beyond the plane's end come to nothing. */
void tf_patch_gather(const tf_group *group, uint32_t position);
/* Adds a patch of gradients to the inputs from which it would be gathered. */
void tf_patch_scatter(const tf_group *group, uint32_t position);

#endif

/* The matrix product to which the fast kernels reduce dense layers and convolutions. */
#ifndef TF_PRODUCT_H
#define TF_PRODUCT_H

#include "tf_basics.h"

/* A side of a product is a set of `size` vectors, which start `gap` floats apart.
 *
 * A vector is made of blocks of lines of values. From one to the next, values lie `step` apart, lines `line` apart and
 * blocks `block` apart. So the inputs under a filter are a vector, with no need to copy them.
 */
typedef struct {
    const float *at;
    uint32_t size, gap;
    int32_t step, line, block;
    /* The results of neighbouring vectors lie so far apart, and so do the values that those start from. */
    uint32_t to_gap, from_gap;
} tf_side;

/* A product takes the dot product of each vector of one side with each of the other. */
typedef struct {
    tf_side a, b;
    /* A vector has `blocks` of `lines` of `count` values. None of these is zero. */
    uint32_t count, lines, blocks;
    /* Each result is added to a value of `from`, which may be `to` itself, or NULL for zeros. */
    const float *from;
    float *to;
} tf_product;

/* Computes a product, whose description it may rearrange. Each sum runs in the order of its vectors, so a result does
 * not depend on the sides' sizes.
 */
void tf_multiply(tf_product *product);

#endif

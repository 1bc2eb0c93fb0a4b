/* Double precision, for the few results that must equal the gateway's to the bit.
 *
 * A compiler's own routines are tuned for speed, and would take a further 1.3 KB of flash on a Cortex-M4.
 */
#ifndef TF_WIDE_H
#define TF_WIDE_H

#include "tf_basics.h"

/* A tf_wide has the bits of an IEEE 754 double, and is rounded as one. It is zero or normal: never infinite or NaN. */
#define TF_WIDE_ONE 0x3ff0000000000000u

/* Returns `digits` times two to the power of `exponent`. */
tf_wide tf_wide_from(int64_t digits, int exponent);
tf_wide tf_wide_from_whole(uint32_t whole);
/* Returns a finite float's magnitude, times a whole number. */
tf_wide tf_wide_from_magnitude(float value, uint32_t times);

tf_wide tf_wide_add(tf_wide a, tf_wide b);
tf_wide tf_wide_subtract(tf_wide a, tf_wide b);
tf_wide tf_wide_multiply(tf_wide a, tf_wide b);
/* Divides `a` by `b`, which must be above zero. */
tf_wide tf_wide_divide(tf_wide a, tf_wide b);

/* Rounds to a float. What is too small for a normal one becomes zero, and what is too large becomes infinite. */
float tf_wide_to_float(tf_wide value);
/* Rounds down a value that is at least 0, and below 2^32. */
uint32_t tf_wide_floor(tf_wide value);

#endif

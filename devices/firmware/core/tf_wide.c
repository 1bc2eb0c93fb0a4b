#include "tf_wide.h"

#define SIGN ((uint64_t)1 << 63)
#define LEADING_ONE ((uint64_t)1 << 52)
/* Bits that are kept below a number's last place. The lowest is sticky: it is set if any bit below it would be. */
#define GUARD_BITS 8
/* A number is its digits, with their guard bits, times two to the power of its biased exponent less this. */
#define BIAS (1023 + 52 + GUARD_BITS)

static int biased_exponent(tf_wide value) { return (int)(value >> 52 & 0x7ff); }

static int64_t digits_of(tf_wide value) {
    if (!biased_exponent(value)) return 0;
    int64_t digits = (int64_t)((value % LEADING_ONE + LEADING_ONE) << GUARD_BITS);
    return value & SIGN ? -digits : digits;
}

/* Halves a number's digits. The lowest bit stays set if it was. */
static int64_t halved(int64_t digits) { return digits >> 1 | (digits & 1); }

tf_wide tf_wide_from(int64_t digits, int exponent) {
    if (!digits) return 0;
    uint64_t magnitude = (uint64_t)(digits < 0 ? -digits : digits);
    for (; !(magnitude >> 62); exponent--) magnitude <<= 1;
    /* Ten bits go, and a half rounds to the even side. The leading one then adds 1 to the exponent. */
    magnitude = (magnitude + 0x1ff + (magnitude >> 10 & 1)) >> 10;
    return ((uint64_t)digits & SIGN) + ((uint64_t)(exponent + 62 + 1023 - 1) << 52) + magnitude;
}

tf_wide tf_wide_from_whole(uint32_t whole) { return tf_wide_from(whole, 0); }

tf_wide tf_wide_from_magnitude(float value, uint32_t times) {
    uint32_t exponent = tf_max(tf_magnitude(value) >> 23, 1);
    uint32_t digits = tf_magnitude(value) - ((exponent - 1) << 23);
    return tf_wide_from((int64_t)digits * times, (int)exponent - 127 - 23);
}

tf_wide tf_wide_add(tf_wide a, tf_wide b) {
    if (biased_exponent(a) > biased_exponent(b)) return tf_wide_add(b, a);
    int64_t smaller = digits_of(a);
    for (int gap = biased_exponent(b) - biased_exponent(a); gap && smaller; gap--) smaller = halved(smaller);
    return tf_wide_from(smaller + digits_of(b), biased_exponent(b) - BIAS);
}

tf_wide tf_wide_subtract(tf_wide a, tf_wide b) { return tf_wide_add(a, b ^ SIGN); }

/* This is long multiplication, from the lowest bit of `b` up. */
tf_wide tf_wide_multiply(tf_wide a, tf_wide b) {
    int64_t factor = digits_of(a ^ (b & SIGN));
    int64_t product = 0;
    for (int64_t rest = digits_of(b & ~SIGN); rest; rest >>= 1) product = halved(product) + (rest & 1 ? factor : 0);
    return tf_wide_from(product, biased_exponent(a) + biased_exponent(b) - 2 * BIAS + 52 + GUARD_BITS);
}

/* This is long division, to a few more places than are kept. */
tf_wide tf_wide_divide(tf_wide a, tf_wide b) {
    const int places = 60;
    int64_t rest = digits_of(a & ~SIGN);
    int64_t divisor = digits_of(b);
    int64_t quotient = 0;
    for (int place = 0; place <= places; place++) {
        quotient *= 2;
        if (rest >= divisor) {
            rest -= divisor;
            quotient++;
        }
        rest *= 2;
    }
    if (rest) quotient |= 1;
    return tf_wide_from(a & SIGN ? -quotient : quotient, biased_exponent(a) - biased_exponent(b) - places);
}

float tf_wide_to_float(tf_wide value) {
    int exponent = biased_exponent(value) - 1023;
    if (exponent < -126) return 0;
    /* 29 bits go, and a half rounds to the even side. */
    uint32_t digits = (uint32_t)((value % LEADING_ONE + LEADING_ONE + 0xfffffff + (value >> 29 & 1)) >> 29);
    float magnitude = exponent > 127 ? INFINITY : (float)digits * (1.0f / 8388608) * tf_power_of_two(exponent);
    return value & SIGN ? -magnitude : magnitude;
}

uint32_t tf_wide_floor(tf_wide value) {
    int exponent = biased_exponent(value) - 1023;
    uint32_t top_digits = (uint32_t)(value >> 21) | 0x80000000u;
    return exponent < 0 ? 0 : top_digits >> (31 - exponent);
}

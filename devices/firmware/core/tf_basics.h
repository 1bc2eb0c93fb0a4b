/* Small things that every part uses. */
#ifndef TF_BASICS_H
#define TF_BASICS_H

#include <math.h>
#include <string.h>

#include "tierfed.h"

/* TF_ONCE keeps a function from being inlined, where its copies would cost flash and gain nothing. TF_INLINE has one
 * inlined even in a build for size, so that each copy is compiled for its own constant arguments.
 *
 * TF_PIN hides a pointer's or a counter's value from the optimizer, and takes no instruction. Otherwise it would work
 * out all of a loop's addresses beforehand, and run out of registers.
 */
#ifdef __GNUC__
#define TF_ONCE __attribute__((noinline))
#define TF_INLINE static inline __attribute__((always_inline))
#define TF_PIN(variable) __asm__("" : "+r"(variable))
#else
#define TF_ONCE
#define TF_INLINE static inline
#define TF_PIN(variable) (void)(variable)
#endif

/* Says whether two strings are the same. */
bool tf_equal(const char *a, const char *b);
/* Returns a string's length. NULL counts as empty. */
size_t tf_length(const char *text);
/* Returns two to the power of an exponent, which must be from -126 to 127. */
float tf_power_of_two(int exponent);
float tf_exp(float x);
/* Returns the natural logarithm of `x`, which must be at least 1. */
float tf_log(float x);
/* Transposes a matrix in place. */
void tf_transpose(float *matrix, uint32_t rows, uint32_t columns);

static inline uint32_t tf_min(uint32_t a, uint32_t b) { return a < b ? a : b; }
static inline uint32_t tf_max(uint32_t a, uint32_t b) { return a > b ? a : b; }
static inline uint32_t tf_whole_bytes(uint32_t bits) { return (bits + 7) / 8; }

/* Says whether the time `at` has come. It is right across the clock's wrap, for times less than 24 days apart. */
static inline bool tf_due(uint32_t now, uint32_t at) { return now - at < 0x80000000u; }
static inline uint32_t tf_until(uint32_t now, uint32_t at) { return tf_due(now, at) ? 0 : at - now; }
static inline uint32_t tf_milliseconds(float seconds) {
    return seconds < 2e6f ? (uint32_t)(1000 * seconds) : 2000000000u;
}

static inline uint32_t tf_get32(const void *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint8_t *tf_put32(uint8_t *to, uint32_t value) {
    memcpy(to, &value, sizeof value);
    return to + sizeof value;
}

/* Returns a float's bits without the sign. These numbers are in the same order as the magnitudes. */
static inline uint32_t tf_magnitude(float value) { return tf_get32(&value) & 0x7fffffffu; }
static inline bool tf_finite(float value) { return tf_magnitude(value) < 0x7f800000u; }

/* Reads one bit of an array, counting from the highest bit of the first byte. */
static inline bool tf_bit(const uint8_t *bytes, uint32_t at) { return (bytes[at / 8] << at % 8 & 0x80) != 0; }
static inline void tf_set_bit(uint8_t *bytes, uint32_t at) { bytes[at / 8] |= (uint8_t)(0x80u >> at % 8); }

/* Hashes a number with MurmurHash3's finalizer. Every random draw is this hash of the task's seed and a counter. */
static inline uint32_t tf_mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

/* Turns a random number into a float that is uniform from 0 up to 1. */
static inline float tf_share(uint32_t random) { return (float)(random >> 8) * (1.0f / 16777216); }

tf_digest tf_digest_of(const void *bytes, size_t size);
/* Writes a digest as sixteen hex digits and a NUL. */
void tf_digest_text(const tf_digest *digest, char *text);
static inline bool tf_same(const tf_digest *a, const tf_digest *b) { return !memcmp(a, b, sizeof *a); }
/* Says whether a digest names a blob, and is not all zero. */
static inline bool tf_given(const tf_digest *digest) { return tf_get32(digest->bytes) || tf_get32(digest->bytes + 4); }

#endif

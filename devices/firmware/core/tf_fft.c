/* Cooley and Tukey's transform, in place and by decimation in time, with one pass for each prime factor.
 *
 * It keeps no table of sines, which for a long signal would be as large as the signal.
 */
#include "tf_fft.h"

#define QUARTER_TURN 1.57079633f

typedef struct {
    float real, imaginary;
} complex_number;

static inline complex_number times(complex_number a, complex_number b) {
    return (complex_number){a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/* Returns the unit number that lies `part / whole` of a turn clockwise from 1. It takes the nearest quarter turn, and
 * Taylor series for what is left.
 */
static complex_number turn(uint32_t part, uint32_t whole) {
    uint32_t quarters = (4 * part + whole / 2) / whole;
    float x = QUARTER_TURN * (float)((int32_t)(4 * part) - (int32_t)(quarters * whole)) / (float)whole;
    float q = x * x;
    float sine = x * (1 - q * (1.0f / 6 - q * (1.0f / 120 - q * (1.0f / 5040 - q * (1.0f / 362880)))));
    float cosine = 1 - q * (0.5f - q * (1.0f / 24 - q * (1.0f / 720 - q * (1.0f / 40320))));
    complex_number unit = {cosine, -sine};
    while (quarters--) unit = (complex_number){unit.imaginary, -unit.real};
    return unit;
}

void tf_fft_plan(tf_fft *fft, uint16_t size) {
    fft->size = size;
    fft->points = size % 2 ? size : size / 2u;
    fft->factors = 0;
    for (uint32_t rest = fft->points, radix = 2; rest > 1; radix++)
        for (; rest % radix == 0; rest /= radix) fft->radices[fft->factors++] = (uint16_t)radix;
}

/* A point's place has the digits of its index in reverse, with a radix for each digit. */
uint32_t tf_fft_place(const tf_fft *fft, uint32_t index) {
    uint32_t values_in_a_point = fft->size % 2 ? 1 : 2;
    uint32_t point = index / values_in_a_point;
    uint32_t place = 0;
    for (uint32_t factor = fft->factors; factor--;) {
        uint32_t radix = fft->radices[factor];
        place = place * radix + point % radix;
        point /= radix;
    }
    return 2 * place + index % values_in_a_point;
}

/* Joins each two neighbouring transforms of `span` points into one. */
static void join_pairs(complex_number *z, uint32_t points, uint32_t span) {
    for (uint32_t k = 0; k < span; k++) {
        complex_number twiddle = turn(k, 2 * span);
        for (uint32_t at = k; at < points; at += 2 * span) {
            complex_number even = z[at];
            complex_number odd = times(z[at + span], twiddle);
            z[at] = (complex_number){even.real + odd.real, even.imaginary + odd.imaginary};
            z[at + span] = (complex_number){even.real - odd.real, even.imaginary - odd.imaginary};
        }
    }
}

/* Returns one frequency of a short signal's transform, by its definition. */
static complex_number frequency_of(const complex_number *signal, const complex_number *roots, uint32_t size,
                                   uint32_t frequency) {
    complex_number sum = {0, 0};
    for (uint32_t i = 0; i < size; i++) {
        complex_number term = times(signal[i], roots[i * frequency % size]);
        sum.real += term.real;
        sum.imaginary += term.imaginary;
    }
    return sum;
}

/* Joins each `radix` neighbouring transforms of `span` points into one. */
static void join(complex_number *z, uint32_t points, uint32_t span, uint32_t radix, complex_number *scratch) {
    complex_number *roots = scratch;
    complex_number *parts = scratch + radix;
    for (uint32_t i = 0; i < radix; i++) roots[i] = turn(i, radix);
    for (uint32_t k = 0; k < span; k++) {
        for (uint32_t at = k; at < points; at += radix * span) {
            for (uint32_t i = 0; i < radix; i++) parts[i] = times(z[at + i * span], turn(i * k, radix * span));
            for (uint32_t i = 0; i < radix; i++) z[at + i * span] = frequency_of(parts, roots, radix, i);
        }
    }
}

/* Turns the transform of a signal whose values were paired into that of the signal itself, which has one more point. */
static void unpair(complex_number *z, uint32_t points) {
    z[points] = z[0];
    for (uint32_t k = 0; 2 * k <= points; k++) {
        complex_number a = z[k];
        complex_number b = z[points - k];
        complex_number even = {(a.real + b.real) / 2, (a.imaginary - b.imaginary) / 2};
        complex_number odd = {(a.imaginary + b.imaginary) / 2, (b.real - a.real) / 2};
        odd = times(odd, turn(k, 2 * points));
        z[k] = (complex_number){even.real + odd.real, even.imaginary + odd.imaginary};
        z[points - k] = (complex_number){even.real - odd.real, odd.imaginary - even.imaginary};
    }
}

void tf_fft_power(const tf_fft *fft, float *array, float *scratch) {
    complex_number *z = (complex_number *)array;
    uint32_t span = 1;
    for (uint32_t factor = 0; factor < fft->factors; factor++) {
        uint32_t radix = fft->radices[factor];
        if (radix == 2) join_pairs(z, fft->points, span);
        else join(z, fft->points, span, radix, (complex_number *)scratch);
        span *= radix;
    }
    if (fft->size % 2 == 0) unpair(z, fft->points);
    for (uint32_t k = 0; k <= fft->size / 2; k++) array[k] = z[k].real * z[k].real + z[k].imaginary * z[k].imaginary;
}

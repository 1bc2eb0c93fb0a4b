/* Small string and math functions. newlib's own are tuned for speed, and would add 2 KB of flash. */
#include "tf_basics.h"

#define LN2_HIGH 0.693145752f
#define LN2_LOW 1.42860677e-6f

bool tf_equal(const char *a, const char *b) {
    while (*a && *a == *b) {
        a++;
        b++;
    }
    return *a == *b;
}

size_t tf_length(const char *text) {
    const volatile char *end = text; /* Without `volatile`, the compiler would call strlen. */
    while (end && *end) end++;
    return end ? (size_t)(end - text) : 0;
}

float tf_power_of_two(int exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The result is a power of two, times the Taylor series of what is left. */
float tf_exp(float x) {
    if (!(x > -87 && x < 88)) return x < 0 ? 0 : x * INFINITY;
    int twos = (int)(x * 1.44269504f + 127.5f) - 127;
    float r = x - (float)twos * LN2_HIGH - (float)twos * LN2_LOW;
    float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    return (1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)))) * tf_power_of_two(twos);
}

/* This halves `x` until it is near 1, and then sums the series of 2 atanh. */
float tf_log(float x) {
    float twos = 0;
    for (; x > 1.4f && twos < 128; twos++) x /= 2;
    float s = (x - 1) / (x + 1);
    float q = s * s;
    return twos * (LN2_HIGH + LN2_LOW) + s * (2 + q * (2.0f / 3 + q * (0.4f + q * (2.0f / 7))));
}

/* The values move in cycles. Each place takes its value from the first place of its cycle that has yet to be filled. */
void tf_transpose(float *matrix, uint32_t rows, uint32_t columns) {
    for (uint32_t to = 0; to < rows * columns; to++) {
        uint32_t from = to;
        do from = from % rows * columns + from / rows;
        while (from < to);
        float kept = matrix[to];
        matrix[to] = matrix[from];
        matrix[from] = kept;
    }
}

/* The fast Fourier transform of a real signal of any size. */
#ifndef TF_FFT_H
#define TF_FFT_H

#include "tf_basics.h"

/* A transform's work grows with the prime factors of its size, so none may be greater than this. */
#define TF_LARGEST_RADIX 1021
#define TF_MOST_FACTORS 16

/* A signal of an even size is transformed as a complex one of half as many `points`. */
typedef struct {
    uint32_t size, points;
    /* The prime factors of `points`, in rising order. */
    uint32_t factors;
    uint16_t radices[TF_MOST_FACTORS];
} tf_fft;

/* Plans the transform of a signal of `size` values, which must be at least 1. */
void tf_fft_plan(tf_fft *fft, uint16_t size);
/* Returns where one of the signal's values goes in the transform's array. All other places must hold zeros. */
uint32_t tf_fft_place(const tf_fft *fft, uint32_t index);
/* Transforms the array, and leaves the squared magnitude of each of `size / 2 + 1` frequencies at its start. */
void tf_fft_power(const tf_fft *fft, float *array, float *scratch);

static inline uint32_t tf_fft_radix(const tf_fft *fft) { return fft->factors ? fft->radices[fft->factors - 1] : 1; }
/* These return the floats that the array and the scratch take. */
static inline uint32_t tf_fft_array(const tf_fft *fft) { return 2 * fft->points + 2; }
static inline uint32_t tf_fft_scratch(const tf_fft *fft) { return 4 * tf_fft_radix(fft); }

#endif

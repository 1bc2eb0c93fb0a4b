/* The compression of updates and the decoding of weights, as docs/protocol.md specifies them. */
#ifndef TF_CODEC_H
#define TF_CODEC_H

#include "tf_wide.h"

#define TF_FLOAT_BITS 32
#define TF_RICE_BLOCK 32
#define TF_PARAMETER_BITS 5
#define TF_IN_BLOCKS 32
#define TF_TOP_K 1
#define TF_DENSE_HEADER 18

/* Writes the top-k of a finite vector, takes what was sent out of the vector, and returns the blob's end.
 * The blob takes up to 21 bytes and 33 bits for each entry. Its room must be zeroed.
 */
uint8_t *tf_encode(float *vector, uint32_t length, tf_wide density, uint32_t bits, uint8_t *blob);

/* Decodes float32 in full, or compressed weights. A patch applies to what `out` holds.
 * The blob lies after the start of `out`. They may overlap, and it is refused if a run would be overwritten unread.
 */
bool tf_decode(const uint8_t *blob, uint32_t size, float *out, uint32_t length, bool patch);

#endif

/* The header that settings and samples share: four letters, a version, the body's size and its CRC-32. */
#ifndef TF_SEAL_H
#define TF_SEAL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TF_SEAL_SIZE 16

typedef enum { TF_SEAL_OK, TF_SEAL_ABSENT, TF_SEAL_OTHER_VERSION, TF_SEAL_DAMAGED } tf_seal;

/* Checks the record that starts a region of `room` bytes. Its body follows the header, and has `*size` bytes. */
tf_seal tf_seal_check(const uint8_t *region, size_t room, const char *magic, uint32_t version, uint32_t *size);

/* Returns words that end a sentence such as "the settings are ". */
const char *tf_seal_text(tf_seal seal);

#ifdef __cplusplus
}
#endif
#endif

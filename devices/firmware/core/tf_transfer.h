/* Downloads of blobs. This part only tracks the bytes; its caller acts on a blob that is complete. */
#ifndef TF_TRANSFER_H
#define TF_TRANSFER_H

#include "tf_basics.h"

/* Some bytes of a `chunk` message, which belong at offset `at` of the blob that `client->chunk_header` names. */
typedef struct {
    const uint8_t *bytes;
    uint32_t at, size;
} tf_chunk;

/* Starts a download. With a NULL `into`, the caller stores the bytes itself. */
void tf_download_begin(tf_client *client, tf_download *download, const tf_digest *blob, uint32_t size, uint8_t *into);
/* Asks for the next bytes again, if none have come for the retry interval. */
void tf_download_tick(tf_client *client, tf_download *download);

/* Takes any header off a piece of a `chunk` message, whose `at` is its offset in the message. Says if bytes remain. */
bool tf_strip_chunk_header(tf_client *client, tf_chunk *chunk);
/* Says whether these are the very bytes that the download needs next. */
bool tf_download_expects(const tf_client *client, const tf_download *download, const tf_chunk *chunk);
/* Takes bytes that the download expects, and says whether the blob is now complete. */
bool tf_download_receive(const tf_client *client, tf_download *download, const tf_chunk *chunk);
/* Updates the estimate of the link's rate from a download that has just ended. */
void tf_time_link(tf_client *client, const tf_download *download);

#endif

/* The receiving end of blobs. Bytes go straight to their place, so a chunk may be larger than any buffer. */
#include "tf_transfer.h"

#define FIRST_RETRY_INTERVAL 3000u
#define LONGEST_RETRY_INTERVAL 60000u
/* A download that is smaller and quicker than these shows the link's delay, and not its rate. */
#define LEAST_TIMED_BYTES 16384u
#define LEAST_TIMED_MILLISECONDS 3000u

void tf_download_begin(tf_client *client, tf_download *download, const tf_digest *blob, uint32_t size, uint8_t *into) {
    *download = (tf_download){
        .blob = *blob,
        .into = into,
        .size = size,
        .began = client->now,
        .retry_at = client->now + FIRST_RETRY_INTERVAL,
        .retry_interval = FIRST_RETRY_INTERVAL,
        .active = true,
        .owes_pull = true,
    };
}

/* Each repeat waits longer than the last, because the link may be slow, and a repeat only adds to its queue. */
void tf_download_tick(tf_client *client, tf_download *download) {
    if (!download->active || !tf_due(client->now, download->retry_at)) return;
    download->retry_interval = tf_min(2 * download->retry_interval, LONGEST_RETRY_INTERVAL);
    download->retry_at = client->now + download->retry_interval;
    download->owes_pull = true;
}

void tf_time_link(tf_client *client, const tf_download *download) {
    uint32_t took = client->now - download->began;
    bool known = client->link > 0 || client->config->profile.link > 0;
    if (!took || (known && download->size < LEAST_TIMED_BYTES && took < LEAST_TIMED_MILLISECONDS)) return;
    float link = 1 + 1000 * (float)download->size / (float)took;
    client->link = client->link > 0 ? (client->link + link) / 2 : link;
}

bool tf_strip_chunk_header(tf_client *client, tf_chunk *chunk) {
    const uint32_t header = sizeof client->chunk_header;
    for (; chunk->size && chunk->at < header; chunk->size--) client->chunk_header[chunk->at++] = *chunk->bytes++;
    chunk->at += tf_get32(client->chunk_header + sizeof(tf_digest)) - header;
    return chunk->size > 0;
}

bool tf_download_expects(const tf_client *client, const tf_download *download, const tf_chunk *chunk) {
    if (!download->active || memcmp(client->chunk_header, &download->blob, sizeof download->blob)) return false;
    return chunk->at == download->have && chunk->size <= download->size - chunk->at;
}

bool tf_download_receive(const tf_client *client, tf_download *download, const tf_chunk *chunk) {
    if (download->into) memcpy(download->into + chunk->at, chunk->bytes, chunk->size);
    download->have += chunk->size;
    download->retry_at = client->now + download->retry_interval;
    download->active = download->have < download->size;
    if (download->have >= download->asked_to) download->owes_pull = true;
    return !download->active;
}

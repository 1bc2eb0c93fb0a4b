#include "tf_settings.h"

#define VERSION 1
#define NUMBERS_SIZE 4
#define FLAG_TLS 1

tf_seal tf_settings_read(tf_settings *settings, const void *region, size_t room) {
    const char **texts[] = {
        &settings->id,       &settings->site, &settings->tier,          &settings->host, &settings->username,
        &settings->password, &settings->wifi, &settings->wifi_password, &settings->ca,
    };
    uint32_t size;
    uint32_t at = NUMBERS_SIZE;
    tf_seal seal = tf_seal_check(region, room, "TFST", VERSION, &size);
    if (seal != TF_SEAL_OK) return seal;
    if (size < NUMBERS_SIZE) return TF_SEAL_DAMAGED;

    const uint8_t *body = (const uint8_t *)region + TF_SEAL_SIZE;
    settings->port = (uint16_t)(body[0] | (unsigned)body[1] << 8);
    settings->tls = body[2] & FLAG_TLS;
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        *texts[i] = (const char *)body + at;
        do {
            if (at == size) return TF_SEAL_DAMAGED;
        } while (body[at++]);
    }
    return TF_SEAL_OK;
}

void tf_settings_apply(const tf_settings *settings, tf_config *config) {
    config->id = settings->id;
    config->site = settings->site;
    config->tier = settings->tier;
    config->username = settings->username;
    config->password = settings->password;
}

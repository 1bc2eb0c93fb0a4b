/* A device's identity and network settings, which `tierfed flash` writes to a flash region of their own. */
#ifndef TF_SETTINGS_H
#define TF_SETTINGS_H

#include "tf_port.h"
#include "tf_seal.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The texts lie in the region itself. An absent one is empty, never NULL. `ca` is in PEM form. */
typedef struct {
    const char *id, *site, *tier, *host, *username, *password, *wifi, *wifi_password, *ca;
    uint16_t port;
    bool tls;
} tf_settings;

/* Reads the settings in a region. Returns TF_SEAL_OK, which is 0, or why it holds none. */
tf_seal tf_settings_read(tf_settings *settings, const void *region, size_t room);

/* Sets the id, site, tier and credentials. The config then needs only the region to last, not `settings`. */
void tf_settings_apply(const tf_settings *settings, tf_config *config);

#ifdef __cplusplus
}
#endif
#endif

// An ESP32 or a Pico W, with the flash layout of `tierfed flash`. It joins the Wi-Fi network of its settings.
#ifndef TIERFED_WIFI_BOARD_H
#define TIERFED_WIFI_BOARD_H

#if !defined(ARDUINO_ARCH_ESP32) && !defined(ARDUINO_RASPBERRY_PI_PICO_W)
#error "TierfedWiFiBoard is for the ESP32 and the Pico W. On another board, give TierfedClient::begin a Client."
#endif

#include <WiFi.h>
#include <WiFiClientSecure.h>

#include "TierfedBoard.h"

class TierfedWiFiBoard : public TierfedBoard {
  public:
    // Sets where a Pico W asks for the time, which its TLS needs. The default is the MQTT broker's host.
    void useTimeServer(const char *host) { timeServer_ = host; }

    const char *mapFlash(TierfedFlash &flash) override;
    const char *startNetwork(const tf_settings &settings) override;
    Client *network() override;

  private:
    void join();
    // Each chip's file has these two, and mapFlash.
    const char *prepare();
    bool readyForTls();

    const tf_settings *settings_ = nullptr;
    const char *timeServer_ = nullptr;
    WiFiClient plain_;
    WiFiClientSecure secure_;
    uint32_t joinedAt_ = 0;
#ifdef ARDUINO_RASPBERRY_PI_PICO_W
    X509List authorities_;
    uint32_t askedAt_ = 0;
    bool askedTime_ = false;
#endif
};

#endif

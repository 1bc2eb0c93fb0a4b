// What TierfedClient needs of a board. TierfedWiFiBoard is this for the ESP32 and the Pico W.
#ifndef TIERFED_BOARD_H
#define TIERFED_BOARD_H

#include <Arduino.h>
#include <Client.h>

#include "tf_settings.h"

// Memory-mapped flash, aligned to 4 bytes. Samples and storage stay zero on a board without them.
struct TierfedFlash {
    struct Region {
        const void *bytes;
        size_t size;
    };
    Region settings, samples;
    tf_storage storage;
};

// This is the interface of a board. mapFlash and startNetwork return nullptr, or else say what is wrong.
class TierfedBoard {
  public:
    virtual const char *mapFlash(TierfedFlash &flash) = 0;
    // The settings last as long as the client.
    virtual const char *startNetwork(const tf_settings &settings) = 0;
    // This is called before each attempt to connect. It returns nullptr while the network is not ready.
    virtual Client *network() = 0;

  protected:
    ~TierfedBoard() = default;
};

#endif

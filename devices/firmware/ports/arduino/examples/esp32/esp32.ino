// Trains on the samples that `tierfed flash --data` wrote, and prints how it is getting on.
#include <TierfedClient.h>
#include <TierfedWiFiBoard.h>

// The arena comes from the heap, because the ESP32 has less room than this for static data beside Wi-Fi.
const size_t ARENA_SIZE = 96 * 1024;

TierfedWiFiBoard board;
TierfedClient tierfed;

void setup() {
    Serial.begin(115200);
    static void *arena = malloc(ARENA_SIZE);
    tierfed.begin(board, arena, ARENA_SIZE);
}

void loop() {
    static const char *printed;
    tierfed.step();
    if (printed != tierfed.statusText()) Serial.println(printed = tierfed.statusText());
    if (tierfed.idleFor()) delay(1);
}

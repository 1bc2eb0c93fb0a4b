// The ESP32's part of TierfedWiFiBoard, for versions 2 and 3 of its Arduino core.
#ifdef ARDUINO_ARCH_ESP32
#include <esp_idf_version.h>
#include <esp_partition.h>

#include "TierfedWiFiBoard.h"

namespace {

#if ESP_IDF_VERSION_MAJOR >= 5
using Mapping = esp_partition_mmap_handle_t;
const auto AS_DATA = ESP_PARTITION_MMAP_DATA;
#else
using Mapping = spi_flash_mmap_handle_t;
const auto AS_DATA = SPI_FLASH_MMAP_DATA;
#endif

const size_t SECTOR = 4096;
const unsigned long HANDSHAKE_SECONDS = 15;

// The partition is mapped once, and for good.
struct Partition {
    const char *label;
    const esp_partition_t *entry;
    const void *bytes;
} partitions[] = {
    {"tf_slot0", nullptr, nullptr},
    {"tf_slot1", nullptr, nullptr},
    {"tf_settings", nullptr, nullptr},
    {"tf_samples", nullptr, nullptr},
};
enum { SLOT0, SLOT1, SETTINGS, SAMPLES };

const uint8_t *slotBytes(int slot) { return static_cast<const uint8_t *>(partitions[slot].bytes); }

bool eraseSlot(void *, int slot, size_t size) {
    return esp_partition_erase_range(partitions[slot].entry, 0, (size + SECTOR - 1) / SECTOR * SECTOR) == ESP_OK;
}

bool writeSlot(void *, int slot, size_t offset, const uint8_t *block) {
    return esp_partition_write(partitions[slot].entry, offset, block, TF_STORAGE_BLOCK) == ESP_OK;
}

}  // namespace

const char *TierfedWiFiBoard::mapFlash(TierfedFlash &flash) {
    for (Partition &partition : partitions) {
        if (partition.bytes) continue;
        partition.entry = esp_partition_find_first(ESP_PARTITION_TYPE_DATA, ESP_PARTITION_SUBTYPE_ANY, partition.label);
        if (!partition.entry) return "a partition is missing; build with the partitions.csv of tierfed's ESP32 project";
        Mapping mapping;
        if (esp_partition_mmap(partition.entry, 0, partition.entry->size, AS_DATA, &partition.bytes, &mapping)) {
            return "there is no room to map tierfed's partitions into memory";
        }
    }
    size_t slotSize = partitions[SLOT0].entry->size;
    if (partitions[SLOT1].entry->size != slotSize) return "tf_slot0 and tf_slot1 differ in size";
    flash.settings = {partitions[SETTINGS].bytes, partitions[SETTINGS].entry->size};
    flash.samples = {partitions[SAMPLES].bytes, partitions[SAMPLES].entry->size};
    flash.storage = {nullptr, {slotBytes(SLOT0), slotBytes(SLOT1)}, slotSize, eraseSlot, writeSlot};
    return nullptr;
}

const char *TierfedWiFiBoard::prepare() {
    WiFi.persistent(false);  // It would keep a second copy of the password in flash.
    if (settings_->tls) {
        secure_.setCACert(settings_->ca);
        secure_.setHandshakeTimeout(HANDSHAKE_SECONDS);
    }
    return nullptr;
}

// This core's mbedTLS is built without the check of a certificate's dates, so it needs no clock.
bool TierfedWiFiBoard::readyForTls() { return true; }
#endif

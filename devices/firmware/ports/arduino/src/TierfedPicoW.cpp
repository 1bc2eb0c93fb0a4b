// The Pico W's part of TierfedWiFiBoard, for the Arduino-Pico core.
#ifdef ARDUINO_RASPBERRY_PI_PICO_W
#include <hardware/flash.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "TierfedWiFiBoard.h"

// This comes from the core's linker script.
extern const uint8_t tierfedSketchEnd[] __asm__("__flash_binary_end");
extern const uint8_t tierfedFileSystem[] __asm__("_FS_start");

namespace {

// Offsets into the flash, as in tierfed_flash/chips.py.
const uint32_t SETTINGS = 0x0FF000, SLOTS = 0x100000, SLOT_SIZE = 0x20000, SAMPLES = 0x140000, END = 0x1FF000;

const uint32_t TIME_PATIENCE_MILLISECONDS = 10000;
const time_t YEAR_2020 = 1577836800;

const uint8_t *mapped(uint32_t offset) { return reinterpret_cast<const uint8_t *>(XIP_BASE + offset); }
uint32_t inSlot(int slot, size_t offset) { return SLOTS + (slot ? SLOT_SIZE : 0) + static_cast<uint32_t>(offset); }

// Nothing may run from flash while it changes.
struct Alone {
    Alone() {
        noInterrupts();
        rp2040.idleOtherCore();
    }
    ~Alone() {
        rp2040.resumeOtherCore();
        interrupts();
    }
};

// It erases a sector at a time, so that Wi-Fi and USB get their interrupts in between.
bool eraseSlot(void *, int slot, size_t size) {
    for (size_t offset = 0; offset < size; offset += FLASH_SECTOR_SIZE) {
        Alone alone;
        flash_range_erase(inSlot(slot, offset), FLASH_SECTOR_SIZE);
    }
    return true;
}

// Only whole pages can be programmed, and ones leave the rest of a page as it is.
bool writeSlot(void *, int slot, size_t offset, const uint8_t *block) {
    uint8_t page[FLASH_PAGE_SIZE];
    memset(page, 0xff, sizeof page);
    memcpy(page + offset % sizeof page, block, TF_STORAGE_BLOCK);
    {
        Alone alone;
        flash_range_program(inSlot(slot, offset - offset % sizeof page), page, sizeof page);
    }
    return memcmp(mapped(inSlot(slot, offset)), block, TF_STORAGE_BLOCK) == 0;
}

// The moment at which the day of this build has ended in every time zone.
time_t afterBuild() {
    static const char date[] = __DATE__;
    static const char months[] = "MarAprMayJunJulAugSepOctNovDecJanFeb";
    int month = 0;
    while (memcmp(months + 3 * month, date, 3) != 0) month++;
    int year = atoi(date + 7) - (month >= 10);
    int days = 365 * year + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + atoi(date + 4) - 719469;
    return (static_cast<time_t>(days) * 24 + 36) * 3600;
}

}  // namespace

const char *TierfedWiFiBoard::mapFlash(TierfedFlash &flash) {
    if (reinterpret_cast<uintptr_t>(tierfedSketchEnd) > XIP_BASE + SETTINGS) {
        return "the sketch is larger than 1,020 KB, and reaches into tierfed's settings";
    }
    if (reinterpret_cast<uintptr_t>(tierfedFileSystem) < XIP_BASE + END) {
        return "the file system overlaps tierfed's flash; build with a file system of size 0";
    }
    flash.settings = {mapped(SETTINGS), SLOTS - SETTINGS};
    flash.samples = {mapped(SAMPLES), END - SAMPLES};
    flash.storage = {nullptr, {mapped(inSlot(0, 0)), mapped(inSlot(1, 0))}, SLOT_SIZE, eraseSlot, writeSlot};
    return nullptr;
}

// This avoids setCACert, which on this core asks a public server for the time.
const char *TierfedWiFiBoard::prepare() {
    if (!settings_->tls) return nullptr;
    if (!authorities_.getCount() && !authorities_.append(settings_->ca)) return "BearSSL cannot read the CA";
    secure_.setTrustAnchors(&authorities_);
    return nullptr;
}

// The board starts in 1970, when no certificate is valid. Without a time server, the build's date has to do.
bool TierfedWiFiBoard::readyForTls() {
    time_t now = time(nullptr);
    if (now < YEAR_2020) {
        if (!askedTime_) {
            NTP.begin(timeServer_ ? timeServer_ : settings_->host);  // It keeps asking by itself.
            askedTime_ = true;
            askedAt_ = static_cast<uint32_t>(millis());
        }
        if (static_cast<uint32_t>(millis()) - askedAt_ < TIME_PATIENCE_MILLISECONDS) return false;
        now = afterBuild();
    }
    secure_.setX509Time(now);
    return true;
}
#endif

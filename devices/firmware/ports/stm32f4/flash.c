/* Flash is four sectors of 16 KB, one of 64 KB and seven of 128 KB. It is written 32 bits at a time. */
#include "stm32f4.h"

#define FLASH_START 0x08000000u
#define KB 1024u
#define FIRST_KEY 0x45670123u
#define SECOND_KEY 0xcdef89abu
#define CR_LOCK BIT(31)

enum { CR_PG = BIT(0), CR_SER = BIT(1), CR_SNB_PLACE = 3, CR_32_BITS = 2 << 8, CR_STRT = BIT(16) };
enum { SR_FLAGS = 0xf3, SR_BSY = BIT(16) };

static uint32_t sector_of(uint32_t address) {
    uint32_t offset = address - FLASH_START;
    return offset < 64 * KB ? offset / (16 * KB) : 4 + offset / (128 * KB);
}

static void unlock(void) {
    if (FLASH_CR & CR_LOCK) {
        FLASH_KEYR = FIRST_KEY;
        FLASH_KEYR = SECOND_KEY;
    }
    FLASH_SR = SR_FLAGS;
}

/* Locks the flash, and resets the data cache, which may still hold what the flash did. */
static void lock(void) {
    uint32_t uncached = FLASH_ACR & ~(uint32_t)ACR_DCEN;
    FLASH_CR = CR_LOCK;
    FLASH_ACR = uncached;
    FLASH_ACR = uncached | ACR_DCRST;
    FLASH_ACR = uncached;
    FLASH_ACR = uncached | ACR_DCEN;
}

/* No handler can be fetched during the second or two that this takes, so it does their work itself. */
IN_RAM static void run_erase(void) {
    FLASH_CR |= CR_STRT;
    finish_writes();
    while (FLASH_SR & SR_BSY) {
        if (USART1_SR & SR_RXNE && serial_room()) take_byte();
        if (ICSR & ICSR_PENDSTSET) {
            ICSR = ICSR_PENDSTCLR;
            ticks++;
        }
    }
}

void chip_erase(uint32_t address, uint32_t size) {
    unlock();
    for (uint32_t sector = sector_of(address); size && sector <= sector_of(address + size - 1); sector++) {
        uint32_t mask = mask_interrupts();
        FLASH_CR = CR_32_BITS | CR_SER | sector << CR_SNB_PLACE;
        run_erase();
        restore_interrupts(mask);
    }
    lock();
}

void chip_program(uint32_t address, const uint32_t *words, uint32_t count) {
    unlock();
    FLASH_CR = CR_32_BITS | CR_PG;
    finish_writes();
    for (uint32_t i = 0; i < count; i++) {
        REGISTER(address + 4 * i) = words[i];
        finish_writes();
        while (FLASH_SR & SR_BSY) continue;
    }
    lock();
}

/* The 16 MHz crystal, and TIMER0 counting microseconds. The chip has no SysTick. */
#include "nrf51.h"

#define PERIPHERAL_ID(index) REGISTER(0xf0000fe0u + 4 * (index))

enum { BITMODE_32 = 3, DIVIDE_BY_16 = 4, INTEN_COMPARE0 = BIT(16) };

/* Works around Nordic's anomaly 26, in which early revisions start with their peripherals off. */
static void power_peripherals(void) {
    uint32_t revision = PERIPHERAL_ID(2) >> 4 & 15;
    if ((PERIPHERAL_ID(0) & 0xff) != 1 || PERIPHERAL_ID(1) & 0x0f || PERIPHERAL_ID(3) & 0xf0) return;
    if (revision > 3 || revision == 2) return;
    REGISTER(0x40000504u) = 0xc007ffdfu;
    REGISTER(0x40006c18u) = 0x00008000u;
}

void chip_start_clock(void) {
    power_peripherals();
    /* A board with no crystal stays on the internal oscillator. */
    CLOCK_HFCLKSTART = 1;
    for (uint32_t tries = 0; tries < 100000 && !CLOCK_HFCLKSTARTED; tries++) continue;

    TIMER0_BITMODE = BITMODE_32;
    TIMER0_PRESCALER = DIVIDE_BY_16;
    TIMER0_INTENSET = INTEN_COMPARE0;
    TIMER0_START = 1;
    enable_irq(TIMER0_IRQ);
}

uint32_t chip_microseconds(void) {
    TIMER0_CAPTURE1 = 1;
    return TIMER0_CC1;
}

void chip_set_alarm(uint32_t milliseconds) { TIMER0_CC0 = chip_microseconds() + 1000 * milliseconds; }

void on_alarm(void) { TIMER0_COMPARE0 = 0; }

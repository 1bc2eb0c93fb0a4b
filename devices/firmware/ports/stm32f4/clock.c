/* 168 MHz from the internal oscillator, which needs no particular crystal, and a tick every 10 ms. */
#include "stm32f4.h"

#define TICK_MICROSECONDS 10000u
#define CYCLES_A_MICROSECOND (CORE_HERTZ / 1000000)
#define TICK_CYCLES (TICK_MICROSECONDS * CYCLES_A_MICROSECOND)
#define WAIT_STATES 5u

/* 16 MHz / M * N / P, where a P field of 0 stands for 2. Q gives USB its 48 MHz. */
enum { PLL_M = 8, PLL_N = 168 << 6, PLL_Q = 7 << 24, PLL_FIELDS = 0x0f437fff };
enum { CR_PLLON = BIT(24), CR_PLLRDY = BIT(25) };
enum { SW_PLL = 2, SWS = 3 << 2, SWS_HSI = 0, SWS_PLL = 2 << 2, APB1_BY_4 = 5 << 10, APB2_BY_2 = 4 << 13 };
enum { CSR_ENABLE = BIT(0), CSR_TICKINT = BIT(1), CSR_CORE_CLOCK = BIT(2) };

volatile uint32_t ticks;

void on_tick(void) { ticks++; }

/* Waits a while for some bits of a register. A chip takes under a millisecond. QEMU never answers, and runs at 168 MHz
 * from the start.
 */
static void await(volatile uint32_t *status, uint32_t mask, uint32_t wanted) {
    for (uint32_t tries = 0; tries < 10000 && (*status & mask) != wanted; tries++) continue;
}

void chip_start_clock(void) {
    /* A boot loader may have left the PLL running, and it can be set up only while it is off. */
    RCC_CFGR = 0;
    await(&RCC_CFGR, SWS, SWS_HSI);
    RCC_CR &= ~(uint32_t)CR_PLLON;
    await(&RCC_CR, CR_PLLRDY, 0);

    FLASH_ACR = WAIT_STATES | ACR_PRFTEN | ACR_ICEN | ACR_DCEN;
    await(&FLASH_ACR, 7, WAIT_STATES);
    RCC_CFGR = APB1_BY_4 | APB2_BY_2;
    RCC_PLLCFGR = (RCC_PLLCFGR & ~(uint32_t)PLL_FIELDS) | PLL_M | PLL_N | PLL_Q;
    RCC_CR |= CR_PLLON;
    await(&RCC_CR, CR_PLLRDY, CR_PLLRDY);
    RCC_CFGR |= SW_PLL;
    await(&RCC_CFGR, SWS, SWS_PLL);

    SYST_RVR = TICK_CYCLES - 1;
    SYST_CVR = 0;
    SYST_CSR = CSR_ENABLE | CSR_TICKINT | CSR_CORE_CLOCK;
}

uint32_t chip_microseconds(void) {
    static uint32_t latest;
    uint32_t mask = mask_interrupts();
    uint32_t whole = ticks;
    uint32_t left = SYST_CVR;
    if (ICSR & ICSR_PENDSTSET) {
        whole++;
        left = SYST_CVR;
    }
    /* The counter raises its interrupt as it reaches 0, so 0 is the start of a tick. */
    uint32_t now = whole * TICK_MICROSECONDS + (left ? TICK_CYCLES - left : 0) / CYCLES_A_MICROSECOND;
    /* QEMU's counter can start again before its interrupt is raised. Time must not go back then. */
    if (latest - now > TICK_MICROSECONDS) latest = now;
    now = latest;
    restore_interrupts(mask);
    return now;
}

/* There is nothing to set, because every tick is an interrupt. */
void chip_set_alarm(uint32_t milliseconds) { (void)milliseconds; }

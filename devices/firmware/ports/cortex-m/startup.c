/* From a reset to `main`, and from a fault to a reset. */
#include "board.h"
#include "serial.h"

#define AIRCR REGISTER(0xe000ed0cu)
#define AIRCR_RESET 0x05fa0004u
#define VTOR REGISTER(0xe000ed08u)
#define CPACR REGISTER(0xe000ed88u)
#define CPACR_FPU (15u << 20)

/* tierfed_flash/qemu.py looks for the same word. */
#define STACK_PAINT 0xa5c3a5c3u

extern uint32_t stack_start[], stack_end[], data_start[], data_end[], data_source[], bss_start[], bss_end[];

int main(void);
void on_reset(void);
void report_fault(void);

static uint32_t words_between(const uint32_t *start, const uint32_t *end) {
    return ((uintptr_t)end - (uintptr_t)start) / 4;
}

static void paint_stack(void) {
    uint32_t *in_use;
    __asm__ volatile("mov %0, sp" : "=r"(in_use));
    for (volatile uint32_t *word = stack_start; word < in_use; word++) *word = STACK_PAINT;
}

uint32_t board_stack_used(void) {
    uint32_t words = words_between(stack_start, stack_end);
    uint32_t unused = 0;
    while (unused < words && stack_start[unused] == STACK_PAINT) unused++;
    return 4 * (words - unused);
}

void on_reset(void) {
#ifdef __ARM_FP
    CPACR |= CPACR_FPU;
#endif
#if __ARM_ARCH >= 7
    VTOR = TF_IMAGE_ADDRESS; /* A boot loader that jumps here leaves its own vectors in force. */
#endif
    for (uint32_t i = 0; i < words_between(data_start, data_end); i++) data_start[i] = data_source[i];
    for (uint32_t i = 0; i < words_between(bss_start, bss_end); i++) bss_start[i] = 0;
    finish_writes();
    paint_stack();
    chip_start_clock();
    chip_start_uart();
    restore_interrupts(0);
    main();
    for (;;) wait_for_interrupt();
}

__attribute__((used)) void report_fault(void) {
    board_print("tierfed: the processor faulted, and the board is restarting\r\n");
    while (serial_sending()) chip_serve_uart();
    /* Lets the last byte leave, and slows a fault that comes at every start. */
    for (volatile uint32_t turns = 0; turns < 1000000; turns++) continue;
    AIRCR = AIRCR_RESET;
    for (;;) finish_writes();
}

/* The fault may be the stack's own overflow, so this starts it afresh. */
__attribute__((naked)) static void on_fault(void) {
    __asm__("ldr r0, =stack_end\n mov sp, r0\n bl report_fault\n .ltorg");
}

__attribute__((section(".vectors.core"), used)) static const struct {
    uint32_t *stack;
    vector reset, faults[13];
} vectors = {
    stack_end,
    on_reset,
    {on_fault, on_fault, on_fault, on_fault, on_fault, 0, 0, 0, 0, on_fault, on_fault, 0, on_fault},
};

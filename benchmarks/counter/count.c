/* Counts the instructions of a training step and a prediction, on QEMU's mps2-an386: a Cortex-M4 with 20 MB of RAM.
 *
 * With `-icount shift=0` an instruction takes a nanosecond, so the board's 25 MHz timer ticks once in forty.
 */
#include "tf_pass.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TIMER 0x40000000u
#define UART 0x40004000u
#define WORK ((float *)0x20010000u)
/* The batch size and the table's size, then the table and the weights. */
#define GIVEN ((uint32_t *)0x21000000u)

TF_ONCE static void print(uint32_t number) {
    for (int shift = 28; shift >= 0; shift -= 4) REGISTER(UART) = (uint8_t) "0123456789abcdef"[number >> shift & 15];
    REGISTER(UART) = '\n';
}

/* Returns the ticks that a pass takes from here to its end. */
static uint32_t finish(tf_pass *pass, void (*begin)(tf_pass *pass)) {
    uint32_t before = REGISTER(TIMER + 4);
    for (begin(pass); pass->phase != TF_ENDED;) tf_pass_step(pass);
    return before - REGISTER(TIMER + 4);
}

/* Returns the ticks that so many random samples take. */
static uint32_t run(tf_pass *pass, uint8_t mode, uint32_t rows) {
    uint32_t ticks = 0, before;
    pass->mode = mode;
    pass->capacity = rows;
    for (pass->rows = 0; pass->rows < rows; ticks += before - REGISTER(TIMER + 4)) {
        float *x = tf_input(pass, pass->rows);
        for (uint32_t i = 0; i < pass->shape.values; i++) x[i] = tf_share(tf_mix(i + 77777 * pass->rows)) - 0.5f;
        memset(tf_target(pass, pass->rows), 0, 4 * pass->shape.targets);
        before = REGISTER(TIMER + 4);
        tf_pass_take(pass);
    }
    return ticks + finish(pass, tf_pass_begin);
}

static void count(void) {
    tf_pass pass = {0};
    if (!tf_table_open(&pass.shape, GIVEN + 2, GIVEN[1])) return;
    float *weights = (float *)(GIVEN + 2) + GIVEN[1] / 4, *spare = weights + pass.shape.table->parameters;
    pass.weights = weights;
    pass.known = spare;
    pass.work = WORK;
    print(run(&pass, TF_INFER, 1));
    pass.sgd = (tf_sgd){.lr = 0.01f, .decay = 5e-4f, .clip = 1, .weights = weights};
    print(run(&pass, TF_TRAIN, GIVEN[0]));
    pass.sgd.gradient = spare;
    print(run(&pass, TF_TRAIN, GIVEN[0]));
#if TF_ACCUMULATE
    if (pass.shape.norm_channels) return;
    uint32_t ticks = 0;
    for (pass.whole = GIVEN[0]; pass.earlier < pass.whole; pass.earlier++) ticks += run(&pass, TF_TRAIN, 1);
    pass.rows = 0;
    print(ticks + finish(&pass, tf_pass_finish));
#endif
}

void start(void);
void start(void) {
    REGISTER(0xe000ed88u) |= 15u << 20;
    REGISTER(UART + 16) = 16, REGISTER(UART + 8) = 1;
    REGISTER(TIMER + 8) = UINT32_MAX, REGISTER(TIMER) = 1;
    void (*volatile with_the_fpu_on)(void) = count;
    with_the_fpu_on();
    REGISTER(0xe000ed0cu) = 0x05fa0004u; /* A reset, which ends QEMU. */
    for (;;) continue;
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack;
    void (*reset)(void);
} vectors = {0x20008000u, start};

/* tierfed_flash/building.py defines the addresses and sizes. RAM holds the stack, the variables and then the arena. */
ENTRY(on_reset)

MEMORY { RAM (rwx) : ORIGIN = ram_address, LENGTH = ram_size }

PHDRS {
    vectors PT_LOAD FLAGS(5);
    code PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
}

SECTIONS {
    .vectors : {
        KEEP(*(.vectors.core))
        KEEP(*(.vectors.chip))
    } > FLASH :vectors

    .text : {
        *(.text .text.* .rodata .rodata.* .srodata .srodata.*)
        . = ALIGN(4);
    } > CODE :code

    .stack (NOLOAD) : {
        stack_start = .;
        . += stack_size;
        stack_end = .;
    } > RAM :NONE

    .data : ALIGN(4) {
        data_start = .;
        *(.ram_code .data .data.* .sdata .sdata.*)
        . = ALIGN(8);
    } > RAM AT > CODE :data
    data_source = LOADADDR(.data);

    /* picolibc keeps errno and the like in thread-local variables. There is one thread. */
    .tdata : ALIGN_WITH_INPUT {
        *(.tdata .tdata.*)
        . = ALIGN(8);
    } > RAM AT > CODE :data
    .tbss (NOLOAD) : { *(.tbss .tbss.*) } > RAM AT > RAM :NONE
    thread_start = ADDR(.data) + SIZEOF(.data);
    data_end = thread_start + SIZEOF(.tdata);

    .bss (NOLOAD) : {
        bss_start = .;
        . += SIZEOF(.tbss);
        *(.bss .bss.* .sbss .sbss.* COMMON)
        . = ALIGN(8);
        bss_end = .;
    } > RAM AT > RAM :NONE

    /DISCARD/ : { *(.ARM.exidx* .ARM.extab* .eh_frame) }
}

arena_start = bss_end;
arena_end = arena_size ? arena_start + arena_size : ram_address + ram_size;
ASSERT(arena_end <= ram_address + ram_size, "the arena does not fit")

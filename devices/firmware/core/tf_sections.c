#include "tf_sections.h"

/* The bytes of the two sizes that start a section. */
#define FRAME 5

uint8_t *tf_open_section(uint8_t *section, const char *name, const char *suffix) {
    size_t name_size = tf_length(name);
    size_t suffix_size = tf_length(suffix);
    *section = (uint8_t)(name_size + suffix_size);
    memcpy(section + FRAME, name, name_size);
    memcpy(section + FRAME + name_size, suffix, suffix_size);
    return section + FRAME + *section;
}

uint8_t *tf_close_section(uint8_t *section, uint8_t *end) {
    tf_put32(section + 1, (uint32_t)(end - section) - FRAME - *section);
    return end;
}

uint8_t *tf_put_section(uint8_t *section, const char *name, const void *contents, uint32_t size) {
    uint8_t *start = memcpy(tf_open_section(section, name, ""), contents, size);
    return tf_close_section(section, start + size);
}

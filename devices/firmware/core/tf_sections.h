/* The framing of an upload's sections: the name's size in a byte, the contents' in four, the name, the contents. */
#ifndef TF_SECTIONS_H
#define TF_SECTIONS_H

#include "tf_basics.h"

/* Writes a section's name, which is `name` and then `suffix`, and returns where its contents go. */
uint8_t *tf_open_section(uint8_t *section, const char *name, const char *suffix);
/* Records that a section ends at `end`, and returns that. A section may be added to, and closed again. */
uint8_t *tf_close_section(uint8_t *section, uint8_t *end);
/* Writes a whole section, and returns its end. */
uint8_t *tf_put_section(uint8_t *section, const char *name, const void *contents, uint32_t size);

#endif

/* The `counts`, `features` and `fit` sections of an upload. */
#ifndef TF_SUM_SECTIONS_H
#define TF_SUM_SECTIONS_H

#include "tf_basics.h"

/* Says whether all the task's sums are finite. */
bool tf_sums_are_finite(const tf_client *client);
/* Writes the sections over the sums, from the start of their room, and returns their end. */
uint8_t *tf_put_sums(const tf_client *client);

#endif

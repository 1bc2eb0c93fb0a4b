/* The reasons for failure that more than one part gives. */
#ifndef TF_REASONS_H
#define TF_REASONS_H

#include "tf_basics.h"

/* Throughout the core, a function that returns text has failed, for that reason. NULL is success. */
extern const char TF_MISSHAPEN[];
extern const char TF_BAD_TARGET[];
extern const char TF_DIVERGED[];

#endif

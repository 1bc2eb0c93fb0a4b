/* The blob that a finished task sends to the gateway. */
#ifndef TF_UPLOAD_H
#define TF_UPLOAD_H

#include "tf_basics.h"

/* Writes the upload over the weights. Returns NULL, or why the task has no result. */
const char *tf_write_upload(tf_client *client);

#endif

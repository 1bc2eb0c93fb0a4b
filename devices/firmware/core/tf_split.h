/* The device's half of split learning. These exist only if TF_SPLIT is set. */
#ifndef TF_SPLIT_H
#define TF_SPLIT_H

#include "tf_basics.h"

/* Encodes the activations at the cut layer as a `note`, and starts to wait. Returns NULL, or why it cannot. */
const char *tf_split_send_activations(tf_client *client);
/* Starts to download the reply that the gateway's `note`, in `client->message`, announces. */
void tf_split_reply_announced(tf_client *client);
/* Continues the batch with the downloaded gradient of the activations. Returns NULL, or why it cannot. */
const char *tf_split_resume(tf_client *client);

#endif

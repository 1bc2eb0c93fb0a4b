/* The model store keeps the newest model to predict with, in flash or else in the arena. */
#ifndef TF_MODEL_STORE_H
#define TF_MODEL_STORE_H

#include "tf_basics.h"

/* Finds the newest whole model in storage, if there is one. */
void tf_model_store_open(tf_client *client);
/* Starts to download the model that `client->message` offers, or refuses it. */
void tf_model_store_offered(tf_client *client);
/* Writes the next bytes of a model to storage. If that fails, it ends the download and returns false. */
bool tf_model_store_write(tf_client *client, const uint8_t *bytes, uint32_t size);
/* Checks the model whose download is complete, and keeps or refuses it. */
void tf_model_store_arrived(tf_client *client);

/* Reads a model's layer table into `shape`, and says whether the model is well formed. `model` may be NULL. */
bool tf_open_model(tf_shape *shape, const uint8_t *model, uint32_t size);

/* Returns the size of the work area that one prediction needs. */
static inline size_t tf_prediction_bytes(const tf_shape *shape) { return sizeof(float) * (shape->fixed + shape->each); }

#endif

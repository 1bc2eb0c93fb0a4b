/* The arena is the one block of memory that the application gives. This part owns every boundary in it. */
#ifndef TF_ARENA_H
#define TF_ARENA_H

#include "tf_basics.h"

/* Returns the arena's size in bytes, rounded down to whole floats. */
static inline size_t tf_arena_size(const tf_client *client) { return client->config->arena_size / 4 * 4; }

/* Starts with all of the arena free for training. */
void tf_arena_open(tf_client *client);
/* Places the task's arrays, and evicts a model if it must. Returns NULL, or why they do not fit. */
const char *tf_arena_lay_out(tf_client *client);
/* Drops what is kept from task to task: the layer table, the error-feedback residual and any held weights. */
void tf_arena_forget(tf_training *training);
/* Drops what is kept from task to task, if any of it lies beyond the offset `start`. */
void tf_arena_clear_from(tf_training *training, size_t start);

/* Takes `size` bytes from training's share for a model to be downloaded into, and returns their start. */
uint8_t *tf_arena_reserve_download(tf_client *client, uint32_t size);
/* Moves the downloaded model to the arena's end, over any old one, and returns its new place. */
const uint8_t *tf_arena_keep_download(tf_client *client);
/* Gives back the room of a model that is being downloaded into the arena, or that was refused there. */
void tf_arena_release_download(tf_client *client);
/* Drops any model that lies in the arena, and so gives all of it back to training. */
void tf_arena_evict_model(tf_client *client);

#endif

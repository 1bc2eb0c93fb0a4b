/* What the client is doing about its task, which nearly every part needs to know. */
#ifndef TF_ACTIVITY_H
#define TF_ACTIVITY_H

#include "tf_basics.h"

/* A task is fetched, worked on, and then pending until the gateway's verdict says whether its upload was used. */
enum { TF_IDLE, TF_FETCHING, TF_AT_WORK, TF_PENDING };

static inline bool tf_is_busy(const tf_client *client) {
    return client->activity == TF_FETCHING || client->activity == TF_AT_WORK;
}

/* Says whether a batch of split learning waits at the cut layer, with no word yet of the gateway's reply.
 * The task's download has no size during that time.
 */
static inline bool tf_awaits_split_reply(const tf_client *client) {
    return TF_SPLIT && client->supply.active && !client->supply.size;
}

#endif

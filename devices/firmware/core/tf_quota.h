/* Which samples go into the sums for a head, or into its gradient. */
#ifndef TF_QUOTA_H
#define TF_QUOTA_H

#include "tf_basics.h"

/* No sum is over fewer samples, since it would come close to being one of them. */
#define TF_FEWEST_SUMMED 5

/* Says whether the device has enough samples of a class to sum them. */
static inline bool tf_is_summable(const tf_sums *sums, uint32_t label) {
    return sums->counts[label] >= TF_FEWEST_SUMMED;
}

/* Gives each class its quota, once the samples are counted. Returns how many the pass will take. */
uint32_t tf_set_quotas(tf_client *client);
/* Takes a sample of this class out of its quota, and says whether there was a place left. */
bool tf_take_from_quota(tf_sums *sums, uint32_t label);

#endif

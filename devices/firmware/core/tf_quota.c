/* A rare class gets as many places as a common one. Each takes its first samples in the task's shuffle, so two tasks
 * with the same seed take the same ones.
 */
#include "tf_quota.h"

#include "tf_table.h"

/* A class may take so many samples, however many classes there are. */
#define LEAST_QUOTA 8

uint32_t tf_set_quotas(tf_client *client) {
    tf_sums *sums = &client->training.sums;
    uint32_t classes = client->training.pass.shape.table->outputs;
    uint32_t present = 0;
    for (uint32_t label = 0; label < classes; label++)
        if (sums->counts[label] > 0) present++;
    float quota = (float)tf_max(LEAST_QUOTA, client->task.samples / present);
    float total = 0;
    for (uint32_t label = 0; label < classes; label++) {
        /* Only the fit has a use for a class that is too rare to sum. */
        if (!client->task.fit && !tf_is_summable(sums, label)) continue;
        sums->quotas[label] = sums->counts[label] < quota ? sums->counts[label] : quota;
        total += sums->quotas[label];
    }
    return (uint32_t)total;
}

bool tf_take_from_quota(tf_sums *sums, uint32_t label) { return sums->quotas[label]-- > 0; }

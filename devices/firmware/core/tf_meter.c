/* Watching a task's time and battery, and learning the device's speed and drain from it. */
#include "tf_meter.h"

#define RESERVE_MARGIN 0.002f
/* Work gets this share of the time until the deadline. The rest is for the upload. */
#define SHARE_FOR_WORK 0.9f

tf_power tf_read_power(const tf_config *config) {
    tf_power power = {.charge = -1, .harvest = -1};
    if (config->power) config->power(config->context, &power);
    if (power.charge > 1) power.charge = 1;
    return power;
}

void tf_meter_begin(tf_client *client) {
    tf_meter *meter = &client->meter;
    meter->ends = client->now + tf_milliseconds(SHARE_FOR_WORK * client->task.seconds);
    meter->batch_took = 0;
    meter->operations = meter->seconds = meter->drop = 0;
    meter->charge = -1;
    meter->timing = false;
}

void tf_meter_count(tf_client *client, float operations) {
    client->meter.operations += operations;
    client->meter.timing = true;
}

/* Adds the time of any batch that has ended. A batch lasts until the step after it, since the application's share of
 * the time slows training too.
 */
static void time_batch(tf_meter *meter, uint32_t now) {
    if (meter->timing) {
        meter->batch_took = now - meter->batch_began;
        meter->seconds += (float)meter->batch_took / 1000;
    }
    meter->batch_began = now;
    meter->timing = false;
}

/* Adds the last batch to the estimate of the battery's drain. Any charging starts the estimate afresh. */
static void watch_drain(tf_meter *meter, const tf_power *power) {
    float fall = meter->charge - power->charge;
    if (power->mains || power->charging || power->harvest > 0 || fall < -0.02f) {
        meter->fallen = meter->watched = 0;
    } else if (power->charge < 1) {
        meter->fallen += fall;
        meter->watched += (float)meter->batch_took / 1000;
    }
    if (fall > 0 && !(meter->drop > 0 && meter->drop < fall)) meter->tick = meter->drop = fall;
}

/* One more batch, costing what the last did, must stay above the reserve and within the deadline. */
const char *tf_meter_check(tf_client *client) {
    tf_meter *meter = &client->meter;
    tf_power power = tf_read_power(client->config);
    bool after_batch = meter->timing;
    time_batch(meter, client->now);
    if (power.charge >= 0) {
        if (after_batch && meter->charge >= 0) watch_drain(meter, &power);
        meter->charge = power.charge;
        if (power.charge - 2 * meter->drop <= client->task.reserve + RESERVE_MARGIN)
            return "the battery reached the reserve";
    }
    return tf_due(client->now + meter->batch_took, meter->ends) ? "the deadline came" : NULL;
}

void tf_meter_end(tf_client *client) {
    tf_meter *meter = &client->meter;
    time_batch(meter, client->now);
    float speed = meter->seconds > 0 ? meter->operations / meter->seconds : 0;
    if (speed >= 1 && speed < 1e18f) meter->speed = meter->speed > 0 ? (meter->speed + speed) / 2 : speed;
}

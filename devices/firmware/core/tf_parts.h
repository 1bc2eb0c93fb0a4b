/* The parts of the client, as they see each other. */
#ifndef TF_PARTS_H
#define TF_PARTS_H

#include "tf_pass.h"

/* A task is fetched, worked on, and then pending until its verdict. */
enum { TF_IDLE, TF_FETCHING, TF_AT_WORK, TF_PENDING };
enum { TF_OWES_DECLINE = 1, TF_OWES_RESULT = 2, TF_OWES_REPORT = 4 };

/* A function that returns text has failed, for that reason. NULL is success. */

/* tf_arena.c */
const char *tf_lay_out(tf_client *client);
/* Drops the table, the residual and any weights that are held. */
void tf_forget(tf_lesson *lesson);

/* tf_task.c */
extern const char TF_MISSHAPEN[];
static inline bool tf_suits_samples(const tf_client *client, const tf_shape *shape) {
    return shape->values == client->config->samples.values && shape->targets == client->config->samples.targets;
}
void tf_task_arrived(tf_client *client);
void tf_task_supplied(tf_client *client);
void tf_task_work(tf_client *client);
void tf_task_settle(tf_client *client, bool used);
/* With no reason, the gateway already knows. */
void tf_task_give_up(tf_client *client, const char *reason);

/* tf_lesson.c: work returns true at the end, when there is an upload or a `failure`. */
extern const char TF_BAD_TARGET[];
void tf_lesson_begin(tf_client *client);
bool tf_lesson_work(tf_client *client);

/* tf_holdout.c */
enum { TF_TRAINED_ON, TF_HELD_OUT, TF_UNUSED };
/* Takes every sample in order, and raises the client's `reach` if they are overlapping windows. */
void tf_watch_overlap(tf_client *client, const float *x);
int tf_side_of(const tf_client *client, uint32_t index);

/* tf_survey.c */
/* Says whether a sample has a value beyond the lesson's limit, and notes the greatest value in the survey. */
bool tf_is_beyond(tf_lesson *lesson, const float *x);
void tf_survey_sample(tf_lesson *lesson, const float *x, const float *y);
void tf_note_guesses(tf_lesson *lesson);
/* Writes the sections `guesses` and `inputs`, and returns their end. */
uint8_t *tf_put_survey(tf_lesson *lesson, uint8_t *section);

/* tf_score.c */
static inline uint32_t tf_class_bytes(uint32_t classes, uint32_t bin_bits) {
    return 2 * classes * (classes + (2u << bin_bits));
}
/* The counts by class end where the weights begin. */
uint8_t *tf_class_counts(const tf_lesson *lesson);
uint32_t tf_likeliest(const tf_pass *pass, uint32_t row);
void tf_score_batch(tf_lesson *lesson);

/* tf_split.c */
const char *tf_ask(tf_client *client);
void tf_noted(tf_client *client);
const char *tf_answered(tf_client *client);
static inline bool tf_asks(const tf_client *client) { return TF_SPLIT && client->supply.active && !client->supply.size; }

/* tf_upload.c */
extern const char TF_DIVERGED[];
/* The bytes of the `classes` section that come before its counts: the frame, the name, and two sizes. */
#define TF_CLASSES_HEADER 14
const char *tf_write_upload(tf_client *client);
/* These return the section's end. One that was put may be added to, and closed again. */
uint8_t *tf_put_section(uint8_t *section, const char *name, const void *contents, uint32_t size);
uint8_t *tf_close_section(uint8_t *section, uint8_t *end);

/* tf_meter.c */
tf_power tf_read_power(const tf_config *config);
void tf_meter_begin(tf_client *client);
/* Why another batch may not start. */
const char *tf_meter_check(tf_client *client);
void tf_meter_count(tf_client *client, float operations);
void tf_meter_end(tf_client *client);

/* tf_transfer.c */
void tf_download_begin(tf_client *client, tf_download *download, const tf_digest *blob, uint32_t size, uint8_t *into);
void tf_download_tick(tf_client *client, tf_download *download);
void tf_take_chunk(tf_client *client, const uint8_t *bytes, uint32_t offset, uint32_t size);

/* tf_shelf.c */
void tf_shelf_open(tf_client *client);
void tf_shelf_offered(tf_client *client);
/* Takes the next bytes of a model that goes to storage. */
void tf_shelf_write(tf_client *client, const uint8_t *bytes, uint32_t size);
void tf_shelf_arrived(tf_client *client);
/* Gives the whole arena back to training. */
void tf_shelf_evict(tf_client *client);

/* tf_outbox.c */
void tf_decline(tf_client *client, const char *name, const char *reason);
bool tf_has_mail(const tf_client *client);
void tf_send_mail(tf_client *client);
void tf_report_if_due(tf_client *client);

#endif

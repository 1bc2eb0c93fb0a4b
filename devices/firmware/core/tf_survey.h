/* Statistics of the device's samples, which the gateway compares with the fleet's. */
#ifndef TF_SURVEY_H
#define TF_SURVEY_H

#include "tf_basics.h"

/* Says whether a sample has a value beyond the task's limit, and notes the greatest value in the survey. */
bool tf_is_beyond(tf_training *training, const float *x);
/* Adds one sample to the means, deviations and class counts. */
void tf_survey_sample(tf_training *training, const float *x, const float *y);
/* Records the label and the predicted class of each sample in the batch, while there is room. */
void tf_note_guesses(tf_training *training);
/* Writes the sections `guesses` and `inputs`, and returns their end. */
uint8_t *tf_put_survey(tf_training *training, uint8_t *section);

#endif

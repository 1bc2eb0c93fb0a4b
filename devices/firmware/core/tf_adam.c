/* The first moment lies where SGD keeps its momentum. A moment whose beta is 0 is only the latest gradient's, and so
 * takes no room.
 */
#include "tf_adam.h"

#define EPSILON 1e-8f

void tf_adam_begin(tf_sgd *sgd, float beta2, float *squares, uint32_t parameters) {
    sgd->adam = (tf_adam){.is_on = true, .beta2 = beta2, .biases = {sgd->momentum, beta2}, .squares = squares};
    if (squares) memset(squares, 0, sizeof *squares * parameters);
}

void tf_adam_step(const tf_sgd *sgd, uint32_t at, const float *gradient, uint32_t count, float factor) {
    const tf_adam *adam = &sgd->adam;
    float step = sgd->lr / (1 - adam->biases[0]);
    float unbiasing = 1 / (1 - adam->biases[1]);
    for (uint32_t i = at; i < at + count; i++) {
        float mean = factor * *gradient++;
        float square = mean * mean;
        if (sgd->velocity) mean = sgd->velocity[i] = sgd->momentum * sgd->velocity[i] + (1 - sgd->momentum) * mean;
        if (adam->squares) square = adam->squares[i] = adam->beta2 * adam->squares[i] + (1 - adam->beta2) * square;
        sgd->weights[i] -= sgd->lr * sgd->decay * sgd->weights[i] + step * mean / (sqrtf(square * unbiasing) + EPSILON);
    }
}

void tf_adam_end_step(tf_sgd *sgd) {
    sgd->adam.biases[0] *= sgd->momentum;
    sgd->adam.biases[1] *= sgd->adam.beta2;
}

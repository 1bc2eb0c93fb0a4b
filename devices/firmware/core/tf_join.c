/* Joins: sums, concatenations, gates, and values in another order. Each is a sum of terms.
 *
 * A term walks through three arrays, and adds the product of two to the third. Forward, the third is the join's `z`.
 * Backward, `z` holds a gradient, and the third is the gradient of an operand.
 */
#include "tf_branches.h"
#include "tf_pass.h"

enum { OWN_SIDE = 2, SIDES };

/* Returns how far a walk has gone at the start of a line. A line is all the steps along the innermost axis. */
static uint32_t start_of_line(const tf_walk *walk, const uint32_t *counts, uint32_t line) {
    uint32_t at = walk->start;
    for (int axis = 1; axis < TF_AXES; axis++) {
        at += line % counts[axis] * walk->strides[axis];
        line /= counts[axis];
    }
    return at;
}

/* Adds the products of two of a term's arrays to the one on side `into`, and returns how many there were. */
static uint32_t add_products(const tf_term *term, float *const *arrays, uint32_t into) {
    const uint32_t *counts = term->counts;
    uint32_t lines = counts[1] * counts[2] * counts[3];
    for (uint32_t line = 0; line < lines; line++) {
        float *starts[SIDES];
        uint32_t strides[SIDES];
        for (uint32_t i = 0; i < SIDES; i++) {
            uint32_t side = (into + i) % SIDES;
            starts[i] = arrays[side] + start_of_line(term->walks + side, counts, line);
            strides[i] = term->walks[side].strides[0];
        }
        for (uint32_t i = 0; i < counts[0]; i++)
            starts[0][i * strides[0]] += term->factor * starts[1][i * strides[1]] * starts[2][i * strides[2]];
    }
    return lines * counts[0];
}

/* Takes one sample through a term. With `back`, only the gradient of `pass->value` is added to. */
static uint32_t run_term(const tf_pass *pass, const tf_term *term, uint32_t row, bool back) {
    const tf_shape *shape = &pass->shape;
    float unit = 1;
    float *arrays[SIDES] = {&unit, &unit, tf_z(&pass->view, row, 0)};
    for (uint32_t side = 0; side < OWN_SIDE; side++) {
        uint32_t value = term->operands[side];
        if (value == TF_NO_VALUE) continue;
        arrays[side] = tf_value(pass, value) + row * tf_value_size(shape, shape->table, value);
    }
    if (!back) return add_products(term, arrays, OWN_SIDE);
    uint32_t products = 0;
    for (uint32_t side = 0; side < OWN_SIDE; side++) {
        if (term->operands[side] != pass->value) continue;
        float *operand = arrays[side];
        arrays[side] = tf_carried(pass) + row * tf_value_size(shape, shape->table, pass->value);
        products += add_products(term, arrays, side);
        arrays[side] = operand;
    }
    return products;
}

uint32_t tf_join(const tf_pass *pass, uint32_t row) {
    const tf_table *table = pass->shape.table;
    bool back = pass->phase == TF_LINEAR_BACK;
    uint32_t products = 0;
    if (!back) tf_clear(tf_z(&pass->view, row, 0), tf_volume(&pass->view.stage->mid));
    for (const tf_term *term = tf_terms(table); term < tf_terms_end(table); term++)
        if (term->stage == pass->index) products += run_term(pass, term, row, back);
    return 2 * products;
}

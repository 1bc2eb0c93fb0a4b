/* Top-k sparsification and quantization, with no memory beyond the blob. Each part is one more pass over the vector. */
#include "tf_codec.h"

#define WIDTHS 25
#define FEW_BITS 3

/* The choice of a vector's top k. Entries above `threshold` are chosen, and those at it that come before `ties_end`. */
typedef struct {
    float *vector;
    uint32_t length, count;
    uint32_t threshold, ties_end;
} choice;

static bool chosen(const choice *set, uint32_t at) {
    uint32_t magnitude = tf_magnitude(set->vector[at]);
    return magnitude > set->threshold || (magnitude == set->threshold && at < set->ties_end);
}

/* Chooses the `wanted` greatest entries, finding the threshold four bits at a time. Zeros are never worth sending. */
static void choose(choice *set, uint32_t wanted) {
    uint32_t ties = wanted;
    for (int shift = 28; shift >= 0; shift -= 4) {
        uint32_t counts[16] = {0};
        uint32_t digit = 15;
        for (uint32_t i = 0; i < set->length; i++) {
            uint32_t rest = (tf_magnitude(set->vector[i]) ^ set->threshold) >> shift;
            if (rest < 16) counts[rest]++;
        }
        while (counts[digit] < ties) ties -= counts[digit--];
        set->threshold |= digit << shift;
    }
    set->count = set->threshold ? wanted : wanted - ties;
    for (; set->threshold && ties; set->ties_end++)
        if (tf_magnitude(set->vector[set->ties_end]) == set->threshold) ties--;
}

/* Finds the next block of gaps between listed entries, from `*at` on, and returns how many there are. The chosen
 * entries are listed, or the others if those are fewer.
 */
static uint32_t next_gaps(const choice *set, uint32_t *at, uint32_t *gaps) {
    bool listed = 2 * set->count <= set->length;
    uint32_t count = 0;
    uint32_t gap = 0;
    while (*at < set->length && count < TF_RICE_BLOCK) {
        if (chosen(set, (*at)++) == listed) {
            gaps[count++] = gap;
            gap = 0;
        } else {
            gap++;
        }
    }
    return count;
}

/* Returns the best Rice parameter for a block. The block's bits with it are added to `*apart`, and its bits with each
 * parameter to `together`.
 */
static uint32_t best_width(const uint32_t *gaps, uint32_t count, uint32_t *apart, uint32_t *together) {
    uint32_t best = 0;
    uint32_t least = UINT32_MAX;
    for (uint32_t width = 0; width < WIDTHS; width++) {
        uint32_t quotients = 0;
        for (uint32_t i = 0; i < count; i++) quotients += gaps[i] >> width;
        together[width] += quotients + width * count;
        uint32_t bits = quotients + width * TF_RICE_BLOCK;
        if (bits < least) {
            least = bits;
            best = width;
        }
    }
    *apart += least;
    return best;
}

/* Writes number `at` into `width` bit planes, each of which is `count` bits long. */
static void put_planes(uint8_t *planes, uint32_t at, uint32_t count, uint32_t width, uint32_t number) {
    for (uint32_t place = 0; place < width; place++)
        if (number >> place & 1) tf_set_bit(planes, at + place * count);
}

/* Writes the positions of the chosen entries as Rice-coded gaps, and returns their end.
 * All the gaps share one parameter, unless one for each block is shorter.
 */
static uint8_t *put_positions(const choice *set, uint8_t *out) {
    uint32_t count = tf_min(set->count, set->length - set->count);
    uint32_t blocks = (count + TF_RICE_BLOCK - 1) / TF_RICE_BLOCK;
    out = tf_put32(out, set->count);
    if (!count) return out;

    uint32_t gaps[TF_RICE_BLOCK];
    uint32_t together[WIDTHS] = {0};
    uint32_t apart = 0;
    uint32_t summed_widths = 0;
    uint32_t at = 0;
    for (;;) {
        uint32_t found = next_gaps(set, &at, gaps);
        if (!found) break;
        summed_widths += best_width(gaps, found, &apart, together);
    }
    uint32_t width = 0;
    for (uint32_t other = 1; other < WIDTHS; other++)
        if (together[other] < together[width]) width = other;
    bool in_blocks = together[width] > apart + TF_PARAMETER_BITS * blocks + 8;

    *out++ = (uint8_t)(in_blocks ? TF_IN_BLOCKS : width);
    uint8_t *low = in_blocks ? out + tf_whole_bytes(TF_PARAMETER_BITS * blocks) : out;
    uint8_t *unary = low + tf_whole_bytes(in_blocks ? TF_RICE_BLOCK * summed_widths : count * width);
    uint32_t low_at = 0;
    uint32_t unary_at = 0;
    at = 0;
    for (uint32_t block = 0;; block++) {
        uint32_t found = next_gaps(set, &at, gaps);
        if (!found) break;
        if (in_blocks) {
            width = best_width(gaps, found, &apart, together);
            put_planes(out, block, blocks, TF_PARAMETER_BITS, width);
        }
        for (uint32_t i = 0; i < found; i++) {
            put_planes(low, low_at + i, in_blocks ? TF_RICE_BLOCK : count, width, gaps[i]);
            unary_at += gaps[i] >> width;
            tf_set_bit(unary, unary_at++);
        }
        low_at += TF_RICE_BLOCK * (in_blocks ? width : 1);
    }
    return unary + tf_whole_bytes(unary_at);
}

/* A quantizer maps magnitudes to levels, and levels back to magnitudes. */
typedef struct {
    /* A magnitude's level is `(magnitude - least) / width + half`, rounded down, and at most `highest`. */
    float least, width, half, highest;
    /* A level stands for the magnitude `lowest + level * step`. */
    float lowest, step;
} quantizer;

static uint32_t level_of(const quantizer *levels, float magnitude) {
    float level = levels->width > 0 ? (magnitude - levels->least) / levels->width + levels->half : 0;
    return (uint32_t)(level < levels->highest ? level : levels->highest);
}

/* These sums over the chosen entries are what a least-squares line needs. */
typedef struct {
    uint32_t levels, squared_levels;
    tf_wide magnitudes, products;
} sums;

static void add_up(const choice *set, const quantizer *levels, sums *total) {
    memset(total, 0, sizeof *total);
    for (uint32_t i = 0; i < set->length; i++) {
        if (!chosen(set, i)) continue;
        float magnitude = fabsf(set->vector[i]);
        uint32_t level = level_of(levels, magnitude);
        total->levels += level;
        total->squared_levels += level * level;
        total->magnitudes = tf_wide_add(total->magnitudes, tf_wide_from_magnitude(magnitude, 1));
        total->products = tf_wide_add(total->products, tf_wide_from_magnitude(magnitude, level));
    }
}

/* Fits a quantizer of few bits. A level is as wide as from the least magnitude to the mean, and a least-squares line
 * leads from levels to magnitudes.
 */
static void fit(const choice *set, quantizer *levels) {
    sums total;
    add_up(set, levels, &total);
    tf_wide count = tf_wide_from_whole(set->count);
    tf_wide mean = tf_wide_divide(total.magnitudes, count);
    levels->width = tf_wide_to_float(mean) - levels->least;

    add_up(set, levels, &total);
    tf_wide summed_levels = tf_wide_from_whole(total.levels);
    int64_t spread = (int64_t)set->count * total.squared_levels - (int64_t)total.levels * total.levels;
    tf_wide products = tf_wide_multiply(count, total.products);
    tf_wide rise = tf_wide_subtract(products, tf_wide_multiply(summed_levels, total.magnitudes));
    tf_wide step = spread ? tf_wide_divide(rise, tf_wide_from(spread, 0)) : 0;
    tf_wide mean_level = tf_wide_divide(summed_levels, count);
    levels->lowest = tf_wide_to_float(tf_wide_subtract(mean, tf_wide_multiply(step, mean_level)));
    levels->step = tf_wide_to_float(step);
}

/* Returns the quantizer for the chosen entries. One of the bits is the sign. With more than a few, the levels are
 * spread evenly from the least magnitude to the greatest.
 */
static quantizer quantizer_for(const choice *set, uint32_t bits) {
    quantizer levels = {.least = INFINITY, .highest = (float)((1u << (bits - 1)) - 1)};
    float greatest = 0;
    if (!set->count) return levels;
    for (uint32_t i = 0; i < set->length; i++) {
        float magnitude = fabsf(set->vector[i]);
        if (!chosen(set, i)) continue;
        if (magnitude < levels.least) levels.least = magnitude;
        if (magnitude > greatest) greatest = magnitude;
    }
    if (bits <= FEW_BITS) {
        fit(set, &levels);
    } else {
        levels.width = levels.step = (greatest - levels.least) / levels.highest;
        levels.half = 0.5f;
        levels.lowest = levels.least;
    }
    return levels;
}

uint8_t *tf_encode(float *vector, uint32_t length, tf_wide density, uint32_t bits, uint8_t *blob) {
    choice set = {.vector = vector, .length = length, .count = length};
    uint32_t wanted = tf_max(1, tf_wide_floor(tf_wide_multiply(tf_wide_from_whole(length), density)));
    uint32_t sent = 0;
    bool exact = bits == TF_FLOAT_BITS;
    if (exact && wanted == length) set.ties_end = length;
    else choose(&set, wanted);
    quantizer levels = {0};
    if (!exact) levels = quantizer_for(&set, bits);
    *blob = TF_TOP_K;
    uint8_t *out = put_positions(&set, tf_put32(blob + 1, length));
    *out = (uint8_t)bits;
    out = tf_put32(tf_put32(out + 1, tf_get32(&levels.lowest)), tf_get32(&levels.step));
    for (uint32_t i = 0; i < length; i++) {
        if (!chosen(&set, i)) continue;
        if (exact) {
            tf_put32(out + 4 * sent++, tf_get32(vector + i));
            vector[i] = 0;
            continue;
        }
        uint32_t level = level_of(&levels, fabsf(vector[i]));
        bool negative = vector[i] < 0;
        uint32_t sign = negative ? 1u << (bits - 1) : 0;
        float magnitude = levels.lowest + (float)level * levels.step;
        put_planes(out, sent++, set.count, bits, level | sign);
        vector[i] -= negative ? -magnitude : magnitude;
    }
    return out + tf_whole_bytes(set.count * bits);
}

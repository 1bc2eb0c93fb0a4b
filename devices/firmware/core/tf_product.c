/* A product is computed in tiles of up to four by four results, which stay in registers while their sums run. Eight
 * loads then serve sixteen multiplications.
 *
 * There is one routine, `tiles`. The compiler makes a kernel of it for each size of tile and each layout of the sides.
 */
#include "tf_product.h"

#if TF_FAST
/* These are the layouts of a side. Where floats are neighbours, a load needs no arithmetic on its address. */
typedef enum {
    /* Each vector's values are neighbours: the step is 1. */
    ALONG,
    /* The vectors are neighbours: the gap is 1. */
    ABREAST,
    /* The vectors are abreast, and the step is 1 or -1. They are then a window that slides, and one load serves all. */
    RISING,
    FALLING,
    ANY
} layout;

/* An area is the results of the vectors from `top` up to `bottom` of one side, with those from `left` up to `right`. */
typedef struct {
    const tf_side *a, *b;
    uint32_t top, bottom, left, right;
} area;

/* These write out a statement for each of a tile's vectors or results, so that no register is chosen by a variable. */
#define LANE(lane, name, count, statement) \
    if (lane < count) {                    \
        enum { name = lane };              \
        statement;                         \
    }
#define LANES(...) LANE(0, __VA_ARGS__) LANE(1, __VA_ARGS__) LANE(2, __VA_ARGS__) LANE(3, __VA_ARGS__)

/* The constants that make a kernel. If it `is_flat`, each vector is a single line. */
typedef struct {
    int rows, columns;
    layout a, b;
    bool is_flat;
} form;

/* A reader goes through up to four vectors together. Those that are abreast share the first pointer. */
typedef struct {
    const float *at[4];
    float values[4];
} reader;

TF_INLINE bool slides(layout kind) { return kind == RISING || kind == FALLING; }
TF_INLINE int pointers(int lanes, layout kind) { return kind == ABREAST || slides(kind) ? 1 : lanes; }

TF_INLINE void open_reader(reader *self, const float *at, uint32_t gap, int lanes, layout kind) {
    LANES(i, pointers(lanes, kind), TF_PIN(at); self->at[i] = at; at += gap)
}

TF_INLINE void skip(reader *self, int32_t floats, int lanes, layout kind) {
    LANES(i, pointers(lanes, kind), self->at[i] += floats; TF_PIN(self->at[i]))
}

TF_INLINE void read_next(reader *self, int32_t step, int lanes, layout kind) {
    LANES(i, lanes, self->values[i] = kind == ABREAST ? self->at[0][i] : *self->at[i])
    skip(self, kind == ALONG ? 1 : step, lanes, kind);
}

/* Adds the products of one line, of `count` values. */
TF_INLINE void add_line(float sums[4][4], reader *x, int32_t x_step, reader *y, int32_t y_step, uint32_t count,
                        form kind) {
    if (!slides(kind.b)) {
        do {
            read_next(x, x_step, kind.rows, kind.a);
            read_next(y, y_step, kind.columns, kind.b);
            LANES(i, kind.rows, LANES(j, kind.columns, sums[i][j] += x->values[i] * y->values[j]))
        } while (--count);
        return;
    }
    /* The newest value takes the register of the oldest, so the registers' roles come round in four turns. */
    bool rises = kind.b == RISING;
    LANES(j, 3, y->values[rises ? j : j + 1] = y->at[0][rises ? j : j + 1])
    if (rises) y->at[0] += 3;
#define TURN(turn)                                                                                          \
    y->values[rises ? (turn + 3) % 4 : (4 - turn) % 4] = *y->at[0];                                         \
    skip(y, rises ? 1 : -1, 1, kind.b);                                                                     \
    read_next(x, x_step, 4, kind.a);                                                                        \
    LANES(i, 4, LANES(j, 4, sums[i][j] += x->values[i] * y->values[(rises ? j + turn : j + 4 - turn) % 4])) \
    TF_PIN(count);                                                                                          \
    if (!--count) return
    for (;;) {
        TURN(0);
        TURN(1);
        TURN(2);
        TURN(3);
    }
}

/* Runs a statement with `cell` at each of a tile's results, in an array whose rows and columns have those gaps. */
#define EACH_CELL(type, start, row_gap, column_gap, statement)                  \
    do {                                                                        \
        type *line = start, *cell;                                              \
        if ((kind.is_flat || slides(kind.b)) && column_gap == 1) {              \
            LANES(i, kind.rows, {                                               \
                TF_PIN(line);                                                   \
                LANES(j, kind.columns, cell = line + j; statement)              \
                line += row_gap;                                                \
            })                                                                  \
            break;                                                              \
        }                                                                       \
        LANES(i, kind.rows, {                                                   \
            cell = line;                                                        \
            LANES(j, kind.columns, TF_PIN(cell); statement; cell += column_gap) \
            line += row_gap;                                                    \
            TF_PIN(line);                                                       \
        })                                                                      \
    } while (0)

/* Computes the tile whose first result is that of vectors `row` and `column`. */
TF_INLINE void tile(const tf_product *product, const tf_side *a, const tf_side *b, uint32_t row, uint32_t column,
                    form kind) {
    float sums[4][4];
    if (product->from) {
        const float *from = product->from + row * a->from_gap + column * b->from_gap;
        EACH_CELL(const float, from, a->from_gap, b->from_gap, sums[i][j] = *cell);
    } else {
        LANES(i, kind.rows, LANES(j, kind.columns, sums[i][j] = 0))
    }
    const float *a_block = a->at + row * a->gap;
    const float *b_block = b->at + column * b->gap;
    int32_t a_to_line = a->line - (int32_t)product->count * a->step;
    int32_t b_to_line = b->line - (int32_t)product->count * b->step - (kind.b == RISING ? 3 : 0);
    for (uint32_t blocks = kind.is_flat ? 1 : product->blocks;; a_block += a->block, b_block += b->block) {
        reader x, y;
        open_reader(&x, a_block, a->gap, kind.rows, kind.a);
        open_reader(&y, b_block, b->gap, kind.columns, kind.b);
        for (uint32_t lines = kind.is_flat ? 1 : product->lines;;) {
            add_line(sums, &x, a->step, &y, b->step, product->count, kind);
            if (!--lines) break;
            /* The rising kernel is chosen only where the lines of `a` join up. */
            if (kind.b != RISING) skip(&x, a_to_line, kind.rows, kind.a);
            skip(&y, b_to_line, kind.columns, kind.b);
        }
        if (!--blocks) break;
    }
    float *to = product->to + row * a->to_gap + column * b->to_gap;
    EACH_CELL(float, to, a->to_gap, b->to_gap, *cell = sums[i][j]);
}

/* Computes an area that is a whole number of tiles. */
TF_INLINE void tiles(const tf_product *product, const area *part, form kind) {
    uint32_t row = part->top;
    uint32_t column = part->left;
    do {
        TF_PIN(row);
        TF_PIN(column);
        tile(product, part->a, part->b, row, column, kind);
        column += (uint32_t)kind.columns;
        if (column < part->right) continue;
        column = part->left;
        row += (uint32_t)kind.rows;
    } while (row < part->bottom);
}

typedef void kernel(const tf_product *product, const area *part);
#define KERNEL(name, ...) \
    TF_ONCE static void name(const tf_product *product, const area *part) { tiles(product, part, (form){__VA_ARGS__}); }

KERNEL(flat_along, 4, 4, ALONG, ALONG, true)
KERNEL(flat_abreast, 4, 4, ABREAST, ABREAST, true)
KERNEL(flat_mixed, 4, 4, ALONG, ABREAST, true)
KERNEL(rising, 4, 4, ALONG, RISING, false)
KERNEL(falling, 4, 4, ALONG, FALLING, false)
KERNEL(along_4x4, 4, 4, ALONG, ALONG, false)
KERNEL(along_4x3, 4, 3, ALONG, ALONG, false)
KERNEL(along_4x2, 4, 2, ALONG, ALONG, false)
KERNEL(along_4x1, 4, 1, ALONG, ALONG, false)
KERNEL(along_1x1, 1, 1, ALONG, ALONG, false)
KERNEL(strided_4x4, 4, 4, ALONG, ANY, false)
KERNEL(strided_4x1, 4, 1, ALONG, ANY, false)
KERNEL(any_4x4, 4, 4, ANY, ANY, false)
KERNEL(any_4x3, 4, 3, ANY, ANY, false)
KERNEL(any_4x2, 4, 2, ANY, ANY, false)
KERNEL(any_4x1, 4, 1, ANY, ANY, false)
KERNEL(any_1x1, 1, 1, ANY, ANY, false)

/* Returns the fastest kernel for tiles of four vectors of `a`, and so many of `b`. */
static kernel *choose(const tf_product *product, const tf_side *a, const tf_side *b, uint32_t columns) {
    static kernel *const FOR_ALONG[] = {along_4x1, along_4x2, along_4x3, along_4x4};
    static kernel *const FOR_STRIDED[] = {strided_4x1, any_4x2, any_4x3, strided_4x4};
    static kernel *const FOR_ANY[] = {any_4x1, any_4x2, any_4x3, any_4x4};
    if (columns == 4 && product->lines == 1 && product->blocks == 1) {
        if (a->gap == 1 && b->gap == 1) return flat_abreast;
        if (a->step == 1 && b->step == 1) return flat_along;
        if (a->step == 1 && b->gap == 1) return flat_mixed;
    }
    if (columns == 4 && a->step == 1 && b->gap == 1) {
        if (b->step == 1 && a->line == (int32_t)product->count) return rising;
        if (b->step == -1) return falling;
    }
    if (a->step != 1) return FOR_ANY[columns - 1];
    return b->step == 1 ? FOR_ALONG[columns - 1] : FOR_STRIDED[columns - 1];
}

/* Computes an area whose rows are a multiple of four, in tiles of so many columns. */
static void cover(const tf_product *product, const area *part, uint32_t columns) {
    choose(product, part->a, part->b, columns)(product, part);
}

/* Lines cost less than blocks. */
static void make_lines_of_blocks(tf_product *product) {
    product->a.line = product->a.block;
    product->b.line = product->b.block;
    product->lines = product->blocks;
    product->blocks = 1;
}

/* Whole tiles come first, then the narrower ones along two edges, and then the corner that those leave. */
void tf_multiply(tf_product *product) {
    if (product->lines == 1) make_lines_of_blocks(product);
    const tf_side *a = &product->a;
    const tf_side *b = &product->b;
    uint32_t rows = a->size & ~3u;
    uint32_t columns = b->size & ~3u;
    if (rows && columns) cover(product, &(area){a, b, 0, rows, 0, columns}, 4);
    if (rows && columns < b->size) cover(product, &(area){a, b, 0, rows, columns, b->size}, b->size - columns);
    if (rows == a->size) return;
    if (columns) cover(product, &(area){b, a, 0, columns, rows, a->size}, a->size - rows);
    if (columns == b->size) return;
    kernel *single = a->step == 1 && b->step == 1 ? along_1x1 : any_1x1;
    single(product, &(area){a, b, rows, a->size, columns, b->size});
}
#endif

/* The fast kernels take a plane through the gain, activation and pool in one loop. tf_planes.c has the small ones.
 *
 * There is one routine, `sweep`. The compiler makes a kernel of it for each common window, with and without a ReLU.
 */
#include "tf_filter.h"
#include "tf_pass.h"

#if TF_FAST
enum { FORWARD, GATE, SPREAD };

/* A plan is for so many planes, which start a gap apart. Going back, `out` is the gradient of the output. */
typedef struct {
    const tf_stage *stage;
    float *z, *out;
    uint32_t planes, z_gap, out_gap;
    /* A plane of that `width` has so many `lines` and `columns` of windows. */
    uint32_t width, lines, columns;
    /* With no activation, the slope is 1. */
    float gain, shift, slope;
    tf_flow flow;
    /* Unless the windows cover each place exactly once, a plane's gradient is first added up here. Else it is NULL. */
    float *sums;
} plan;

/* A window of a pool is `high` by `wide` places from `z` on. If it `is_fixed`, those are constants of at most 2. */
typedef struct {
    float *z;
    uint32_t high, wide;
    bool is_fixed;
} window;

/* Runs a statement with `at` at each place of a window, from the `first` on. A fixed one needs no loop. */
#define EACH_PLACE(first, statement)                                                        \
    do {                                                                                    \
        float *at = under.z;                                                                \
        if (under.is_fixed) {                                                               \
            if (first == 0) statement;                                                      \
            if (under.wide > 1 && (at = under.z + 1, true)) statement;                      \
            if (under.high > 1 && (at = under.z + self->width, true)) statement;            \
            if (under.high > 1 && (at = under.z + self->width + 1, true)) statement;        \
            break;                                                                          \
        }                                                                                   \
        for (uint32_t lines = under.high; lines; lines--, at += self->width - under.wide) { \
            float *end = at + under.wide;                                                   \
            do statement;                                                                   \
            while (++at != end);                                                            \
        }                                                                                   \
    } while (0)

TF_INLINE float activated(const plan *self, float x, bool is_relu) {
    if (!is_relu) return tf_activated(self->stage, x);
    return x < 0 ? x * self->slope : x;
}

/* Takes a gradient back through the activation at `x`. */
TF_INLINE float gated(const plan *self, float gradient, float x, bool is_relu) {
    if (!is_relu) return gradient * tf_derivative(self->stage, x);
    return x > 0 ? gradient : gradient * self->slope;
}

/* Returns the gradient that comes to a place through the norm's statistics. */
TF_INLINE float through_norm(const plan *self, float z) { return self->flow.offset - self->flow.along * z; }

TF_INLINE void add_to_sums(plan *self, float gradient, float z) {
    self->flow.sum += gradient;
    self->flow.dot += gradient * z;
}

/* Does one window of a max pool, or one value with no pool. GATE leaves in `out` the gradient before the activation. */
TF_INLINE void take_greatest(plan *self, window under, float *out, int job, bool is_relu) {
    float *best = under.z;
    float chosen = *best;
    float greatest = self->gain * chosen;
    EACH_PLACE(1, self->gain * *at > greatest ? (void)(greatest = self->gain * (chosen = *(best = at))) : (void)0);
    if (job == FORWARD) {
        *out = activated(self, greatest + self->shift, is_relu);
    } else if (job == GATE) {
        *out = gated(self, *out, greatest + self->shift, is_relu);
        add_to_sums(self, *out, chosen);
    } else if (!under.is_fixed && self->sums) {
        self->sums[best - self->z] += *out;
    } else {
        float gradient = self->flow.gain * *out;
        EACH_PLACE(0, *at = through_norm(self, *at));
        *best += gradient;
    }
}

/* Does one window of a mean pool. */
TF_INLINE void take_mean(plan *self, window under, float *out, int job, bool is_relu) {
    const tf_window *pool = self->stage->pool;
    bool counts_padding = self->stage->pooling == TF_MEAN_OF_WINDOW;
    float size = (float)(counts_padding ? (uint32_t)pool[0].size * pool[1].size : under.high * under.wide);
    if (job == FORWARD) {
        float sum = 0;
        EACH_PLACE(0, sum += activated(self, self->gain * *at + self->shift, is_relu));
        *out = sum / size;
        return;
    }
    float each = *out / size;
#define GRADIENT gated(self, each, self->gain * *at + self->shift, is_relu)
    if (job == GATE) EACH_PLACE(0, add_to_sums(self, GRADIENT, *at));
    else if (self->sums) EACH_PLACE(0, self->sums[at - self->z] += GRADIENT);
    else EACH_PLACE(0, *at = self->flow.gain * GRADIENT + through_norm(self, *at));
}

/* Does one plane, whose windows are all `high` by `wide`, and cover each place once. */
TF_INLINE void sweep_fixed(plan *self, int job, uint32_t high, uint32_t wide, bool is_relu) {
    float *z = self->z;
    float *out = self->out;
    uint32_t lines = high > 1 ? self->lines : 1;
    do {
        uint32_t columns = high > 1 ? self->columns : self->lines * self->columns;
        do {
            take_greatest(self, (window){z, high, wide, true}, out++, job, is_relu);
            z += wide;
            TF_PIN(z);
        } while (--columns);
        z += self->width;
    } while (--lines);
}

/* Does one plane, whose windows may have any size, overlap, or reach beyond it. */
TF_INLINE void sweep_any(plan *self, int job, bool is_mean, bool is_relu) {
    const tf_stage *stage = self->stage;
    uint32_t plane = tf_plane(&stage->mid);
    float *out = self->out;
    if (job == SPREAD && self->sums) tf_clear(self->sums, plane);
    for (uint32_t line = 0; line < self->lines; line++) {
        tf_range y = tf_covered(stage->pool, line, stage->mid.height, self->lines);
        for (uint32_t column = 0; column < self->columns; column++, out++) {
            tf_range x = tf_covered(stage->pool + 1, column, self->width, self->columns);
            if (y.from >= y.to || x.from >= x.to) {
                *out = 0;
                continue;
            }
            window under = {self->z + y.from * self->width + x.from, y.to - y.from, x.to - x.from, false};
            if (is_mean) take_mean(self, under, out, job, is_relu);
            else take_greatest(self, under, out, job, is_relu);
        }
    }
    if (job != SPREAD || !self->sums) return;
    const float *sum = self->sums;
    for (float *z = self->z, *end = z + plane; z != end; z++) *z = self->flow.gain * *sum++ + through_norm(self, *z);
}

/* Does all the planes. Their windows are `high` by `wide`, or with zeros for those of any size. */
TF_INLINE void sweep(plan *given, int job, uint32_t high, uint32_t wide, bool is_mean, bool is_relu) {
    plan self = *given; /* This copy stays in registers, since no store can change it. */
    for (; self.planes; self.planes--, self.z += self.z_gap, self.out += self.out_gap) {
        if (high) sweep_fixed(&self, job, high, wide, is_relu);
        else sweep_any(&self, job, is_mean, is_relu);
    }
    if (job == GATE) given->flow = self.flow;
}

typedef void kernel(plan *given, int job);
#define KERNEL(name, ...)                                       \
    TF_ONCE static void name(plan *given, int job) {            \
        if (job == FORWARD) sweep(given, FORWARD, __VA_ARGS__); \
        else if (job == GATE) sweep(given, GATE, __VA_ARGS__);  \
        else sweep(given, SPREAD, __VA_ARGS__);                 \
    }

KERNEL(relu_alone, 1, 1, false, true)
KERNEL(relu_max_of_pair, 1, 2, false, true)
KERNEL(relu_max_of_square, 2, 2, false, true)
KERNEL(relu_max, 0, 0, false, true)
KERNEL(relu_mean, 0, 0, true, true)
KERNEL(other_alone, 1, 1, false, false)

/* Beside the calls of another activation, a choice for each window costs little. */
TF_ONCE static void other_pooled(plan *given, int job) {
    sweep(given, job, 0, 0, given->stage->pooling != TF_MAX_POOL, false);
}

/* Returns the size of a pool's windows along one axis if they cover each input exactly once, and otherwise 0. */
static uint32_t even_size(const tf_window *pool, uint32_t inputs, uint32_t outputs) {
    uint32_t size = inputs / outputs;
    bool is_even = !pool->stride || (!pool->pad && pool->size == size && (pool->stride == size || outputs == 1));
    return is_even && size * outputs == inputs ? size : 0;
}

/* Chooses the kernel, and fits the plan to it. */
static kernel *choose(const tf_pass *pass, plan *self) {
    const tf_stage *stage = self->stage;
    bool is_relu = stage->activation <= TF_RELU;
    if (!stage->pooling) {
        if (self->z_gap == pass->view.plane) { /* The planes join up. */
            self->lines *= self->planes;
            self->planes = 1;
        }
        return is_relu ? relu_alone : other_alone;
    }
    uint32_t high = even_size(stage->pool, stage->mid.height, stage->out.height);
    uint32_t wide = even_size(stage->pool + 1, stage->mid.width, stage->out.width);
    if (!high || !wide) self->sums = pass->work;
    if (!is_relu) return other_pooled;
    if (stage->pooling != TF_MAX_POOL) return relu_mean;
    if (wide == 2 && high == 1) return relu_max_of_pair;
    return wide == 2 && high == 2 ? relu_max_of_square : relu_max;
}

static void run(const tf_pass *pass, int job, const tf_planes *planes, tf_flow *flow) {
    const tf_view *view = &pass->view;
    const tf_stage *stage = view->stage;
    uint32_t channels = stage->mid.channels;
    uint32_t apart = planes->next_row ? channels : 1;
    float *out = job == FORWARD ? view->out : tf_carried(pass);
    plan self = {
        .stage = stage,
        .z = tf_z(view, pass->index < pass->shape.eager_stages ? 0 : planes->row, planes->channel),
        .out = out + (planes->row * channels + planes->channel) * view->pooled,
        .planes = planes->count,
        .z_gap = apart * view->plane,
        .out_gap = apart * view->pooled,
        .width = stage->mid.width,
        .lines = stage->out.height,
        .columns = stage->out.width,
        .gain = tf_entry(pass, TF_GAIN, planes->channel),
        .shift = tf_entry(pass, TF_SHIFT, planes->channel),
        .slope = stage->activation == TF_RELU ? stage->slope : 1,
        .flow = *flow,
        .sums = NULL,
    };
    choose(pass, &self)(&self, job);
    if (job == GATE) *flow = self.flow;
}

/* Applies any dropout to some planes of the stage's output, or of its gradient. */
static void drop(const tf_pass *pass, const tf_planes *planes, float *values) {
    if (pass->mode != TF_TRAIN || !(pass->view.stage->dropout > 0)) return;
    TF_EACH_PLANE(plane, *planes) tf_drop(pass, values, plane.row, plane.channel);
}

void tf_planes_forward(const tf_pass *pass, const tf_planes *planes) {
    tf_flow unused = {0, 0, 1, 0, 0};
    run(pass, FORWARD, planes, &unused);
    drop(pass, planes, pass->view.out);
}

void tf_planes_gate(const tf_pass *pass, const tf_planes *planes, tf_flow *flow) {
    const tf_stage *stage = pass->view.stage;
    drop(pass, planes, tf_carried(pass));
    /* A mean pool leaves the carried gradient as it is, so without a norm there is nothing to find. */
    if (stage->norm || stage->pooling <= TF_MAX_POOL) run(pass, GATE, planes, flow);
}

void tf_planes_spread(const tf_pass *pass, const tf_planes *planes, tf_flow *flow) { run(pass, SPREAD, planes, flow); }
#endif

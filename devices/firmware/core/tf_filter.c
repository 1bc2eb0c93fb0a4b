#include "tf_filter.h"

TF_ONCE tf_span tf_inside(int32_t start, uint32_t step, uint32_t most, int32_t inputs) {
    uint32_t from = start < 0 ? ((uint32_t)-start + step - 1) / step : 0;
    uint32_t to = start < inputs ? tf_min(most, ((uint32_t)(inputs - start) + step - 1) / step) : 0;
    return (tf_span){from, to > from ? to - from : 0, (uint32_t)start + from * step};
}

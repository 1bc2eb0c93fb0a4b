#include "tf_reasons.h"

const char TF_MISSHAPEN[] = "its samples do not have the model's shape";
const char TF_BAD_TARGET[] = "a sample's target is not one of the job's classes, or not finite";
const char TF_DIVERGED[] = "training diverged; lower train.lr, or scale the input with data.mean and data.std";

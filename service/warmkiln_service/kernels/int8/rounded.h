// Rounded tokens, as one kernel hands them to the next: each row has its channels in int8, and
// then its scale in fp32.
#pragma once

#include <cstring>

#include "../tensors.h"

namespace {

constexpr int64_t kScaleBytes = 16;  // with zeros, so that every row is aligned

}  // namespace

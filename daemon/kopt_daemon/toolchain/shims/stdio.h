#pragma once
#include <kopt_std.h>

namespace std {
using ::printf;
}

#pragma once
#include <kopt_std.h>

#ifndef NULL
#define NULL 0
#endif
#ifndef offsetof
#define offsetof(type,member) (reinterpret_cast<size_t>(&static_cast<type*>(nullptr)->member))
#endif
#ifndef RAND_MAX
#define RAND_MAX 2147483647
#endif

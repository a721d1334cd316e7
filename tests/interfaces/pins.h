/* Compile-time checks that what we declare by hand agrees with a library's own header. */
#ifndef NF_TESTS_INTERFACES_PINS_H
#define NF_TESTS_INTERFACES_PINS_H

#include <stddef.h>

/* This warning compares the parameters' count and sizes, and takes all pointers as alike. */
#pragma GCC diagnostic error "-Wcast-function-type"

#define PIN_FUNCTION(type, name) _Static_assert(sizeof((__typeof__(type) *)(name)) != 0, #name)

#define PIN_VALUE(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)

#define PIN_SIZE(ours, theirs)                                                                     \
    _Static_assert(sizeof(ours) == sizeof(theirs) && _Alignof(ours) == _Alignof(theirs), #ours)

#define PIN_FIELD(ours, our_field, theirs, their_field)                                            \
    _Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                   \
                       sizeof(__typeof__(((ours *)0)->our_field)) ==                               \
                           sizeof(__typeof__(((theirs *)0)->their_field)),                         \
                   #our_field)

#endif

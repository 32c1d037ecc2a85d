/* The __sync builtins, on maps and on the context. */
#include "test.h"

uint64_t wide[2];
uint32_t narrow[3];

#define EACH(p, value) \
    FOLD(__sync_fetch_and_add(p, value)); \
    FOLD(__sync_fetch_and_or(p, value >> 3)); \
    FOLD(__sync_fetch_and_and(p, ~(value >> 5))); \
    FOLD(__sync_fetch_and_xor(p, sum)); \
    FOLD(__sync_val_compare_and_swap(p, *p ^ (sum & 1), value)); \
    FOLD(__sync_lock_test_and_set(p, sum)); \
    FOLD(__sync_fetch_and_sub(p, value))

uint64_t entry(union context *c)
{
    uint64_t sum = 0, a = c->u64[0];
    __sync_fetch_and_add(&wide[a % 2], a);
    __sync_fetch_and_add(&narrow[a % 3], a);
#if CPU >= 3
    EACH(&wide[a % 2], a);
    EACH(&narrow[a % 3], a);
    EACH(&c->u64[2], a);
    EACH(&c->u32[7], a);
#endif
    FOLD(wide[0]), FOLD(wide[1]), FOLD(narrow[0]), FOLD(narrow[1]), FOLD(narrow[2]);
    return sum;
}

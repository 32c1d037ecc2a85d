/* Static, global and recursive functions, helpers, and pointers into a caller's stack. */
#include "test.h"

struct pair {
    uint64_t key;
    uint16_t index;
};

static NOINLINE void swap(struct pair *a, struct pair *b)
{
    struct pair kept = *a;
    *a = *b;
    *b = kept;
}

NOINLINE void sort(struct pair *pairs, int count)
{
    for (int i = 1; i < count; i++)
        for (int j = i; j > 0 && pairs[j - 1].key > pairs[j].key; j--)
            swap(&pairs[j - 1], &pairs[j]);
}

static NOINLINE uint64_t tree(uint64_t seed, unsigned depth)
{
    if (!depth)
        return mix(seed, 1, seed >> 7, -2, 3);
    return mix(tree(seed + 1, depth - 1), tree(seed * 3, depth - 1), seed, depth, 0);
}

uint64_t entry(union context *c)
{
    struct pair pairs[8];
    for (int i = 0; i < 8; i++)
        pairs[i].key = c->u64[i], pairs[i].index = i;
    sort(pairs, 8);
    uint64_t sum = tree(c->u64[0], c->u8[8] % 7u);
    for (int i = 0; i < 8; i++)
        c->u64[i] = pairs[i].key, FOLD(pairs[i].index);
    return sum;
}

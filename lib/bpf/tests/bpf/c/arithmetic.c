/* Every width and sign, and the changes between them. */
#include "test.h"

#define COMPARE(type) \
    static NOINLINE int compare_##type(type a, type b) \
    { \
        return (a < b) | (a <= b) << 1 | (a == b) << 2 | (a > 77) << 3 | (b >= 1000) << 4; \
    }

COMPARE(uint64_t) COMPARE(int64_t) COMPARE(uint32_t) COMPARE(int32_t) COMPARE(int16_t)

static NOINLINE uint64_t wide(uint64_t sum, uint64_t a, uint64_t b)
{
    FOLD(a - b), FOLD(a * b), FOLD(-a), FOLD(~a & b), FOLD(a | 0xffffffff80000000);
    FOLD(a << (b & 63)), FOLD(a >> (b & 63)), FOLD((int64_t)a >> (b & 63));
    FOLD(a / (b | 1)), FOLD(b % (a | 1)), FOLD(a / 1000), FOLD(b % 77);
    FOLD(__builtin_bswap64(a)), FOLD(__builtin_popcountll(b));
    return sum;
}

static NOINLINE uint64_t narrow(uint64_t sum, uint32_t a, uint32_t b)
{
    FOLD(a + b), FOLD(a * b), FOLD(-a), FOLD(a ^ 0x80000001);
    FOLD(a << (b & 31)), FOLD(a >> (b & 31)), FOLD((int32_t)a >> (b & 31));
    FOLD(a / (b | 1)), FOLD(b % (a | 1)), FOLD(a % 0xfffffff1);
    FOLD(__builtin_bswap32(a)), FOLD(__builtin_bswap16(b));
    FOLD((int8_t)a), FOLD((int16_t)b), FOLD((int32_t)(a - b));
    return sum;
}

static NOINLINE uint64_t compare(uint64_t sum, union context *c)
{
    FOLD(compare_uint64_t(c->u64[0], c->u64[1])), FOLD(compare_int64_t(c->s64[2], c->s64[3]));
    FOLD(compare_uint32_t(c->u32[1], c->u32[3])), FOLD(compare_int32_t(c->s32[5], c->s32[7]));
    FOLD(compare_int16_t(c->s8[7], c->s16[11]));
    return sum;
}

uint64_t entry(union context *c)
{
    uint64_t sum = compare(narrow(wide(0, c->u64[0], c->u64[1]), c->u32[4], c->u32[6]), c);
    FOLD(c->s8[33]), FOLD(c->s16[17]), FOLD(c->s32[9]);
#if CPU >= 4
    FOLD(c->s64[5] / (c->s64[6] & ~3l | 2)), FOLD(c->s64[6] % (c->s64[5] & ~3l | 2));
    FOLD(c->s32[10] / (c->s32[12] & ~3 | 2)), FOLD(c->s32[14] % -7);
#endif
    c->u8[1] = sum, c->u16[3] = sum >> 8, c->u32[3] = -5, c->s64[7] = -6;
    return sum;
}

/* CPU is the number in -mcpu, for the native build as well. */
#include <stdint.h>

#define NOINLINE __attribute__((noinline))
#define FOLD(value) (sum = (sum ^ sum >> 29) * 0x9e3779b97f4a7c15 + (uint64_t)(value))

union context {
    uint64_t u64[8];
    int64_t s64[8];
    uint32_t u32[16];
    int32_t s32[16];
    uint16_t u16[32];
    int16_t s16[32];
    uint8_t u8[64];
    int8_t s8[64];
};

uint64_t mix(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
uint64_t entry(union context *c);

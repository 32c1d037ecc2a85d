/* Variables of each kind, which carry state from run to run, and addresses within data. */
#include "test.h"

uint64_t zeroed[16];
uint32_t preset[5] = {1, 2, 3};
static uint8_t bytes[13];
static int16_t halves[3] = {-1, 2, -3};
static uint64_t others[4] = {9};
static struct __attribute__((packed)) {
    uint8_t tag;
    uint64_t value;
} packed[3];

const uint16_t primes[] = {2, 3, 5, 7, 11, 13, 17, 19};
static const int8_t steps[] = {-3, 5, -7, 11};
static const char *const words[] = {"zero", "one!", "two!", "three"};
static uint64_t *const places[] = {&zeroed[3], others, &others[2]};
uint64_t *cursor = zeroed + 16;

static NOINLINE uint64_t choose(unsigned which)
{
    switch (which) {
    case 0: return 17;
    case 1: return 0x123456789;
    case 2: return 4;
    case 3: return -9;
    case 5: return 1000;
    default: return which;
    }
}

uint64_t entry(union context *c)
{
    static uint32_t runs;
    uint64_t sum = ++runs, a = c->u64[0], b = c->u64[1];
    const uint32_t local[] = {5, 4, 9, 1, 7, 7, 2, 8};
    FOLD(zeroed[a % 16] += b), FOLD(preset[b % 5] ^= a);
    FOLD(bytes[a % 13] += b), FOLD(halves[b % 3] ^= a);
    FOLD(packed[a % 3].value += b), FOLD(packed[b % 3].tag++);
    FOLD(primes[a % 8]), FOLD(steps[b % 4]), FOLD(words[a % 4][b % 5]), FOLD(local[b % 8]);
    FOLD(*places[a % 3] += sum), FOLD(*--cursor), FOLD(choose(b % 8));
    if (cursor == zeroed)
        cursor += 16;
    return sum;
}

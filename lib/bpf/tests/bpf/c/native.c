/* Runs a program on each context in its input. */
#include <stdio.h>

#include "test.h"

uint64_t mix(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e)
{
    return (((a * 31 + b) * 31 + c) * 31 + d) * 31 + e;
}

int main(void)
{
    union context c;
    while (fread(&c, sizeof c, 1, stdin)) {
        uint64_t result = entry(&c);
        fwrite(&c, sizeof c, 1, stdout);
        fwrite(&result, sizeof result, 1, stdout);
    }
}

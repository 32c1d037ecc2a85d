/* Refuses writes to up to eight ranges. `vblk classifier set DISK ranges 0 1M 4M` protects the 4 MiB
 * from 1 MiB on; the next range has the index 2. */
#include "vblk.h"

#define RANGES 8

struct {
    u64 start, len;
} ranges[RANGES];
u64 refused;

int classify(struct vblk_request *r)
{
    for (int i = 0; r->op != VBLK_READ && i < RANGES; i++) {
        u64 start = ranges[i].start, len = ranges[i].len;
        /* Written so that no sum can wrap. */
        if (len && (r->offset < start ? start - r->offset < r->len : r->offset - start < len)) {
            refused++;
            return VBLK_READ_ONLY;
        }
    }
    vblk_send(0, r->offset);
    return VBLK_FORWARD;
}

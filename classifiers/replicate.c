/* Writes to every node, and reads from the first that answers. Unlike a mirror it keeps no record
 * of what a node has missed: a write that fails on one fails, and a crash can leave them different
 * where writes were in flight. */
#include "vblk.h"

/* How many reads each node has failed. */
u64 read_errors[4];

int classify(struct vblk_request *r)
{
    if (r->op != VBLK_READ) {
        /* After a discard, each node could read as something else. */
        if (r->op == VBLK_DISCARD)
            vblk_send_as(VBLK_UNMAP);
        for (u32 node = 0; node < r->nodes; node++)
            vblk_send(node, r->offset);
        return VBLK_FORWARD;
    }
    if (r->hop > 0) {
        if (r->status == VBLK_OK)
            return VBLK_OK;
        read_errors[r->hop - 1]++;
        if (r->hop == r->nodes)
            return r->status;
    }
    vblk_send(r->hop, r->offset);
    return VBLK_CALL_AGAIN;
}

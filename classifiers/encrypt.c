/* Routes all of a disk through crypt but for its start, where a boot loader can then live.
 * `on` lists a crypt node, which gives the disk its size, and then a node for the clear part. */
#include "vblk.h"

#ifndef CLEAR_MIB
#define CLEAR_MIB 1
#endif

VBLK_BOUNDARY(1 << 20);

enum { CRYPT, CLEAR };

int classify(struct vblk_request *r)
{
    vblk_send(r->offset >> 20 < CLEAR_MIB ? CLEAR : CRYPT, r->offset);
    return VBLK_FORWARD;
}

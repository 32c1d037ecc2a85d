/* Changes nothing. */
#include "vblk.h"

int classify(struct vblk_request *r)
{
    vblk_send(0, r->offset);
    return VBLK_FORWARD;
}

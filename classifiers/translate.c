/* A four-way set-associative cache of a function's address map. `on` lists the function, and then
 * the node that it sits on. A hit goes straight there. A miss goes to the function, which serves
 * it and feeds back {VALID | WRITABLE or less, the cluster's offset below}.
 *
 * Nothing takes a line away but replacement, so the function must never move a cluster that it has
 * told of, nor answer for one before its place is durable enough to be written to. */
#include "vblk.h"

#define CLUSTER (64 << 10)
#define SETS 1024
#define WAYS 4

VBLK_BOUNDARY(CLUSTER);

enum { FUNCTION, BELOW };
enum { VALID = 1, WRITABLE = 2, RECENT = 4, FLAGS = 7 };

/* The tag is a cluster's own offset, with flags in its low bits. */
struct line {
    u64 tag, below;
} lines[SETS][WAYS];
u64 hits, misses;

/* Marks a line as recently used. When all are, the others start over. */
static void touch(struct line *set, int way)
{
    u64 all = RECENT;
    set[way].tag |= RECENT;
    for (int i = 0; i < WAYS; i++)
        all &= set[i].tag;
    for (int i = 0; all && i < WAYS; i++)
        if (i != way)
            set[i].tag &= ~(u64)RECENT;
}

int classify(struct vblk_request *r)
{
    u64 within = r->offset % CLUSTER, cluster = r->offset - within;
    struct line *set = lines[cluster / CLUSTER % SETS];
    int way = 0;
    while (way < WAYS && !((set[way].tag & ~(u64)FLAGS) == cluster && set[way].tag & VALID))
        way++;

    if (r->hop > 0) {
        if (r->status == VBLK_OK && r->feedback[0] & VALID) {
            if (way == WAYS)
                for (way = 0; way < WAYS - 1 && set[way].tag & RECENT;)
                    way++;
            /* In this order, so that a router which dies here leaves no wrong line. */
            volatile struct line *line = &set[way];
            line->tag = 0;
            line->below = r->feedback[1];
            line->tag = cluster | (r->feedback[0] & (VALID | WRITABLE));
            touch(set, way);
        }
        return r->status;
    }
    if (way < WAYS && (r->op == VBLK_READ || (r->op == VBLK_WRITE && set[way].tag & WRITABLE))) {
        hits++;
        touch(set, way);
        vblk_send(BELOW, set[way].below + within);
        return VBLK_FORWARD;
    }
    misses++;
    vblk_send(FUNCTION, r->offset);
    return VBLK_CALL_AGAIN;
}

/* What a vblk classifier sees and may do. Build one with
 *
 *     clang -target bpf -O2 -c NAME.c
 *
 * Each global variable that is not const is a map, which `vblk classifier get` and `set` reach as
 * an array of 64-bit words. */
#ifndef VBLK_H
#define VBLK_H

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

/* A flush never comes here: it goes to all of the disk's nodes. */
enum vblk_op {
    VBLK_READ = 0,
    VBLK_WRITE = 1,
    VBLK_DISCARD = 3,
    VBLK_ZERO = 4,  /* writes zeros, and keeps the space */
    VBLK_UNMAP = 5, /* writes zeros, and may give the space back */
};

/* What `classify` returns. A status completes the request. A read that is completed with VBLK_OK
 * gives zeros, unless its last hop succeeded. */
enum vblk_verdict {
    VBLK_OK = 0,
    VBLK_IO_ERROR = 1,
    VBLK_NO_SPACE = 2,
    VBLK_INVALID = 3,
    VBLK_READ_ONLY = 4,
    /* These two follow vblk_send. The request ends with the first error of those nodes, if any... */
    VBLK_FORWARD = 256,
    /* ...or `classify` is called again when all of them have finished. If one is a full pool, the
     * request waits for room instead, and then starts over at hop 0. */
    VBLK_CALL_AGAIN = 257,
};

/* Changes to any field but `saved` are ignored. */
struct vblk_request {
    u32 op;
    u32 hop; /* 0 at the first call */
    u64 offset; /* in bytes, as are the next two */
    u64 len;
    u64 disk_size;
    u32 nodes; /* how many the disk's `on` lists */
    /* The rest starts as zeros. The next three tell of the last hop. */
    u32 status; /* its first error */
    u8 statuses[4]; /* in the order of the calls to vblk_send */
    u32 reserved;
    u64 feedback[4]; /* from a function that it was sent to */
    u64 saved[4]; /* yours, from one call to the next */
};

int classify(struct vblk_request *request);

/* Sends the request to the node at this position in `on`, at this offset, once `classify` has
 * returned. A read goes to one node at a time, and anything else to up to four. */
void vblk_send(u32 node, u64 offset);

/* Sends a discard, zero or unmap as another of those three. */
void vblk_send_as(enum vblk_op op);

/* Has requests cut at the multiples of this power of two, 4096 or more, before they come here. */
#define VBLK_BOUNDARY(bytes) const u64 vblk_boundary = (bytes)

#endif

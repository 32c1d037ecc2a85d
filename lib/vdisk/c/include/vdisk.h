/*
 * A client of vblk's vdisk ring.
 *
 * Link with -Wl,--gc-sections -lvdisk -lpthread -ldl -lm. On Redox the first of those drops code
 * that is never called, and that needs functions which relibc may lack.
 *
 * Errors. A function that can fail returns a negated errno value, and does not report in errno:
 *
 *   -EINVAL  The range is not within the disk, or the request is malformed.
 *   -EROFS   The disk is read-only.
 *   -ENOSPC  The disk's pool is full, and is set to fail. By default a write waits for space.
 *   -EIO     The disk has failed the request, or the server makes no sense.
 *   -EPIPE   The server has hung up, as after an eviction or `vblk down`. Close the disk, open it
 *            again, and repeat what was not answered. The death of the router is only a pause.
 *
 * Durability. A write, a zeroing or a discard is durable after a flush that was started once it
 * had been answered.
 *
 * Threads. Any thread may use a disk, but only one at a time: threads that share one need a lock.
 * Different disks are independent. The library starts no thread and handles no signal, and a
 * signal interrupts no wait. A child of fork() must not use its parent's disks.
 *
 * Pointers must not be null, unless that is allowed below or their length is 0.
 */
#ifndef VDISK_H
#define VDISK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct vdisk;

/*
 * Opens /scheme/vdisk/NAME on Redox, or a disk's `vdisk` socket on Linux, and returns 0.
 *
 * Fails with -EBUSY while the disk has another writer, or with the system's own error, such as
 * -ENOENT. Then *disk is null, and `message` has the reason as a string of less than
 * `message_size` bytes.
 */
int vdisk_open(const char *path, struct vdisk **disk, char *message, size_t message_size);

/* Does not flush. Requests in flight may or may not be carried out. `disk` may be null. */
void vdisk_close(struct vdisk *disk);

struct vdisk_geometry {
    uint64_t size; /* In bytes, like the next two. */
    uint32_t block_size;
    uint32_t granularity; /* The unit in which a discard gives space back. */
    bool read_only;
    bool unmaps; /* Zeroing with permission to unmap is cheap. */
};

/* Gives the geometry that the disk had when it was opened. */
struct vdisk_geometry vdisk_get_geometry(const struct vdisk *disk);

/*
 * Blocking calls
 *
 * These take any range of bytes, and return 0 when all of it is done. A block that a write or a
 * zeroing covers in part is read and written back whole, which matters on a `shared` disk. After
 * a failure other than -EINVAL and -EROFS, a part of the range may have been changed.
 *
 * They fail with -EBUSY while a submitted request has not been collected.
 */

int vdisk_read(struct vdisk *disk, void *data, size_t len, uint64_t offset);
int vdisk_write(struct vdisk *disk, const void *data, size_t len, uint64_t offset);
int vdisk_flush(struct vdisk *disk);

/* Makes the range read as zeros. With `may_unmap` the disk may give its space back. */
int vdisk_zero(struct vdisk *disk, uint64_t len, uint64_t offset, bool may_unmap);

/* Gives up the whole blocks in the range. What they read as afterwards is not defined. */
int vdisk_discard(struct vdisk *disk, uint64_t len, uint64_t offset);

/*
 * Many requests in flight
 *
 * Requests in flight have no order. Their data is in the pool, and is not copied.
 */

/* The most requests that can be submitted and not yet collected. */
#define VDISK_DEPTH 256

enum {
    VDISK_READ = 0,
    VDISK_WRITE = 1,
    VDISK_FLUSH = 2, /* Its offset and length are 0. */
    VDISK_DISCARD = 3,
    VDISK_ZERO = 4, /* Writes zeros, and keeps the space. */
    VDISK_UNMAP = 5 /* Writes zeros, and may give the space back. */
};

struct vdisk_request {
    uint32_t tag; /* Comes back in the completion. */
    uint32_t op;
    uint64_t offset; /* A multiple of the block size, like `len`. */
    uint64_t len;
    size_t buffer; /* For a read or a write: the offset of its data in the pool. */
};

struct vdisk_completion {
    uint32_t tag;
    int result; /* 0, or a negated errno value. */
};

/*
 * Gives the pool and its size. It is memory shared with the server, which the caller lays out as
 * it likes. It starts on a page, and lasts until the disk is closed. Leave a request's buffer alone
 * until the request has been collected.
 */
void *vdisk_pool(const struct vdisk *disk, size_t *size);

/*
 * Queues a copy of the request and returns 0. The server sees it at the next poll or wait. Fails
 * with -EAGAIN at VDISK_DEPTH, and with -EINVAL for an unknown operation. Any other fault in the
 * request is reported in its completion.
 */
int vdisk_submit(struct vdisk *disk, const struct vdisk_request *request);

/*
 * Sends what was submitted, and collects up to `capacity` completions. Returns their number. It
 * never blocks, and does not notice that the server has hung up.
 */
int vdisk_poll(struct vdisk *disk, struct vdisk_completion *completions, size_t capacity);

/* Like vdisk_poll, but waits for one completion, unless nothing is left to collect. */
int vdisk_wait(struct vdisk *disk, struct vdisk_completion *completions, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif

#include "drive.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include <vdisk.h>

#include "image.h"

/* A write that has been done, and whose thread waits for a flush. It is on that thread's stack. */
struct unflushed {
    struct unflushed *next;
    bool has_result;
    int result;
};

struct drive {
    const char *path;
    uint64_t size;
    /* The threads in drive_write(), with those that wait for the lock. */
    atomic_uint writers;
    /* Guards all that follows. */
    pthread_mutex_t lock;
    /* Signalled whenever a thread leaves drive_write(). */
    pthread_cond_t writer_left;
    struct unflushed *unflushed;
    unsigned unflushed_count;
    /* Null for an image. */
    struct vdisk *vdisk;
    int image;
    /* The last error in the log. A guest repeats a failed request many times. */
    int logged_error;
    bool should_warn_of_trim;
};

/* The terminal as it was before RVVM made it raw. Drives are opened before that. */
static struct termios terminal;
static bool has_terminal;

struct drive *drive_open(const char *path, bool is_vdisk)
{
    char message[256] = "out of memory";
    struct drive *drive = calloc(1, sizeof *drive);
    if (!drive)
        goto failed;
    if (is_vdisk) {
        if (vdisk_open(path, &drive->vdisk, message, sizeof message) != 0)
            goto failed;
        struct vdisk_geometry geometry = vdisk_get_geometry(drive->vdisk);
        drive->size = geometry.size;
        drive->should_warn_of_trim = !geometry.unmaps && !geometry.read_only;
    } else {
        drive->image = image_open(path, &drive->size, message, sizeof message);
        if (drive->image < 0)
            goto failed;
    }
    drive->path = path;
    pthread_mutex_init(&drive->lock, NULL);
    pthread_cond_init(&drive->writer_left, NULL);
    has_terminal = tcgetattr(STDIN_FILENO, &terminal) == 0;
    return drive;

failed:
    fprintf(stderr, "vblk-rvvm: %s: %s\n", path, message);
    free(drive);
    return NULL;
}

void drive_close(struct drive *drive)
{
    if (drive->vdisk)
        vdisk_close(drive->vdisk);
    else
        close(drive->image);
    pthread_cond_destroy(&drive->writer_left);
    pthread_mutex_destroy(&drive->lock);
    free(drive);
}

uint64_t drive_size(const struct drive *drive)
{
    return drive->size;
}

static int flush(struct drive *drive)
{
    return drive->vdisk ? vdisk_flush(drive->vdisk) : image_flush(drive->image);
}

/*
 * Returns the result of a flush that covers this thread's write. RVVM's workers often write one page
 * at a time each, so they share a flush: it starts when every writer is waiting for it.
 */
static int share_flush(struct drive *drive)
{
    struct unflushed own = {.next = drive->unflushed};
    drive->unflushed = &own;
    drive->unflushed_count++;
    while (drive->unflushed_count < atomic_load(&drive->writers)) {
        pthread_cond_wait(&drive->writer_left, &drive->lock);
        if (own.has_result)
            return own.result;
    }
    int result = flush(drive);
    for (struct unflushed *write = drive->unflushed; write; write = write->next) {
        write->result = result;
        write->has_result = true;
    }
    drive->unflushed = NULL;
    drive->unflushed_count = 0;
    return result;
}

/* Ends a request whose failure the guest will be told of. Returns whether it has succeeded. */
static bool finish(struct drive *drive, const char *request, int result)
{
    if (result != 0 && result != drive->logged_error) {
        drive->logged_error = result;
        fprintf(stderr, "vblk-rvvm: %s: a %s failed: %s\r\n", drive->path, request,
                strerror(-result));
    }
    pthread_mutex_unlock(&drive->lock);
    return result == 0;
}

/* Ends a request that the guest will be told has succeeded. */
static void finish_or_stop(struct drive *drive, const char *request, int result)
{
    if (result != 0) {
        if (has_terminal)
            tcsetattr(STDIN_FILENO, TCSANOW, &terminal);
        fprintf(stderr,
                "\nvblk-rvvm: %s: a %s failed: %s. RVVM would report success, so the guest has "
                "been stopped\n",
                drive->path, request, strerror(-result));
        /* In exit(), RVVM would wait for its workers, and this is one of them. */
        _exit(1);
    }
    pthread_mutex_unlock(&drive->lock);
}

bool drive_read(struct drive *drive, void *data, size_t len, uint64_t offset)
{
    pthread_mutex_lock(&drive->lock);
    int result = drive->vdisk ? vdisk_read(drive->vdisk, data, len, offset)
                              : image_read(drive->image, data, len, offset);
    return finish(drive, "read", result);
}

bool drive_write(struct drive *drive, const void *data, size_t len, uint64_t offset)
{
    atomic_fetch_add(&drive->writers, 1);
    pthread_mutex_lock(&drive->lock);
    int result = drive->vdisk ? vdisk_write(drive->vdisk, data, len, offset)
                              : image_write(drive->image, data, len, offset);
    if (result == 0)
        result = share_flush(drive);
    atomic_fetch_sub(&drive->writers, 1);
    pthread_cond_broadcast(&drive->writer_left);
    return finish(drive, "write", result);
}

void drive_flush(struct drive *drive)
{
    pthread_mutex_lock(&drive->lock);
    finish_or_stop(drive, "flush", flush(drive));
}

void drive_trim(struct drive *drive, uint64_t len, uint64_t offset)
{
    pthread_mutex_lock(&drive->lock);
    if (drive->should_warn_of_trim) {
        drive->should_warn_of_trim = false;
        fprintf(stderr, "vblk-rvvm: %s cannot unmap, so the guest's trims write zeros\r\n",
                drive->path);
    }
    int result = drive->vdisk ? vdisk_zero(drive->vdisk, len, offset, true)
                              : image_zero(drive->image, len, offset);
    finish_or_stop(drive, "trim", result == 0 ? flush(drive) : result);
}

#include "image.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { ZERO_CHUNK_BYTES = 32 << 10 };

int image_open(const char *path, uint64_t *size, char *message, size_t message_size)
{
    int image = open(path, O_RDWR | O_CLOEXEC);
    off_t end = image < 0 ? -1 : lseek(image, 0, SEEK_END);
    if (end < 0) {
        snprintf(message, message_size, "%s", strerror(errno));
    } else if (flock(image, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        snprintf(message, message_size, "the image is in use");
    } else {
        *size = (uint64_t)end;
        return image;
    }
    if (image >= 0)
        close(image);
    return -1;
}

/* Adds what a pread() or pwrite() has returned to `*done`, or gives its error. */
static int advance(size_t *done, ssize_t count)
{
    if (count < 0)
        return errno == EINTR ? 0 : -errno;
    *done += (size_t)count;
    return count == 0 ? -EIO : 0;
}

int image_read(int image, void *data, size_t len, uint64_t offset)
{
    char *bytes = data;
    int result = 0;
    for (size_t done = 0; result == 0 && done < len;)
        result = advance(&done, pread(image, bytes + done, len - done, (off_t)(offset + done)));
    return result;
}

int image_write(int image, const void *data, size_t len, uint64_t offset)
{
    const char *bytes = data;
    int result = 0;
    for (size_t done = 0; result == 0 && done < len;)
        result = advance(&done, pwrite(image, bytes + done, len - done, (off_t)(offset + done)));
    return result;
}

/* Writes only where there is data, so that trimming a sparse image does not fill it. */
int image_zero(int image, uint64_t len, uint64_t offset)
{
    static const char ZEROS[ZERO_CHUNK_BYTES];
    char present[ZERO_CHUNK_BYTES];
    int result = 0;
    for (uint64_t done = 0; result == 0 && done < len; done += ZERO_CHUNK_BYTES) {
        size_t part = len - done < ZERO_CHUNK_BYTES ? (size_t)(len - done) : ZERO_CHUNK_BYTES;
        result = image_read(image, present, part, offset + done);
        if (result == 0 && memcmp(present, ZEROS, part) != 0)
            result = image_write(image, ZEROS, part, offset + done);
    }
    return result;
}

int image_flush(int image)
{
    return fsync(image) == 0 ? 0 : -errno;
}

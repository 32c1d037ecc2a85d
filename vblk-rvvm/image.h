/*
 * A raw image file, for `-i`. RVVM's own code for images never flushes, and ignores a trim where it
 * cannot punch a hole. Like those of vdisk.h, these functions return 0 or a negated errno value.
 */
#ifndef IMAGE_H
#define IMAGE_H

#include <stddef.h>
#include <stdint.h>

/* Returns a descriptor, or -1 with the reason in `message`. */
int image_open(const char *path, uint64_t *size, char *message, size_t message_size);
int image_read(int image, void *data, size_t len, uint64_t offset);
int image_write(int image, const void *data, size_t len, uint64_t offset);
int image_zero(int image, uint64_t len, uint64_t offset);
int image_flush(int image);

#endif

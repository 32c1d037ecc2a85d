/*
 * What is behind one of RVVM's NVMe controllers: a vdisk, or a raw image.
 *
 * That controller passes on only the result of a read or a write, so these functions see to it that
 * whatever else it tells the guest is true:
 *
 *   It tells the guest                           So
 *   It has no volatile cache. FUA is ignored.    Each change is flushed before it returns.
 *   A deallocated block reads as zeros.          A trim writes zeros, and may unmap.
 *   Every flush and every trim has succeeded.    One that fails does not return: the guest stops.
 *
 * Any thread may call them. A drive has one request in flight at a time.
 */
#ifndef DRIVE_H
#define DRIVE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct drive;

/* Says why, and returns null, if it cannot be opened. `path` must outlast the drive. */
struct drive *drive_open(const char *path, bool is_vdisk);
void drive_close(struct drive *drive);
uint64_t drive_size(const struct drive *drive);

bool drive_read(struct drive *drive, void *data, size_t len, uint64_t offset);
bool drive_write(struct drive *drive, const void *data, size_t len, uint64_t offset);

/* If one of these fails, the program says so and ends with status 1. */
void drive_flush(struct drive *drive);
void drive_trim(struct drive *drive, uint64_t len, uint64_t offset);

#endif

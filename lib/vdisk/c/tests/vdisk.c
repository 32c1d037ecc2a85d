/*
 * Tests the C interface on a disk of at least 4 MiB, whose first 4 MiB it overwrites.
 *
 *   vdisk DISK          Checks every call. On a read-only disk, checks that changes are refused.
 *   vdisk DISK load     Prints "ready", and verifies I/O until its standard input ends.
 *   vdisk DISK hang-up  Prints "ready", and reads until the server hangs up.
 *
 * It prints "passed" at the end. A writable disk then holds byte `i % 251` at each offset `i` of
 * the first 4 MiB.
 */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vdisk.h>

#define EXPECT(actual, wanted) expect((long long)(actual), (long long)(wanted), #actual, __LINE__)

enum { MIB = 1 << 20, AREA = 4 * MIB, PIECE = AREA / VDISK_DEPTH };

static struct vdisk *disk;
/* What the start of the disk should hold, and a place to read it into. */
static unsigned char model[AREA], seen[AREA];

static void expect(long long actual, long long wanted, const char *text, int line)
{
    if (actual != wanted) {
        fprintf(stderr, "line %d: %s is %lld, not %lld\n", line, text, actual, wanted);
        exit(1);
    }
}

static void say(const char *line)
{
    puts(line);
    fflush(stdout);
}

static void change_model(size_t len, size_t offset)
{
    static uint32_t state = 1;
    for (size_t i = 0; i < len; i++) {
        state = state * 1664525 + 1013904223;
        model[offset + i] = (unsigned char)(state >> 24);
    }
}

static void write_noise(size_t len, size_t offset)
{
    change_model(len, offset);
    EXPECT(vdisk_write(disk, model + offset, len, offset), 0);
}

/* Also checks that the read stays within its buffer. */
static void verify(size_t len, size_t offset)
{
    memset(seen, 0xa5, len < AREA ? len + 1 : len);
    EXPECT(vdisk_read(disk, seen, len, offset), 0);
    EXPECT(memcmp(seen, model + offset, len), 0);
    if (len < AREA)
        EXPECT(seen[len], 0xa5);
}

/* Verifies a range and the blocks around it. */
static void verify_around(size_t len, size_t offset)
{
    size_t margin = 2 * (size_t)vdisk_get_geometry(disk).block_size;
    size_t start = offset < margin ? 0 : offset - margin;
    size_t end = offset + len + margin > AREA ? AREA : offset + len + margin;
    verify(end - start, start);
}

static void failed_open_says_why(const char *path)
{
    struct vdisk *second = disk;
    char message[64], missing[1024];
    EXPECT(vdisk_open(path, &second, NULL, 0), -EBUSY);
    EXPECT(second == NULL, true);
    vdisk_close(second);

    snprintf(missing, sizeof missing, "%s-missing", path);
    memset(message, '#', sizeof message);
    EXPECT(vdisk_open(missing, &second, message, 8), -ENOENT);
    EXPECT(strcmp(message, "No such"), 0);
    EXPECT(message[8], '#');
}

static void any_byte_range_changes_only_itself(void)
{
    size_t block = vdisk_get_geometry(disk).block_size;
    size_t starts[] = {0, 1, block - 1, block, 3 * block + 176};
    size_t lens[] = {0, 1, 336, block - 1, block, block + 1, 2 * block, MIB, 2 * MIB + 7};
    write_noise(AREA, 0);
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++) {
        for (size_t j = 0; j < sizeof lens / sizeof *lens; j++) {
            size_t offset = starts[i], len = lens[j];
            EXPECT(vdisk_zero(disk, len, offset, (i + j) % 2 == 0), 0);
            memset(model + offset, 0, len);
            verify_around(len, offset);
            write_noise(len, offset);
            verify_around(len, offset);
            verify(len, offset);
        }
    }
    EXPECT(vdisk_flush(disk), 0);
}

static void discard_spares_partial_blocks(void)
{
    size_t block = vdisk_get_geometry(disk).block_size;
    EXPECT(vdisk_discard(disk, block, 1), 0);
    verify(2 * block, 0);
    EXPECT(vdisk_discard(disk, MIB, 1), 0);
    verify(block, 0);
    verify(block, MIB);
}

static void range_beyond_the_end_changes_nothing(void)
{
    uint64_t size = vdisk_get_geometry(disk).size;
    unsigned char last = 0;
    EXPECT(vdisk_write(disk, "x", 1, size - 1), 0);
    EXPECT(vdisk_write(disk, "yy", 2, size - 1), -EINVAL);
    EXPECT(vdisk_zero(disk, 2, size - 1, false), -EINVAL);
    EXPECT(vdisk_zero(disk, UINT64_MAX, 2, true), -EINVAL);
    EXPECT(vdisk_discard(disk, 1, size), -EINVAL);
    EXPECT(vdisk_read(disk, &last, 1, UINT64_MAX), -EINVAL);
    EXPECT(vdisk_read(disk, NULL, 0, size), 0);
    EXPECT(vdisk_read(disk, &last, 1, size - 1), 0);
    EXPECT(last, 'x');
}

/* Gives the result of one submitted request. */
static int call(uint32_t op, uint64_t len, uint64_t offset)
{
    struct vdisk_request request = {.tag = 77, .op = op, .offset = offset, .len = len};
    struct vdisk_completion completion;
    EXPECT(vdisk_submit(disk, &request), 0);
    EXPECT(vdisk_wait(disk, &completion, 1), 1);
    EXPECT(completion.tag, 77);
    return completion.result;
}

/* Moves the whole area between the disk and the pool, with a full ring. */
static void transfer_in_pieces(uint32_t op)
{
    struct vdisk_request request = {.op = op, .len = PIECE};
    struct vdisk_completion completions[7];
    bool is_answered[VDISK_DEPTH] = {false};
    for (request.tag = 0; request.tag < VDISK_DEPTH; request.tag++) {
        request.buffer = (size_t)request.tag * PIECE;
        request.offset = request.buffer;
        EXPECT(vdisk_submit(disk, &request), 0);
    }
    EXPECT(vdisk_poll(disk, NULL, 0), 0);
    EXPECT(vdisk_submit(disk, &request), -EAGAIN);
    for (int left = VDISK_DEPTH; left > 0;) {
        EXPECT(vdisk_flush(disk), -EBUSY);
        int count = vdisk_poll(disk, completions, 7);
        if (count == 0)
            count = vdisk_wait(disk, completions, 7);
        EXPECT(count >= 1 && count <= 7, true);
        for (int i = 0; i < count; i++) {
            EXPECT(completions[i].result, 0);
            EXPECT(completions[i].tag < VDISK_DEPTH && !is_answered[completions[i].tag], true);
            is_answered[completions[i].tag] = true;
        }
        left -= count;
    }
    EXPECT(vdisk_wait(disk, completions, 7), 0);
}

static void full_ring_and_blocking_calls_see_the_same_disk(void)
{
    size_t size = 0;
    unsigned char *pool = vdisk_pool(disk, &size);
    EXPECT(size >= AREA, true);
    change_model(AREA, 0);
    memcpy(pool, model, AREA);
    transfer_in_pieces(VDISK_WRITE);

    memset(pool + size - AREA, 0x5a, AREA);
    verify(AREA, 0);
    memset(seen, 0x5a, AREA);
    EXPECT(memcmp(pool + size - AREA, seen, AREA), 0);

    write_noise(MIB + 5, 333);
    transfer_in_pieces(VDISK_READ);
    EXPECT(memcmp(pool, model, AREA), 0);
}

static void every_operation_can_be_submitted(void)
{
    EXPECT(call(VDISK_ZERO, PIECE, 0), 0);
    EXPECT(call(VDISK_UNMAP, PIECE, PIECE), 0);
    memset(model, 0, 2 * (size_t)PIECE);
    verify(AREA, 0);
    EXPECT(call(VDISK_DISCARD, PIECE, 0), 0);
    EXPECT(call(VDISK_FLUSH, 0, 0), 0);
    EXPECT(call(VDISK_WRITE, PIECE, 1), -EINVAL);
    EXPECT(vdisk_submit(disk, &(struct vdisk_request){.op = VDISK_UNMAP + 1}), -EINVAL);
}

static void read_only_disk_refuses_changes(void)
{
    EXPECT(vdisk_read(disk, model, AREA, 0), 0);
    EXPECT(vdisk_write(disk, "x", 1, 5), -EROFS);
    EXPECT(vdisk_zero(disk, MIB, 0, true), -EROFS);
    EXPECT(vdisk_discard(disk, MIB, 0), -EROFS);
    EXPECT(call(VDISK_WRITE, PIECE, 0), -EROFS);
    EXPECT(vdisk_flush(disk), 0);
    verify(AREA, 0);
}

static void load_until_input_ends(void)
{
    struct pollfd input = {.fd = 0, .events = POLLIN};
    say("ready");
    do {
        full_ring_and_blocking_calls_see_the_same_disk();
        EXPECT(vdisk_flush(disk), 0);
    } while (poll(&input, 1, 0) == 0);
}

static void hang_up_fails_every_later_call(void)
{
    struct vdisk_completion completion;
    int result = 0;
    say("ready");
    while (result == 0)
        result = vdisk_read(disk, seen, PIECE, 0);
    EXPECT(result, -EPIPE);
    EXPECT(vdisk_write(disk, "x", 1, 0), -EPIPE);
    EXPECT(vdisk_flush(disk), -EPIPE);
    EXPECT(vdisk_wait(disk, &completion, 1), -EPIPE);
}

static void leave_pattern(void)
{
    for (size_t i = 0; i < AREA; i++)
        model[i] = (unsigned char)(i % 251);
    EXPECT(vdisk_write(disk, model, AREA, 0), 0);
    EXPECT(vdisk_flush(disk), 0);
}

int main(int argc, char **argv)
{
    const char *mode = argc == 3 ? argv[2] : "";
    char message[200];
    if (argc != 2 && strcmp(mode, "load") != 0 && strcmp(mode, "hang-up") != 0) {
        fputs("usage: vdisk DISK [load | hang-up]\n", stderr);
        return 2;
    }
    if (vdisk_open(argv[1], &disk, message, sizeof message) != 0) {
        fprintf(stderr, "%s: %s\n", argv[1], message);
        return 1;
    }
    struct vdisk_geometry geometry = vdisk_get_geometry(disk);
    if (strcmp(mode, "hang-up") == 0) {
        hang_up_fails_every_later_call();
    } else if (strcmp(mode, "load") == 0) {
        load_until_input_ends();
        leave_pattern();
    } else {
        printf("size=%llu block_size=%u granularity=%u read_only=%d unmaps=%d\n",
               (unsigned long long)geometry.size, (unsigned)geometry.block_size,
               (unsigned)geometry.granularity, geometry.read_only, geometry.unmaps);
        if (geometry.read_only) {
            read_only_disk_refuses_changes();
        } else {
            failed_open_says_why(argv[1]);
            any_byte_range_changes_only_itself();
            discard_spares_partial_blocks();
            range_beyond_the_end_changes_nothing();
            full_ring_and_blocking_calls_see_the_same_disk();
            every_operation_can_be_submitted();
            leave_pattern();
        }
    }
    vdisk_close(disk);
    say("passed");
    return 0;
}

/*
 * Stands in for RVVM, which the tests do not have. It reads vblk-rvvm's command line, opens the
 * first drive, and makes the request that is named where the firmware would be.
 */
#include <stdio.h>
#include <string.h>

#include "../drive.h"
#include "../options.h"

enum { OFFSET = 176, LEN = 200000 };

int main(int argc, char **argv)
{
    static char data[LEN];
    struct options options = parse_options(argc, argv);
    const char *request = options.firmware;
    if (options.drive_count == 0) {
        printf("%s %s %zu %zu\n", request, options.isa, options.memory_bytes, options.cores);
        return 0;
    }
    struct drive *drive = drive_open(options.drives[0].path, options.drives[0].is_vdisk);
    if (!drive)
        return 1;
    puts("opened");
    fflush(stdout);
    getchar();

    bool succeeded = true;
    memset(data, 'w', LEN);
    if (strcmp(request, "write") == 0)
        succeeded = drive_write(drive, data, LEN, OFFSET);
    else if (strcmp(request, "trim") == 0)
        drive_trim(drive, LEN, OFFSET);
    else
        drive_flush(drive);
    puts(succeeded ? "succeeded" : "failed");
    drive_close(drive);
    return 0;
}

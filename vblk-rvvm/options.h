/* The command line, which is RVVM's own with `-vdisk` added. */
#ifndef OPTIONS_H
#define OPTIONS_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_DRIVES = 24, MAX_SERIALS = 8 };

/* A string is null if its option was not given. */
struct options {
    const char *firmware;
    const char *kernel;
    const char *cmdline;
    const char *append;
    const char *dtb;
    const char *dump_dtb;
    const char *isa;
    size_t memory_bytes;
    size_t cores;
    bool is_headless;
    struct {
        const char *path;
        bool is_vdisk;
    } drives[MAX_DRIVES];
    size_t drive_count;
    const char *serials[MAX_SERIALS];
    size_t serial_count;
};

/* Ends the program after `-help`, and with status 2 after a mistake. */
struct options parse_options(int argc, char **argv);

#endif

#include "options.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char HELP[] =
    "Usage: vblk-rvvm FIRMWARE [OPTION]...\n"
    "Runs a RISC-V guest in RVVM, with NVMe disks on vblk's vdisk ring. `vblk vm` starts it.\n"
    "\n"
    "  -vdisk PATH              A disk of vblk's\n"
    "  -i, -image, -nvme FILE   A raw image\n"
    "  -k, -kernel FILE         What the firmware starts, such as U-Boot or Linux\n"
    "  -cmdline, -append TEXT   Replaces, or adds to, the kernel's command line\n"
    "  -m, -mem SIZE            RAM, 256M by default\n"
    "  -s, -smp COUNT           Cores, 1 by default\n"
    "  -rv32, -isa NAME         The instruction set, rv64 by default\n"
    "  -serial PATH             A serial port on a terminal, `stdout` or `null`\n"
    "  -dtb, -dumpdtb FILE      Loads, or saves, the device tree\n"
    "  -nojit, -jitcache SIZE   Turns off, or sizes, the JIT\n"
    "  -v, -verbose             RVVM's log\n"
    "\n"
    "The guest has no display, network or sound, so -nogui, -nonet and -nosound change nothing.\n"
    "Ctrl-A and then x ends it.\n";

static _Noreturn void misuse(const char *word, const char *problem)
{
    fprintf(stderr, "vblk-rvvm: %s: %s\n", word, problem);
    exit(2);
}

/* Whether `word` is an option, with one dash or two, and among the `names` that spaces separate. */
static bool is_one_of(const char *word, const char *names)
{
    if (word[0] != '-')
        return false;
    word += word[1] == '-' ? 2 : 1;
    while (*names) {
        size_t len = strcspn(names, " ");
        if (strlen(word) == len && strncmp(word, names, len) == 0)
            return true;
        names += len + (names[len] == ' ');
    }
    return false;
}

/* Reads a positive number, which may end in K, M, G or T if `is_size`. */
static size_t number(const char *option, const char *text, bool is_size)
{
    static const char UNITS[] = "KkMmGgTt";
    char *end = NULL;
    errno = 0;
    unsigned long long value = strtoull(text, &end, 0);
    const char *unit = is_size && *end ? strchr(UNITS, *end) : NULL;
    unsigned shift = unit ? 10 * ((unsigned)(unit - UNITS) / 2 + 1) : 0;
    bool is_well_formed = errno == 0 && text[0] != '-' && end[unit ? 1 : 0] == '\0';
    if (!is_well_formed || value == 0 || value > (unsigned long long)SIZE_MAX >> shift)
        misuse(option, is_size ? "takes a size, such as 512M" : "takes a positive number");
    return (size_t)(value << shift);
}

/* Moves `*at` from an option to its value. */
static const char *take_value(char ***at)
{
    if (!(*at)[1])
        misuse(**at, "needs a value");
    return *++*at;
}

static void refuse(const char *word)
{
    if (is_one_of(word, "res poweroff_key bochs_display"))
        misuse(word, "the guest has no display; use its serial console");
    if (is_one_of(word, "portfwd gdbstub"))
        misuse(word, "there is no network");
    if (is_one_of(word, "ata"))
        misuse(word, "every disk is NVMe; use -i");
    misuse(word, "is not supported; `vblk-rvvm -help` lists the options");
}

struct options parse_options(int argc, char **argv)
{
    struct options options = {.isa = "rv64", .memory_bytes = 256 << 20, .cores = 1};
    for (char **at = argv + 1; at < argv + argc; at++) {
        const char *word = *at;
        if (word[0] != '-' || is_one_of(word, "bios")) {
            if (options.firmware)
                misuse(word, "the firmware has been named already");
            options.firmware = word[0] == '-' ? take_value(&at) : word;
        } else if (is_one_of(word, "vdisk i image nvme")) {
            if (options.drive_count == MAX_DRIVES)
                misuse(word, "there are too many disks");
            options.drives[options.drive_count].is_vdisk = is_one_of(word, "vdisk");
            options.drives[options.drive_count++].path = take_value(&at);
        } else if (is_one_of(word, "serial")) {
            if (options.serial_count == MAX_SERIALS)
                misuse(word, "there are too many serial ports");
            options.serials[options.serial_count++] = take_value(&at);
        } else if (is_one_of(word, "k kernel")) {
            options.kernel = take_value(&at);
        } else if (is_one_of(word, "cmdline")) {
            options.cmdline = take_value(&at);
        } else if (is_one_of(word, "append")) {
            options.append = take_value(&at);
        } else if (is_one_of(word, "dtb")) {
            options.dtb = take_value(&at);
        } else if (is_one_of(word, "dumpdtb")) {
            options.dump_dtb = take_value(&at);
        } else if (is_one_of(word, "isa")) {
            options.isa = take_value(&at);
        } else if (is_one_of(word, "rv32")) {
            options.isa = "rv32";
        } else if (is_one_of(word, "m mem")) {
            options.memory_bytes = number(word, take_value(&at), true);
        } else if (is_one_of(word, "s smp")) {
            options.cores = number(word, take_value(&at), false);
        } else if (is_one_of(word, "nogui")) {
            options.is_headless = true;
        } else if (is_one_of(word, "h H help")) {
            fputs(HELP, stdout);
            exit(0);
        } else if (is_one_of(word, "jitcache")) {
            /* RVVM's library reads this itself, as it does -nojit and -verbose. */
            number(word, take_value(&at), true);
        } else if (!is_one_of(word, "nojit v verbose nonet nosound noisolation")) {
            refuse(word);
        }
    }
    if (!options.firmware)
        misuse("no firmware", "name one, as in `vblk-rvvm fw_jump.bin -k u-boot.bin`");
    return options;
}

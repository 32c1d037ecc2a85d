/* vblk-rvvm: builds a machine from RVVM's library, and gives it drives by its block callbacks. */
#include <stdio.h>
#include <string.h>

#include <rvvm/rvvm.h>
#include <rvvm/rvvm_blk.h>
#include <rvvm/rvvm_board.h>

#include "drive.h"
#include "options.h"

/* RVVM's library exports these, but its installed headers lack them. */
struct rvvm_chardev;
struct rvvm_chardev *chardev_pty_create(const char *path);
rvvm_reg_dev_t *rvvm_ns16550a_init(rvvm_machine_t *machine, struct rvvm_chardev *port,
                                   rvvm_addr_t address, uint32_t attributes,
                                   rvvm_irq_dev_t *interrupt_controller, rvvm_irq_t interrupt);
void rvvm_set_args(int argc, char **argv);

/* RVVM moves a port to the next free address if this one is taken. */
#define SERIAL_ADDRESS 0x10000000
#define ANY_PCI_ADDRESS ((rvvm_pci_addr_t)-1)

static void on_close(rvvm_blk_dev_t *device)
{
    drive_close(rvvm_blk_get_data(device));
}

static size_t on_read(rvvm_blk_dev_t *device, void *data, size_t len, uint64_t offset)
{
    return drive_read(rvvm_blk_get_data(device), data, len, offset) ? len : 0;
}

static size_t on_write(rvvm_blk_dev_t *device, const void *data, size_t len, uint64_t offset)
{
    return drive_write(rvvm_blk_get_data(device), data, len, offset) ? len : 0;
}

static bool on_sync(rvvm_blk_dev_t *device)
{
    drive_flush(rvvm_blk_get_data(device));
    return true;
}

static bool on_trim(rvvm_blk_dev_t *device, uint64_t offset, uint64_t len)
{
    drive_trim(rvvm_blk_get_data(device), len, offset);
    return true;
}

static const rvvm_blk_cb_t CALLBACKS = {
    .name = "vblk",
    .close = on_close,
    .read = on_read,
    .write = on_write,
    .sync = on_sync,
    .trim = on_trim,
};

static bool attach_drive(rvvm_machine_t *machine, const char *path, bool is_vdisk)
{
    struct drive *drive = drive_open(path, is_vdisk);
    if (!drive)
        return false;
    rvvm_blk_dev_t *device = rvvm_blk_init();
    rvvm_blk_set_data(device, drive);
    /* A read-only disk is registered as writable too, or RVVM would drop its trims unseen. */
    rvvm_blk_register_cb(device, &CALLBACKS, RVVM_BLK_RW);
    /* Without a `set_size` callback this only records the size, which RVVM does not ask for. */
    return rvvm_blk_set_size(device, drive_size(drive)) &&
           rvvm_nvme_init(machine, device, ANY_PCI_ADDRESS);
}

static bool attach_serial(rvvm_machine_t *machine, const char *path)
{
    struct rvvm_chardev *port = chardev_pty_create(path);
    if (!port && strcmp(path, "null") != 0)
        return false;
    return rvvm_ns16550a_init(machine, port, SERIAL_ADDRESS, 0, NULL, 0);
}

static bool attach_devices(rvvm_machine_t *machine, const struct options *options)
{
    if (!rvvm_board_riscv_virt_init(machine, false))
        return false;
    for (size_t i = 0; i < options->drive_count; i++)
        if (!attach_drive(machine, options->drives[i].path, options->drives[i].is_vdisk))
            return false;
    for (size_t i = 0; i < options->serial_count; i++)
        if (!attach_serial(machine, options->serials[i]))
            return false;
    return options->serial_count > 0 || attach_serial(machine, "stdout");
}

static bool load_guest(rvvm_machine_t *machine, const struct options *options)
{
    if (options->cmdline)
        rvvm_set_cmdline(machine, options->cmdline);
    else if (options->kernel)
        rvvm_append_cmdline(machine, "root=/dev/nvme0n1 rw");
    if (options->append)
        rvvm_append_cmdline(machine, options->append);
    return rvvm_load_firmware(machine, options->firmware) &&
           (!options->kernel || rvvm_load_kernel(machine, options->kernel)) &&
           (!options->dtb || rvvm_load_fdt(machine, options->dtb)) &&
           (!options->dump_dtb || rvvm_dump_fdt(machine, options->dump_dtb));
}

int main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    rvvm_set_args(argc, argv);
    if (!options.is_headless)
        fputs("vblk-rvvm: the guest has no display, only a serial console\n", stderr);

    rvvm_machine_t *machine = rvvm_create_machine(options.memory_bytes, options.cores, options.isa);
    bool has_started = machine && attach_devices(machine, &options) &&
                       load_guest(machine, &options) && rvvm_start_machine(machine);
    if (has_started)
        rvvm_run_eventloop();
    if (machine)
        rvvm_free_machine(machine);
    if (!has_started)
        fputs("vblk-rvvm: the guest cannot be started\n", stderr);
    return has_started ? 0 : 1;
}

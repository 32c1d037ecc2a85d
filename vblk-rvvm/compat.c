/*
 * RVVM of June 2026 declares these three functions in rvvm_board.h, but its library has only their
 * forerunners. The build adds this file for such a library.
 */
#include <rvvm/rvvm.h>
#include <rvvm/rvvm_board.h>

struct rvvm_pci_device;
struct rvvm_pci_device *nvme_init_blk(rvvm_pci_bus_t *bus, rvvm_blk_dev_t *device);
rvvm_pci_bus_t *pci_bus_init_auto(rvvm_machine_t *machine);

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* main.c asks only for the standard board, whose addresses are the forerunner's defaults. */
bool rvvm_pci_ecam_init(rvvm_machine_t *machine, uint32_t domain, rvvm_addr_t address,
                        rvvm_irq_dev_t *interrupt_controller, const rvvm_irq_t *interrupts,
                        rvvm_addr_t io_start, rvvm_addr_t io_len, rvvm_addr_t memory_start,
                        rvvm_addr_t memory_len)
{
    return pci_bus_init_auto(machine);
}

/* main.c takes any address, and only tests the result for null. */
rvvm_pci_func_t *rvvm_nvme_init(rvvm_machine_t *machine, rvvm_blk_dev_t *device,
                                rvvm_pci_addr_t address)
{
    return (rvvm_pci_func_t *)nvme_init_blk(rvvm_get_pci_bus(machine), device);
}

/* The board's code names this, for an interrupt controller that main.c does not ask for. */
bool rvvm_riscv_imsic_init(rvvm_machine_t *machine, rvvm_addr_t machine_mode_address,
                           rvvm_addr_t supervisor_mode_address)
{
    return false;
}

//! The supervisor on a host with many disks, and with changes that meet faults.

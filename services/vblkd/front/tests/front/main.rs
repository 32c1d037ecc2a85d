//! Each front end between a mock client and a fake worker.

mod keeper;
mod nbd;
mod nvme_tcp;
#[cfg(target_os = "linux")]
mod vdisk;
#[cfg(target_os = "linux")]
mod vhost_user;
#[cfg(target_os = "linux")]
mod vmm;
mod worker;

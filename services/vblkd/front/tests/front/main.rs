//! Each front end between a mock client and a fake worker.

mod nbd;
#[cfg(target_os = "linux")]
mod vdisk;
#[cfg(target_os = "linux")]
mod vhost_user;
mod worker;

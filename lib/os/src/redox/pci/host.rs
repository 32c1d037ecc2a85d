//! The machine's NVMe drives. On Redox each has a scheme, from the driver that was started for it.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::super::names;
use super::{Drive, channel};

fn scheme_name(address: &str) -> String {
    format!("disk.pci-{}-nvme", address.replace(':', "-"))
}

/// The scheme under which another process serves this drive, or did until it died.
pub fn scheme_of(address: &str) -> Option<PathBuf> {
    let name = scheme_name(address);
    let is_ours = assigned().is_ok_and(|(ours, _)| ours == address);
    (!is_ours && names("/scheme").contains(&name)).then(|| format!("/scheme/{name}").into())
}

/// The address of the drive that the system started this process for, and its scheme's name.
pub fn assigned() -> io::Result<(String, String)> {
    let channel = channel::assigned();
    let channel =
        channel.ok_or_else(|| io::Error::other("only pcid-spawner starts a drive's server"))?;
    let (address, _) = channel.function()?;
    let name = scheme_name(&address);
    Ok((address, name))
}

pub fn list() -> Vec<Drive> {
    let describe = |name: String| {
        let pci = name.strip_prefix("disk.pci-")?.strip_suffix("-nvme")?.replace('-', ":");
        // Redox's own driver has no such file.
        let identity = fs::read(format!("/scheme/{name}/identify")).ok();
        let identity: Option<serde_json::Value> =
            identity.and_then(|it| serde_json::from_slice(&it).ok());
        let field = |key: &str| Some(identity.as_ref()?[key].as_str()?.to_owned());
        let folder = format!("/scheme/{name}");
        Some(Drive {
            pci,
            driver: Some(if identity.is_some() { "vblk" } else { "nvmed" }.into()),
            model: field("model"),
            serial: field("serial"),
            devices: names(&folder)
                .iter()
                .filter(|disk| !disk.contains('p'))
                .map(|disk| format!("{folder}/{disk}"))
                .collect(),
            ..Drive::default()
        })
    };
    names("/scheme").into_iter().filter_map(describe).collect()
}

const BY_PCID: &str = "on Redox a drive's driver is chosen at boot, by the entries in pcid.d";

pub fn bind(_address: &str) -> io::Result<PathBuf> {
    Err(io::Error::other(BY_PCID))
}

pub fn release(_address: &str) -> io::Result<Option<String>> {
    Err(io::Error::other(BY_PCID))
}

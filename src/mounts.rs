//! `vblk mounts`: the lines that order a systemd unit after the mounts of a config's files.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use vblk_config::{Config, Kind};

use crate::render::print;

/// Any folder above a file may be a mount point. `After=` ignores those that are not, and unlike
/// `RequiresMountsFor=` lets a mirror start although one of its drives never comes.
pub fn run(config: &Config) -> anyhow::Result<()> {
    let files = config.nodes.iter().filter_map(|node| match &node.kind {
        Kind::File(file) => Some(file.path.clone()),
        Kind::Layer(layer) => layer.key.as_ref()?.file.clone(),
        Kind::Function(function) => Some(function.exec.clone()),
        Kind::Disk(disk) => disk.classifier.clone(),
        _ => None,
    });
    let paths: Vec<_> = files.chain(config.record_path()).collect();
    let folders = paths.iter().flat_map(|path| path.ancestors().skip(1));
    let targets: Vec<PathBuf> = folders.filter_map(|folder| folder.canonicalize().ok()).collect();
    let folders = paths.iter().chain(&targets).flat_map(|path| path.ancestors());
    let units: BTreeSet<_> = folders.filter_map(mount_unit).collect();
    print(&units.iter().fold("[Unit]\n".into(), |text: String, unit| text + "After=" + unit + "\n"))
}

/// As `systemd-escape --path --suffix=mount` has it. The root, and a name too long for a unit, have none.
fn mount_unit(folder: &Path) -> Option<String> {
    let bytes = folder.strip_prefix("/").ok()?.as_os_str().as_bytes();
    let escape = |(at, &byte): (usize, &u8)| match byte {
        b'/' => "-".into(),
        b'.' if at > 0 => ".".into(),
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b':' | b'_' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    let name = bytes.iter().enumerate().map(escape).collect::<String>() + ".mount";
    (!bytes.is_empty() && name.len() < 256).then_some(name)
}

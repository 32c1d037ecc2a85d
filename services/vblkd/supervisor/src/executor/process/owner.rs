//! Where a stack's config is, as a mirror's headers keep it, and whether another's is still there.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use uuid::Uuid;
use vblk_config::{Config, Kind, Node};
use vblk_function::control::Whereabouts;
use vblk_supervisor_core::{NodeEvent, NodeId};

pub fn host_name() -> String {
    let names = ["/proc/sys/kernel/hostname", "/etc/hostname"].map(std::fs::read_to_string);
    names.into_iter().flatten().next().unwrap_or_default().trim().into()
}

/// Clones of one image may have the same name or the same ID, and seldom have both.
fn machine() -> Uuid {
    let id = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
    Uuid::new_v5(&Uuid::nil(), format!("vblk {id} {}", host_name()).as_bytes())
}

/// Empty if the path is no text.
pub fn place_of(config: &Path) -> String {
    let path = config.canonicalize().unwrap_or_else(|_| config.into());
    serde_json::to_string(&(machine(), path)).unwrap_or_default()
}

/// The config's path, if that is on this machine.
fn path_of(place: &str) -> Option<PathBuf> {
    let (its_machine, path) = serde_json::from_str::<(Uuid, PathBuf)>(place).ok()?;
    (its_machine == machine()).then_some(path)
}

/// The files that the config at this place names, as far as that can be found out.
fn files_of(place: &str, own: &Config) -> Vec<PathBuf> {
    let config =
        path_of(place).filter(|it| it.is_file()).and_then(|it| Config::load(&it, own.kinds).ok());
    let file = |node: &Node| match &node.kind {
        Kind::File(file) => file.path.canonicalize().ok(),
        _ => None,
    };
    config.iter().flat_map(|config| &config.nodes).filter_map(file).collect()
}

/// Answers a mirror's question about the config at `place`, which may have some of our `files` too.
pub fn find(own: &Config, place: &str, files: Vec<(NodeId, PathBuf)>) -> NodeEvent {
    let theirs = files_of(place, own);
    let is_theirs =
        |(_, path): &(NodeId, PathBuf)| path.canonicalize().is_ok_and(|it| theirs.contains(&it));
    let shared = files.into_iter().filter(is_theirs).map(|(node, _)| node);
    NodeEvent::OwnerFound(look_up(place, &own.path), shared.collect())
}

fn look_up(place: &str, own_config: &Path) -> Whereabouts {
    match path_of(place).map(|path| path.canonicalize()) {
        Some(Ok(path)) if own_config.canonicalize().is_ok_and(|it| it == path) => Whereabouts::Gone,
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => Whereabouts::Gone,
        // One that this user may not look at is another user's.
        Some(_) => Whereabouts::StillThere,
        None => Whereabouts::Unknown,
    }
}

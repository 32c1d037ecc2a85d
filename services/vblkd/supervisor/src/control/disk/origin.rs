//! The snapshot that a new disk starts as, and whether its clone needs a crypt node.

use std::collections::BTreeSet;
use std::path::PathBuf;

use vblk_config::{Config, Edge, Header, Kind, Node, check_name};

use super::pool::Pool;
use crate::control::Error;

pub(super) struct Origin {
    /// As `VOLUME@NAME`.
    pub snapshot: String,
    /// What a client sees of it.
    pub size: u64,
    /// If it is encrypted: the key file, and the size of the LUKS header.
    pub encryption: Option<(PathBuf, u64)>,
    /// That of a disk on it, if the config gives one. Its partition table counts in these.
    pub block_size: Option<u32>,
}

impl Origin {
    /// `from` is what the user has named.
    pub fn find(config: &Config, pool: &Pool, from: &str) -> Result<Self, Error> {
        let name = pool.name;
        let in_pool = from.strip_prefix(name).and_then(|rest| rest.strip_prefix('/'));
        let Some((volume, snapshot_name)) = in_pool.and_then(|it| it.split_once('@')) else {
            return Err(Error::misuse(format!(
                "{from} is not {name}/VOLUME@NAME: a disk can start only as a snapshot of its own pool"
            )));
        };
        for part in [volume, snapshot_name] {
            check_name(part).map_err(|why| Error::misuse(format!("{from}: {why}")))?;
        }
        let snapshot = format!("{volume}@{snapshot_name}");
        let found = pool.describe(&snapshot)?.volume;
        let found = found.ok_or_else(|| Error::failed(format!("there is no snapshot {from}")))?;

        let is_origin = |edge: &Edge| {
            let child = &config.nodes[edge.node];
            child.name == name && [volume, &snapshot].contains(&&*child.exports[edge.export])
        };
        let above = above(config, is_origin);
        let block_size = above.iter().find_map(|node| match &node.kind {
            Kind::Disk(disk) => disk.block_size,
            _ => None,
        });
        let encryption = encryption(&above, is_origin, found.luks_data_offset).map_err(|why| {
            Error::failed(format!(
                "{from} {why}; make the clone with `vblk snap clone`, and put its nodes in the config"
            ))
        })?;
        let size = found.size.saturating_sub(encryption.as_ref().map_or(0, |(_, header)| *header));
        Ok(Self { snapshot, size, encryption, block_size })
    }
}

/// The nodes that sit on the snapshot or on its volume, however indirectly.
fn above(config: &Config, is_origin: impl Fn(&Edge) -> bool) -> Vec<&Node> {
    // Children come first, so one pass finds them all.
    let mut above = BTreeSet::new();
    for (index, node) in config.nodes.iter().enumerate() {
        if node.on.iter().any(|edge| is_origin(edge) || above.contains(&edge.node)) {
            above.insert(index);
        }
    }
    above.into_iter().map(|index| &config.nodes[index]).collect()
}

/// Goes by the nodes on the snapshot and on its volume, and by the LUKS header that the snapshot has.
/// Where those leave a doubt, the clone might be served as ciphertext, so that is an error.
fn encryption(
    above: &[&Node],
    is_origin: impl Fn(&Edge) -> bool,
    luks_data_offset: Option<u64>,
) -> Result<Option<(PathBuf, u64)>, String> {
    let is_directly_on = |node: &Node| node.on.iter().any(&is_origin);
    let mut crypts = above.iter().filter_map(|node| {
        let layer = node.kind.layer()?;
        Some((*node, layer, layer.key.as_ref()?))
    });

    let Some((node, layer, key)) = crypts.next() else {
        // A guest that writes the raw volume has a header of its own there.
        let is_raw = above.iter().any(|it| matches!(it.kind, Kind::Disk(_)) && it.writes);
        return match luks_data_offset {
            Some(_) if !is_raw => {
                Err("has a LUKS header, and the config has no crypt node that names its key file"
                    .into())
            }
            _ => Ok(None),
        };
    };
    let crypt = format!("crypt \"{}\"", node.name);
    if layer.header != Header::Key
        || !is_directly_on(node)
        || crypts.any(|(other, ..)| !is_directly_on(other))
    {
        return Err(format!(
            "is encrypted by {crypt}, which is not one LUKS node right on the volume"
        ));
    }
    let file =
        key.file.clone().ok_or(format!("is encrypted by {crypt}, which has no `key_file`"))?;
    let header =
        luks_data_offset.ok_or(format!("has no LUKS header, although {crypt} is on it"))?;
    Ok(Some((file, header)))
}

//! What a disk shows to its clients: its size, block size, serial and UUID.

use std::os::unix::ffi::OsStrExt;

use anyhow::{anyhow, ensure};
use uuid::Uuid;
use vblk_config::Disk;
use vblk_function::Geometry;
use vblk_router::Edge;

use super::{Supervisor, grant};

impl Supervisor {
    /// A disk on several nodes needs all of them to open, and then goes on with any.
    pub(super) fn disk_shape(
        &self,
        node: usize,
        disk: &Disk,
    ) -> anyhow::Result<(Geometry, Vec<Option<Edge>>)> {
        let on = &self.config.nodes[node].on;
        let is_there = |edge: &&vblk_config::Edge| self.geometry(node, **edge).is_ok();
        if let Some(last) = self.nodes[node].shape
            && (1..on.len()).contains(&on.iter().filter(is_there).count())
        {
            return Ok((
                last,
                on.iter().map(|it| Some(grant(*it, self.geometry(node, *it).ok()?))).collect(),
            ));
        }
        let below = self.only_geometry(node)?;
        let (mut nodes, mut block_size) = (Vec::new(), disk.block_size.unwrap_or(0));
        for &edge in on {
            let name = self.config.edge_name(edge);
            let child = self
                .geometry(node, edge)
                .map_err(|why| anyhow!("{name} is not available: {why}"))?;
            ensure!(
                disk.block_size.is_none() || block_size >= child.block_size,
                "block_size = {block_size} is less than the {}-byte blocks of {name}",
                child.block_size
            );
            block_size = block_size.max(child.block_size);
            nodes.push(Some(grant(edge, child)));
        }
        let size = below.size - below.size % u64::from(block_size);
        ensure!(size > 0, "{} is smaller than one block", self.config.edge_name(on[0]));
        let geometry =
            Geometry { size, block_size, granularity: below.granularity.max(block_size), ..below };
        Ok((geometry, nodes))
    }

    /// A host takes two namespaces with one UUID for two paths to one disk, so the name is not enough.
    pub(super) fn uuid_of(&self, name: &str) -> u128 {
        const VBLK: Uuid = Uuid::from_u128(0x5d0c_8f0e_6b1a_4c57_9a43_7662_6c6b_0001);
        let ids = ["/etc/machine-id", "/etc/hostname"]
            .map(|path| std::fs::read(path).unwrap_or_default());
        let config = self.config.path.canonicalize().unwrap_or_else(|_| self.config.path.clone());
        let machine = ids.iter().find(|id| !id.is_empty()).map_or(&[][..], |id| id.trim_ascii());
        Uuid::new_v5(&VBLK, &[machine, config.as_os_str().as_bytes(), name.as_bytes()].join(&0))
            .as_u128()
    }

    pub(super) fn disk_uuid(&self, node: usize, disk: &Disk) -> u128 {
        disk.uuid.unwrap_or_else(|| self.uuid_of(&self.config.nodes[node].name))
    }

    pub(super) fn disk_serial(&self, _node: usize, disk: &Disk) -> String {
        disk.serial.clone()
    }
}

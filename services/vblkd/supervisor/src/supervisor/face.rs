//! What a disk shows to its clients: its size, block size, serial and UUID.

use std::os::unix::ffi::OsStrExt;

use anyhow::{anyhow, ensure};
use uuid::Uuid;
use vblk_config::{Disk, Kind};
use vblk_function::Geometry;
use vblk_router::Edge;

use super::{Supervisor, grant};
use crate::record::serial;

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
        if disk.block_size.is_none() {
            block_size = self.recorder.record.block_size(&self.config, node, block_size)?;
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
        let known = self.recorder.record.get(&self.config, node).and_then(|it| it.uuid);
        let derived = || self.uuid_of(&self.config.nodes[node].name);
        disk.uuid.or(known.map(|it| it.as_u128())).unwrap_or_else(derived)
    }

    pub(super) fn disk_serial(&self, node: usize, disk: &Disk) -> String {
        let others = self.order.iter().filter(|other| **other != node).filter_map(|&other| {
            let Kind::Disk(disk) = &self.config.nodes[other].kind else { return None };
            Some((&*self.config.nodes[other].name, self.fixed_serial(other, disk)))
        });
        let chosen = || serial::choose(&self.config.nodes[node].name, others);
        self.fixed_serial(node, disk).map_or_else(chosen, String::from)
    }

    fn fixed_serial<'a>(&'a self, node: usize, disk: &'a Disk) -> Option<&'a str> {
        let known = || self.recorder.record.get(&self.config, node)?.serial.as_deref();
        disk.serial.as_deref().or_else(known)
    }

    /// Enters what a disk is about to show for the first time. Returns whether it has to wait for
    /// the record to be written: no client may use a store that a crash would make us forget.
    pub(super) fn waits_for_record(&mut self, node: usize) -> bool {
        let config = self.config.clone();
        let (Kind::Disk(disk), None) = (&config.nodes[node].kind, self.nodes[node].shape) else {
            return false;
        };
        let Ok((geometry, _)) = self.disk_shape(node, disk) else { return false };
        let (serial, uuid) = (self.disk_serial(node, disk), self.disk_uuid(node, disk));
        let entry = self.recorder.record.opened(&config, node);
        entry.block_size = disk.block_size.is_none().then_some(geometry.block_size);
        entry.serial = disk.serial.is_none().then_some(serial);
        entry.uuid = disk.uuid.is_none().then_some(Uuid::from_u128(uuid));
        self.recorder.is_behind()
    }
}

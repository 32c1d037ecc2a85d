//! Opens a disk in the router, keeps it up to date, and closes it.

use std::time::UNIX_EPOCH;

use serde_json::json;
use vblk_config::{Disk, Kind};
use vblk_function::Geometry;

use super::{Phase, Supervisor, grant, share};
use vblk_protocol::Order;

impl Supervisor {
    pub(super) fn close_unwanted_endpoints(&mut self, node: usize) {
        let Kind::Disk(disk) = self.config.nodes[node].kind.clone() else { return };
        let (unwanted, state) = (self.unwanted_endpoints(node, &disk), &mut self.nodes[node]);
        state.listeners.retain(|it| !unwanted.contains(&it.number));
        if !unwanted.is_empty()
            && state.phase == Phase::Up
            && let Err(error) = self.serve_disk(node, &disk)
        {
            log::warn!("{}: {error:#}", self.title(node));
        }
    }

    /// Opens a disk, or brings one that is open up to date.
    pub(super) fn start_disk(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        self.disk_shape(node, config)?;
        if self.choose_classifier(node)? && self.reload.is_none() {
            self.save_classifier(node);
        }
        self.open_endpoints(node, config)?;
        self.serve_disk(node, config)
    }

    fn serve_disk(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        let (geometry, nodes) = self.disk_shape(node, config)?;
        let (edge, mut share) =
            (grant(self.config.nodes[node].on[0], geometry), share::of(&self.config, node));
        share.writes_zeros = share.weight.is_some() && !geometry.unmaps;
        self.tell_router(node, &Order::SetDisk { node, edge, nodes, share }, &[]);
        self.send_classifier(node);
        self.restore_claim(node);
        let Geometry { size, block_size, granularity, read_only, unmaps, .. } = geometry;
        let name = self.config.nodes[node].name.clone();
        let uuid = self.disk_uuid(node, config);
        let mut sockets = std::mem::take(&mut self.nodes[node].listeners);
        let (serial, queues, zero_copy) =
            (self.disk_serial(node, config), config.queues, config.zero_copy);
        let disk = vblk_front::Disk {
            name,
            size,
            block_size,
            granularity,
            read_only,
            serial,
            uuid,
            queues,
            zero_copy,
            unmaps,
        };
        for socket in &mut sockets {
            socket.keeper = Some(self.keeper.clone());
            self.keeper.listen(
                socket.number,
                self.nodes[node].workers[0],
                socket.handle.try_clone()?,
            );
        }
        let endpoints = sockets.iter().map(|it| (it.number, it.wanted.endpoint.clone())).collect();
        self.tell_router(
            node,
            &Order::OpenDisk {
                node,
                disk,
                endpoints,
                allow: config.allow.clone(),
                shared: config.shared,
            },
            &[],
        );
        let state = &mut self.nodes[node];
        (state.phase, state.size, state.listeners) = (Phase::Starting, Some(size), sockets);
        state.shape = Some(geometry);
        if state.counted_since.is_none() {
            // One that replaces another within a second must still be told from it.
            let earliest = self.last_counted + u64::from(self.reload.is_some());
            self.last_counted = UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs()).max(earliest);
            state.counted_since = Some(self.last_counted);
        }

        Ok(())
    }

    pub(super) fn disk_opened(&mut self, node: usize) {
        let name = &self.config.nodes[node].name;
        let paths: Vec<_> =
            self.job.schemes().iter().map(|it| format!("/scheme/{it}/{name}")).collect();
        let (title, state) = (self.title(node), &mut self.nodes[node]);
        if state.phase == Phase::Starting {
            state.phase = Phase::Up;
        }
        let mut lines = Vec::new();
        if state.exports.replace(Vec::new()).is_none() && !paths.is_empty() {
            lines.push(format!("{title}: {}", paths.join(" and ")));
        }
        lines.extend(state.listeners.iter_mut().filter_map(|it| it.announcement(&title)));
        lines.into_iter().for_each(|line| self.say(line));
    }

    /// Its counts end with it, and whoever bills by them needs the last ones.
    pub(super) fn log_usage(&self, node: usize) {
        let usage = self.counters.1.usage(node, self.nodes[node].counted_since.unwrap_or(0));
        if usage.tallies().iter().any(|it| it.requests > 0) {
            log::info!("{} has closed, with the usage {}", self.title(node), json!(usage));
        }
    }

    pub(super) fn close_disk(&mut self, node: usize, config: &Disk) -> Phase {
        self.nodes[node].listeners.clear();
        match self.disk_shape(node, config) {
            Ok(_) => {
                self.tell_router(node, &Order::CloseDisk { node }, &[]);
                Phase::Stopping
            }
            Err(error) => {
                self.stopped(node, Err(format!("it cannot be flushed: {error}")));
                Phase::Stopped
            }
        }
    }
}

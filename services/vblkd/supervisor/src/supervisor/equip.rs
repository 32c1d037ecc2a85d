//! What a function's process is told and granted: the one place that says what it can reach.
//! A driver is granted other things, in `driver.rs`.

use std::os::fd::{AsFd, OwnedFd};

use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_function::control::{self, KEEP_BYTES};
use vblk_function::{OWN_BYTES, Start};
use vblk_os::{Doorbell, Link, shm};
use vblk_ring::CHANNEL_BYTES;
use vblk_router::POOL_BYTES;

use super::{Supervisor, grant};
use vblk_protocol::Order;

impl Supervisor {
    fn settings(&self, node: usize) -> Value {
        match &self.config.nodes[node].kind {
            Kind::Layer(layer) => layer.settings.clone(),
            Kind::Function(function) => json!(function.args),
            Kind::Remote(_) | Kind::Nvme(_) | Kind::File(_) | Kind::Disk(_) => Value::Null,
        }
    }

    /// What a function's next process is to be told, and its secret.
    pub(super) fn describe(
        &self,
        node: usize,
    ) -> anyhow::Result<(Start, (Option<String>, Option<OwnedFd>))> {
        let (config, this) = (&self.config, &self.config.nodes[node]);
        if this.on.len() == 1 {
            self.only_geometry(node)?;
        }
        let children = this.on.iter().map(|edge| control::Child {
            name: config.edge_name(*edge),
            geometry: self.geometry(node, *edge),
        });
        let (key_name, key) = self.key(node)?;
        let start = Start {
            name: this.name.clone(),
            settings: self.settings(node),
            children: children.collect(),
            exports: this.exports.clone(),
            making: self.making(node),
            boot: self.boot,
            transforms: this.kind.layer().is_some_and(|layer| layer.changes_data),
        };
        Ok((start, (key_name, key)))
    }

    /// Gives a waiting process its handles, and has the router let it reach its children.
    pub(super) fn equip(
        &mut self,
        node: usize,
        link: &Link,
        start: &Start,
        (key_name, key): (Option<String>, Option<OwnedFd>),
    ) -> anyhow::Result<()> {
        // All new for each process, so that nothing of a dead one's is left in them.
        let [its_bells, routers_bells] = Doorbell::between()?;
        let rings = [shm::create("vblk-ring", CHANNEL_BYTES)?, shm::create("vblk-own", OWN_BYTES)?];
        let lower = shm::create("vblk-lower", POOL_BYTES)?;
        let upper = start.transforms.then(|| shm::create("vblk-upper", POOL_BYTES)).transpose()?;
        let keep = self.nodes[node].function.keep(KEEP_BYTES)?;
        let keys = self.key_handles(node, &keep, key)?;
        let routers: Vec<_> = routers_bells
            .iter()
            .chain(&rings)
            .chain([&lower])
            .chain(&upper)
            .map(AsFd::as_fd)
            .collect();
        // One that only maps addresses gets no data: its lower pool is for the router's copies.
        let pools = upper.iter().flat_map(|upper| [upper, &lower]);
        let own = its_bells.iter().chain(&rings).chain([&keep]).chain(pools).map(AsFd::as_fd);
        let own: Vec<_> = own.chain(keys.iter().map(AsFd::as_fd)).collect();

        let edges = self.config.nodes[node].on.iter().zip(&start.children);
        let children =
            edges.map(|(edge, child)| Some(grant(*edge, *child.geometry.as_ref().ok()?))).collect();
        self.tell_router(
            node,
            &Order::Attach { node, children, exports: start.exports.len() },
            &routers,
        );
        self.nodes[node].function.attached = true;
        let mut remembered = self.remembered(node);
        if self.config.nodes[node].kind.layer().is_some() {
            remembered.situation = self.situation(node, key_name);
        }
        // If it is dead already, its listener says so.
        let _ = link.send(&(start, remembered), &own);
        Ok(())
    }
}

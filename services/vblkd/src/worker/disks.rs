//! Opening, changing and closing a worker's disks, and their front ends.

use std::os::fd::OwnedFd;

use anyhow::Context as _;
use ipnet::IpNet;
use vblk_front::{Disk, FrontEnd, Nbd, News, NvmeTcp, Schemes, VdiskSocket};
use vblk_router::Client;

use super::{CLOSER, DiskPort, Worker};
use vblk_protocol::{Boot, Clients, Endpoint};

pub struct Front {
    /// Both are `None` for the schemes, which have every disk.
    pub node: Option<usize>,
    endpoint: Option<u64>,
    pub front_end: Box<dyn FrontEnd>,
}

impl Worker {
    fn add_front(
        &mut self,
        node: Option<usize>,
        endpoint: Option<u64>,
        open: impl FnOnce(&mut DiskPort) -> std::io::Result<Box<dyn FrontEnd>>,
    ) -> anyhow::Result<()> {
        let is_free =
            |(id, front): &(u32, &Option<Front>)| front.is_none() && !self.core.router.owes(*id);
        let id = match (0..).zip(&self.fronts).find(is_free) {
            Some((id, _)) => id,
            None => self.fronts.len().try_into()?,
        };
        let front_end = open(&mut DiskPort { core: &mut self.core, node, id })?;
        self.closed.retain(|(closed, _)| *closed != id);
        self.fronts.resize_with(self.fronts.len().max(id as usize + 1), || None);
        self.fronts[id as usize] = Some(Front { node, endpoint, front_end });
        Ok(())
    }

    pub(super) fn open_schemes(&mut self, boot: &Boot) -> anyhow::Result<()> {
        self.add_front(None, None, |port| Schemes::open(&boot.schemes, boot.of_a_drive, port))
            .context("its schemes cannot be made")
    }

    /// Tells the schemes, and the front ends of this disk.
    pub(super) fn announce(&mut self, disk: Option<usize>, news: &News) {
        for (front, id) in self.fronts.iter_mut().zip(0..) {
            if let Some(front) = front.as_mut().filter(|it| it.node.is_none() || it.node == disk) {
                let port = &mut DiskPort { core: &mut self.core, node: front.node, id };
                front.front_end.hear(news.clone(), port);
            }
        }
    }

    pub(super) fn open_disk(
        &mut self,
        node: usize,
        disk: &Disk,
        endpoints: Vec<((u64, Endpoint), OwnedFd)>,
        allow: &[IpNet],
        shared: bool,
    ) -> anyhow::Result<()> {
        self.core.writers_of(node).set_shared(shared || disk.read_only);
        self.announce(Some(node), &News::Evicted);
        self.core.is_open.resize(self.core.is_open.len().max(node + 1), false);
        let news = match std::mem::replace(&mut self.core.is_open[node], true) {
            true => News::Changed(node, disk.clone(), allow.into()),
            false => News::Opened(node, disk.clone()),
        };
        self.close_endpoints(node, |old| endpoints.iter().all(|((new, _), _)| old != Some(*new)));
        self.announce(Some(node), &news);
        for ((number, endpoint), listener) in endpoints {
            if self.fronts.iter().flatten().any(|front| front.endpoint == Some(number)) {
                continue;
            }
            let (disk, allow) = (disk.clone(), allow.to_vec());
            self.add_front(Some(node), Some(number), |port| {
                Ok(match endpoint {
                    Endpoint::ForVmm(kind) => kind.open(listener, disk, port)?,
                    Endpoint::NvmeTcp => Box::new(NvmeTcp::new(listener, allow, disk, port)?),
                    Endpoint::Vdisk => Box::new(VdiskSocket::new(listener, node, disk, port)?),
                    Endpoint::Nbd { is_tcp } => {
                        Box::new(Nbd::new(listener, is_tcp.then_some(allow), disk, port)?)
                    }
                })
            })?;
        }
        Ok(())
    }

    pub(super) fn close_disk(&mut self, node: usize) {
        // Nothing is acknowledged from here on, so the flush covers all that ever was.
        self.close_fronts(node);
        self.core.router.close_disk(node, Client { id: CLOSER, token: node as u64 });
    }

    pub(super) fn close_fronts(&mut self, node: usize) {
        self.close_endpoints(node, |_| true);
        self.announce(None, &News::Closed(node));
        self.core.is_open.get_mut(node).map(std::mem::take);
        self.core.router.turn_away(node);
    }

    fn close_endpoints(&mut self, disk: usize, picks: impl Fn(Option<u64>) -> bool) {
        let closed_before = self.closed.len();
        for (front, id) in self.fronts.iter_mut().zip(0..) {
            if let Some(mut front) = front.take_if(|it| it.node == Some(disk) && picks(it.endpoint))
            {
                front.front_end.close(&mut DiskPort { core: &mut self.core, node: front.node, id });
                self.closed.push((id, disk));
            }
        }
        for at in closed_before..self.closed.len() {
            self.hold_back_writers(disk, self.closed[at].0);
        }
    }

    /// A disk goes only after the requests of its last clients, which carry its export's number.
    #[cold]
    pub(super) fn remove_the_drained(&mut self) {
        self.closed.retain(|(id, _)| self.core.router.owes(*id));
        for node in
            self.leaving.extract_if(.., |node| self.closed.iter().all(|(_, disk)| disk != node))
        {
            self.core.router.remove(node);
        }
    }

    pub(super) fn clients(&self) -> Clients {
        let mut clients = Clients::default();
        for Front { node, endpoint, front_end } in self.fronts.iter().flatten() {
            clients.stranded.extend(front_end.stranded().map(|what| (*node, what)));
            let disks = node.map_or(0..self.core.is_open.len(), |node| node..node + 1);
            let used = disks.filter(|disk| front_end.has_clients(*disk));
            clients.attached.extend(used.map(|disk| (disk, *endpoint)));
        }
        clients
    }
}

//! Opening, changing and closing a worker's disks, and their front ends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ipnet::IpNet;
use vblk_front::schemes::Schemes;
use vblk_front::{
    Disk, FrontEnd, Inherited, Nbd, News, NvmeTcp, Port, Survivor, Ticket, VdiskSocket,
};
use vblk_protocol::keeper::ToKeeper;
use vblk_protocol::{Endpoint, Notice};
use vblk_router::Client;

use super::port::{DiskPort, Place};
use super::{CLOSER, Worker};

/// What [`vblk_protocol::Order::OpenDisk`] asks for.
pub struct Opening {
    pub node: usize,
    pub disk: Disk,
    pub endpoints: Vec<(u64, Endpoint)>,
    pub allow: Vec<IpNet>,
    pub shared: bool,
}

/// A front end that has been closed. Its requests outlive it, and carry its number.
pub struct Draining {
    id: u32,
    disk: usize,
    /// Keeps the next writer waiting for them.
    _ticket: Option<Ticket>,
}

fn open_front_end(
    endpoint: &Endpoint,
    opening: &Opening,
    port: &mut dyn Port,
) -> io::Result<Box<dyn FrontEnd>> {
    let (disk, allow) = (opening.disk.clone(), opening.allow.clone());
    Ok(match endpoint {
        Endpoint::ForVmm(kind) => kind.open(disk, port)?,
        Endpoint::NvmeTcp => Box::new(NvmeTcp::new(allow, disk, port)?),
        Endpoint::Vdisk => Box::new(VdiskSocket::new(opening.node, disk, port)),
        Endpoint::Nbd { is_tcp } => Box::new(Nbd::new(is_tcp.then_some(allow), disk, port)?),
    })
}

fn hang_up_on(survivors: impl IntoIterator<Item = Survivor>, port: &dyn Port) {
    for Survivor { accepted, .. } in survivors {
        port.hang_up(accepted.key, accepted.socket.as_fd());
    }
}

impl Worker {
    fn add_front(
        &mut self,
        disk: Option<usize>,
        endpoint: Option<u64>,
        mut inherited: Inherited,
        open: impl FnOnce(&mut dyn Port) -> io::Result<Box<dyn FrontEnd>>,
    ) -> io::Result<()> {
        let is_sealed = disk.is_some_and(|disk| self.core.seals.covers(disk, endpoint));
        let place = Place { id: self.fronts.take_number(), disk, endpoint, is_sealed };
        let mut port = DiskPort { core: &mut self.core, place: &place };
        let is_evicted = |it: &mut Survivor| it.ticket.as_ref().is_some_and(Ticket::is_evicted);
        hang_up_on(inherited.clients.extract_if(.., is_evicted), &port);
        port.core.inherited.set(inherited);
        let opened = open(&mut port);
        hang_up_on(port.inherit().clients, &port);
        let front_end = opened.inspect_err(|_| self.fronts.free_number(place.id))?;
        self.fronts.insert(place, front_end, self.now);
        if endpoint.is_some() {
            self.fronts.knock(place.id, self.now, &mut self.core);
        }
        Ok(())
    }

    pub(super) fn open_schemes(
        &mut self,
        handles: Vec<OwnedFd>,
        of_a_drive: bool,
    ) -> io::Result<()> {
        self.add_front(None, None, Inherited::default(), |port| {
            Ok(Box::new(Schemes::open(handles, of_a_drive, port)?))
        })
    }

    /// Tells the schemes, and the front ends of this disk.
    pub(super) fn announce(&mut self, disk: Option<usize>, news: &News) {
        let mut hearers = self.fronts.of_disk(None);
        hearers.extend(disk.iter().flat_map(|disk| self.fronts.of_disk(Some(*disk))));
        for id in hearers {
            self.fronts.visit(id, self.now, &mut self.core, |it, port| it.hear(news.clone(), port));
        }
    }

    /// Opens a disk, or brings an open one up to date, and answers the supervisor.
    pub(super) fn open_disk(&mut self, opening: &Opening) {
        let node = opening.node;
        let notice = match self.open_endpoints(opening) {
            Ok(()) => Notice::Opened { node, result: Ok(()) },
            // The endpoints that are open go on.
            Err(error) if vblk_os::is_shortage(&error) => {
                Notice::Lacks { node, reason: error.to_string() }
            }
            Err(error) => {
                self.close_fronts(node);
                Notice::Opened { node, result: Err(error.to_string()) }
            }
        };
        self.core.notices.push(notice);
    }

    fn open_endpoints(&mut self, opening: &Opening) -> io::Result<()> {
        let Opening { node, ref disk, ref endpoints, ref allow, shared } = *opening;
        // Every survivor has its claim again before any front end can let in a new client.
        let writers = self.core.writers_of(node).clone();
        let new = endpoints.iter().filter(|(number, _)| self.fronts.of_endpoint(*number).is_none());
        let new: Vec<_> = new.map(|it| (it, self.core.keeper.inherit(it.0, &writers))).collect();
        self.core.keeper.disinherit(node);
        writers.set_shared(shared || disk.read_only);
        self.announce(Some(node), &News::Evicted);

        self.core.is_open.resize(self.core.is_open.len().max(node + 1), false);
        let news = match std::mem::replace(&mut self.core.is_open[node], true) {
            true => News::Changed(node, disk.clone(), allow.clone()),
            false => News::Opened(node, disk.clone()),
        };
        self.close_endpoints(node, |old| endpoints.iter().all(|(new, _)| old != Some(*new)));
        self.announce(Some(node), &news);

        let mut result = Ok(());
        for ((number, endpoint), inherited) in new {
            let open = |port: &mut dyn Port| open_front_end(endpoint, opening, port);
            if let Err(error) = self.add_front(Some(node), Some(*number), inherited, open) {
                self.core.keeper.tell(&ToKeeper::Clear { endpoint: *number });
                result = Err(error);
            }
        }
        result
    }

    pub(super) fn close_disk(&mut self, node: usize) {
        // Nothing is acknowledged from here on, so the flush covers all that ever was.
        self.close_fronts(node);
        self.core.router.close_disk(node, Client { id: CLOSER, token: node as u64 });
    }

    pub(super) fn close_fronts(&mut self, node: usize) {
        self.core.keeper.disinherit(node);
        self.close_endpoints(node, |_| true);
        self.announce(None, &News::Closed(node));
        self.core.is_open.get_mut(node).map(std::mem::take);
        self.core.router.turn_away(node);
    }

    fn close_endpoints(&mut self, disk: usize, picks: impl Fn(Option<u64>) -> bool) {
        let mut ids = self.fronts.of_disk(Some(disk));
        ids.retain(|id| self.fronts.get(*id).is_some_and(|front| picks(front.place.endpoint)));
        for id in ids {
            let Some(mut front) = self.fronts.remove(id) else { continue };
            front.front_end.close(&mut DiskPort { core: &mut self.core, place: &front.place });
            if let Some(endpoint) = front.place.endpoint {
                self.core.keeper.tell(&ToKeeper::Clear { endpoint });
            }
            let ticket = self.core.router.owes(id).then(|| self.core.writers_of(disk).hold_back());
            self.draining.push(Draining { id, disk, _ticket: ticket });
        }
    }

    /// A disk goes only after the requests of its last clients, which carry its export's number.
    /// Returns whether any node was removed.
    #[cold]
    pub(super) fn forget_the_drained(&mut self) -> bool {
        for drained in self.draining.extract_if(.., |it| !self.core.router.owes(it.id)) {
            self.fronts.free_number(drained.id);
        }
        let before = self.leaving.len();
        let is_drained = |node: &mut usize| self.draining.iter().all(|it| it.disk != *node);
        for node in self.leaving.extract_if(.., is_drained) {
            self.core.router.remove(node);
        }
        self.leaving.len() < before
    }
}

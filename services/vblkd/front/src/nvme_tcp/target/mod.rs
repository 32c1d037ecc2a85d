//! The controllers that hosts have made, and the queues that belong to each.
//!
//! A controller lasts as long as its admin queue's connection, or until its host falls silent.

mod commands;
mod saved;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use vblk_nvme::fabrics::{ANY_CONTROLLER, Discovery};
use vblk_nvme::{Command, Completion, Status};
use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use self::saved::SESSION_BYTES;
use super::slots::{INLINE, MAX_TRANSFER, SLOTS};
use crate::nvme::{self, Controller, Namespace, Outcome, Plan, Profile, Transport, padded};
use crate::warnings::Warnings;
use crate::{Disk, Port};

/// One worker serves them all, so more would only take memory.
const MAX_QUEUES: u16 = 8;
/// How long a discovery controller without a keep-alive timer may be silent.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(120);
/// A timer that has run out is looked at again after this long. The router may have been stopped,
/// with the host's commands waiting unread.
const GRACE: Duration = Duration::from_millis(50);
/// Higher ids have other meanings.
const MAX_CONTROLLER_ID: u16 = 0xffef;

/// What a connection is, once it has connected.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Queue {
    pub controller: u16,
    pub id: u16,
    pub entries: u16,
    /// How often its controller had been reset when it connected.
    resets: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Host {
    id: [u8; 16],
    name: [u8; 256],
}

#[derive(Clone, Copy)]
pub enum Tag {
    Command { connection: usize, slot: u8, id: u16 },
    Shutdown { connection: usize },
}

pub enum Done {
    Result(u64),
    Data(Vec<u8>),
    /// An error that has a result.
    Refused(Status, u64),
    Later,
    AwaitsEvent,
    /// It has reset the controller, whose requests for events end without an answer.
    Reset,
}

struct Session {
    controller: Controller,
    host: Host,
    /// It wraps around.
    resets: u16,
    /// By queue.
    connections: Vec<Option<usize>>,
    /// The discovery log, for where this host has found us.
    discovery: Vec<u8>,
    /// A command has come since the timer was last set.
    is_alive: bool,
    expires: Option<Instant>,
    /// The timer has run out, and [`GRACE`] has begun.
    is_overdue: bool,
}

impl Session {
    /// `admin` is the connection of its admin queue, on which the host has found us `here`.
    fn new(
        controller: Controller,
        host: Host,
        admin: usize,
        disk: &Disk,
        here: Option<SocketAddr>,
    ) -> Self {
        let Profile { transport, max_queues, .. } = controller.profile;
        let io_queues = if transport == Transport::Discovery { 0 } else { max_queues };
        let mut connections = vec![None; usize::from(io_queues) + 1];
        connections[0] = Some(admin);
        Self {
            controller,
            host,
            resets: 0,
            connections,
            discovery: here.map(|it| discovery_log(disk, it)).unwrap_or_default(),
            is_alive: true,
            expires: None,
            is_overdue: false,
        }
    }
}

pub struct Target {
    pub namespace: Namespace<Tag>,
    pub warnings: Warnings,
    /// The connections to hang up on.
    pub doomed: Vec<usize>,
    /// The inherited admin queues whose hosts do not know that the disk has grown.
    pub unannounced: Vec<usize>,
    /// The inherited admin queues whose controllers wait for the flush of a shutdown.
    unflushed: Vec<usize>,
    sessions: Vec<Session>,
    last_id: u16,
    data: Vec<Slice>,
}

fn profile(discovers: bool, max_queues: u16) -> Profile {
    let transport =
        if discovers { Transport::Discovery } else { Transport::Fabric { inline: INLINE } };
    Profile { transport, max_transfer: MAX_TRANSFER, max_entries: SLOTS.into(), max_queues }
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

fn discovery_log(disk: &Disk, here: SocketAddr) -> Vec<u8> {
    let (mut log, address) = (Discovery::new_zeroed(), here.ip().to_canonical());
    log.generation = 1.into();
    log.records = 1.into();
    log.port_id = 1.into();
    log.transport = Discovery::TCP;
    log.subsystem_type = Discovery::NVM_SUBSYSTEM;
    log.address_family = if address.is_ipv4() { Discovery::IPV4 } else { Discovery::IPV6 };
    log.controller = ANY_CONTROLLER.into();
    log.max_admin_entries = 32.into();
    log.address = padded(&address.to_string(), b' ');
    log.service = padded(&here.port().to_string(), b' ');
    log.subsystem = padded(&nvme::nqn(disk.uuid), 0);
    log.as_bytes().to_vec()
}

impl Target {
    pub fn new(disk: Disk) -> Self {
        Self {
            warnings: Warnings::new(&disk.name, super::PROTOCOL),
            namespace: Namespace::new(disk),
            doomed: Vec::new(),
            unannounced: Vec::new(),
            unflushed: Vec::new(),
            sessions: Vec::new(),
            last_id: 0,
            data: Vec::new(),
        }
    }

    /// Goes on with what takes no new command. Returns whether there was anything.
    #[inline]
    pub fn poll(&mut self, port: &mut dyn Port) -> bool {
        while let Some(admin) = self.unflushed.pop() {
            self.flush_for_shutdown(admin, port);
        }
        self.namespace.poll(port)
    }

    /// `admin` is the connection of the controller's admin queue.
    fn flush_for_shutdown(&mut self, admin: usize, port: &mut dyn Port) {
        let mut sessions = self.sessions.iter_mut();
        let Some(session) = sessions.find(|it| it.connections[0] == Some(admin)) else { return };
        let tag = Tag::Shutdown { connection: admin };
        if let Some(outcome) = self.namespace.start(tag, Plan::FLUSH, &mut self.data, false, port) {
            session.controller.has_shut_down(outcome.is_ok());
        }
    }

    pub fn has_controllers(&self) -> bool {
        !self.sessions.is_empty()
    }

    fn session(&mut self, queue: Option<Queue>) -> Option<&mut Session> {
        let id = queue?.controller;
        self.sessions.iter_mut().find(|session| session.controller.id == id)
    }

    /// The name and the id of the host that a queue is for, unless it only discovers.
    pub fn host(&mut self, queue: Option<Queue>) -> Option<(String, [u8; 16])> {
        let session = self
            .session(queue)
            .filter(|it| it.controller.profile.transport != Transport::Discovery)?;
        let Host { id, name } = &session.host;
        Some((String::from_utf8_lossy(text(name)).into(), *id))
    }

    pub fn controller(&mut self, queue: Option<Queue>) -> Option<&mut Controller> {
        self.session(queue).map(|session| &mut session.controller)
    }

    #[inline]
    pub fn plan(&mut self, queue: Queue, command: &Command) -> Outcome<Plan> {
        let session = self.sessions.iter_mut().find(|it| it.controller.id == queue.controller);
        let session =
            session.filter(|it| it.controller.is_running()).ok_or(Status::OUT_OF_SEQUENCE)?;
        session.is_alive = true;
        self.namespace.plan(command, &session.controller)
    }

    #[inline]
    pub fn start(
        &mut self,
        tag: Tag,
        plan: Plan,
        data: Option<Slice>,
        port: &mut dyn Port,
    ) -> Option<Outcome> {
        self.data.extend(data);
        self.namespace.start(tag, plan, &mut self.data, false, port)
    }

    #[inline]
    pub fn conclude(&mut self, queue: Option<Queue>, id: u16, outcome: Outcome<()>) -> Completion {
        let (number, outcome) = (queue.map_or(0, |queue| queue.id), outcome.map(|()| 0));
        match self.controller(queue) {
            Some(controller) => controller.events.conclude(number, id, outcome),
            None => nvme::Events::default().conclude(number, id, outcome),
        }
    }

    /// A connection has ended. With an admin queue, its controller and its other queues end.
    pub fn forget(&mut self, gone: usize, queue: Option<Queue>) {
        self.namespace.orphan(
            |(Tag::Command { connection, .. } | Tag::Shutdown { connection })| *connection == gone,
        );
        self.doomed.retain(|other| *other != gone);
        let Some(queue) = queue else { return };
        let Some(index) = self.sessions.iter().position(|it| it.controller.id == queue.controller)
        else {
            return;
        };
        if let Some(place) = self.sessions[index].connections.get_mut(usize::from(queue.id)) {
            place.take_if(|it| *it == gone);
        }
        if queue.id == 0 {
            self.doomed.extend(self.sessions.swap_remove(index).connections.into_iter().flatten());
        }
    }

    /// Sets the keep-alive timers, and ends the controllers whose hosts have fallen silent.
    pub fn expire(&mut self) {
        let now = std::cell::LazyCell::new(Instant::now);
        for session in &mut self.sessions {
            let Controller { features, profile, .. } = &session.controller;
            if std::mem::take(&mut session.is_alive) {
                session.is_overdue = false;
                session.expires = match features.keep_alive {
                    0 => (profile.transport == Transport::Discovery)
                        .then(|| *now + DISCOVERY_TIMEOUT),
                    millis => Some(*now + Duration::from_millis(millis.into())),
                };
            } else if session.expires.is_some_and(|expires| *now >= expires) {
                if !std::mem::replace(&mut session.is_overdue, true) {
                    session.expires = Some(*now + GRACE);
                    continue;
                }
                self.warnings.warn("dropped a client whose keep-alive timer ran out");
                self.doomed.extend(session.connections[0]);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sessions.iter().filter_map(|session| session.expires).min()
    }
}

//! The controllers that hosts have made, and the commands of NVMe over Fabrics that make them.
//!
//! A controller lasts as long as its admin queue's connection, or until its host falls silent.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use vblk_nvme::fabrics::{self, ANY_CONTROLLER, Connect, DISCOVERY_NQN, Discovery, MAX_NQN};
use vblk_nvme::{Command, Completion, Status, register};
use vblk_os::Slice;
use zerocopy::{FromZeros, IntoBytes};

use super::slots::{INLINE, MAX_TRANSFER, SLOTS};
use crate::nvme::{self, Answer, Change, Controller, Namespace, Outcome, Plan, Profile, Transport};
use crate::nvme::{dword, padded, words};
use crate::warnings::Warnings;
use crate::{Disk, Port};

/// One worker serves them all, so more would only take memory.
const MAX_QUEUES: u16 = 8;
/// Of each kind: for the disk, and for discovery.
const MAX_CONTROLLERS: usize = 8;
/// How long a discovery controller without a keep-alive timer may be silent.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(120);
/// Higher ids have other meanings.
const MAX_CONTROLLER_ID: u16 = 0xffef;

/// What a connection is, once it has connected.
#[derive(Clone, Copy)]
pub struct Queue {
    pub controller: u16,
    pub id: u16,
    pub entries: u16,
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
    /// Its id and its name.
    host: ([u8; 16], [u8; 256]),
    /// By queue.
    connections: Vec<Option<usize>>,
    /// The discovery log, for where this host has found us.
    discovery: Vec<u8>,
    /// A command has come since the timer was last set.
    is_alive: bool,
    expires: Option<Instant>,
}

pub struct Target {
    pub namespace: Namespace<Tag>,
    pub warnings: Warnings,
    /// The connections to hang up on.
    pub doomed: Vec<usize>,
    sessions: Vec<Session>,
    last_id: u16,
    data: Vec<Slice>,
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Names the field of a Connect that is wrong, by its offset in the command or in its data.
fn wrong(offset: u16, in_data: bool) -> Done {
    Done::Refused(Status::INVALID_CONNECT_PARAMETER, u64::from(in_data) << 16 | u64::from(offset))
}

fn discovery_log(disk: &Disk, here: SocketAddr) -> Vec<u8> {
    let (mut log, address) = (Discovery::new_zeroed(), here.ip().to_canonical());
    (log.generation, log.records, log.port_id) = (1.into(), 1.into(), 1.into());
    (log.transport, log.subsystem_type) = (Discovery::TCP, Discovery::NVM_SUBSYSTEM);
    log.address_family = if address.is_ipv4() { Discovery::IPV4 } else { Discovery::IPV6 };
    (log.controller, log.max_admin_entries) = (ANY_CONTROLLER.into(), 32.into());
    (log.address, log.service) =
        (padded(&address.to_string(), b' '), padded(&here.port().to_string(), b' '));
    log.subsystem = padded(&nvme::nqn(disk.uuid), 0);
    log.as_bytes().to_vec()
}

impl Target {
    pub fn new(disk: Disk) -> Self {
        let (warnings, (doomed, sessions, data)) =
            (Warnings::new(&disk.name, super::PROTOCOL), Default::default());
        Self { namespace: Namespace::new(disk), warnings, doomed, sessions, last_id: 0, data }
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
        let (id, name) = &session.host;
        Some((String::from_utf8_lossy(text(name)).into(), *id))
    }

    pub fn controller(&mut self, queue: Option<Queue>) -> Option<&mut Controller> {
        self.session(queue).map(|session| &mut session.controller)
    }

    /// Makes a connection a queue (3.3 of NVMe over Fabrics).
    pub fn connect(
        &mut self,
        connection: usize,
        here: Option<SocketAddr>,
        command: &Command,
        data: Connect,
    ) -> Result<Queue, Done> {
        let ([format, id], [last, _]) = (words(command, 0), words(command, 1));
        let discovers = text(&data.subsystem) == DISCOVERY_NQN.as_bytes();
        let nqn = nvme::nqn(self.namespace.disk.uuid);
        if format != 0 {
            return Err(Done::Refused(Status::INCOMPATIBLE_FORMAT, 0));
        } else if !discovers && text(&data.subsystem) != nqn.as_bytes() {
            self.warnings.warn(format_args!("a client asked for another subsystem than {nqn}"));
            return Err(wrong(256, true));
        } else if last == 0 || last >= SLOTS.into() {
            return Err(wrong(44, false));
        } else if discovers && id > 0 {
            return Err(wrong(42, false));
        } else if !(1..=MAX_NQN).contains(&text(&data.host).len()) {
            return Err(wrong(512, true));
        }
        let mut host = (data.host_id, [0; 256]);
        host.1[..text(&data.host).len()].copy_from_slice(text(&data.host));
        let mut queue = Queue { controller: data.controller.get(), id, entries: last + 1 };
        if id > 0 {
            let session = self
                .session(Some(queue))
                .filter(|it| {
                    it.host == host && it.controller.profile.transport != Transport::Discovery
                })
                .ok_or(wrong(16, true))?;
            let Session { controller, connections, .. } = session;
            let is_given = controller.features.queues.iter().all(|count| id <= *count);
            let place = connections
                .get_mut(usize::from(id))
                .filter(|_| is_given && controller.is_running())
                .ok_or(wrong(42, false))?;
            if place.is_some() {
                return Err(Done::Refused(Status::OUT_OF_SEQUENCE, 0));
            }
            (*place, controller.features.has_made_queues) = (Some(connection), true);
            return Ok(queue);
        }
        let transport =
            if discovers { Transport::Discovery } else { Transport::Fabric { inline: INLINE } };
        let alike = self.sessions.iter().filter(|it| it.controller.profile.transport == transport);
        if queue.controller != ANY_CONTROLLER {
            return Err(wrong(16, true));
        } else if alike.count() == MAX_CONTROLLERS {
            self.warnings
                .warn(format_args!("refused a client: there are {MAX_CONTROLLERS} controllers"));
            return Err(Done::Refused(Status::CONTROLLER_BUSY, 0));
        }
        queue.controller = loop {
            self.last_id = self.last_id % MAX_CONTROLLER_ID + 1;
            if self.sessions.iter().all(|session| session.controller.id != self.last_id) {
                break self.last_id;
            }
        };
        let max_queues = self.namespace.disk.queues.clamp(1, MAX_QUEUES);
        let profile = Profile {
            transport,
            max_transfer: MAX_TRANSFER,
            max_entries: SLOTS.into(),
            max_queues,
        };
        let mut controller = Controller::new(profile, queue.controller);
        controller.features.keep_alive = dword(command, 2);
        let mut connections = vec![None; if discovers { 1 } else { usize::from(max_queues) + 1 }];
        connections[0] = Some(connection);
        let discovery = here.map(|it| discovery_log(&self.namespace.disk, it)).unwrap_or_default();
        self.sessions.push(Session {
            controller,
            host,
            connections,

            discovery,
            is_alive: true,
            expires: None,
        });
        Ok(queue)
    }

    pub fn admin(
        &mut self,
        queue: Queue,
        connection: usize,
        command: &Command,
        port: &mut dyn Port,
    ) -> Outcome<Done> {
        let session = self.sessions.iter_mut().find(|it| it.controller.id == queue.controller);
        let session = session.ok_or(Status::OUT_OF_SEQUENCE)?;
        let controller = &mut session.controller;
        session.is_alive = true;
        if controller.is_resetting() && !self.namespace.has_orphans() {
            controller.has_drained();
        }
        if command.opcode != fabrics::OPCODE {
            controller.is_running().then_some(()).ok_or(Status::OUT_OF_SEQUENCE)?;
            return Ok(match controller.execute(command, &self.namespace, &session.discovery)? {
                Answer::Result(result) => Done::Result(result.into()),
                Answer::Data(bytes) => Done::Data(bytes),
                Answer::Later => Done::AwaitsEvent,
                Answer::Abort { queue, id: meant } => {
                    let at = session.connections.get(usize::from(queue)).copied().flatten();
                    let picks = |tag: &Tag| matches!(*tag, Tag::Command { connection, id, .. } if Some(connection) == at && id == meant);
                    self.namespace.abandon(Status::ABORTED, picks);
                    Done::Result(1)
                }
            });
        }
        let (is_long, offset) = (dword(command, 0) & 7, dword(command, 1) as usize);
        match (command.namespace.as_bytes()[0], is_long, offset) {
            (fabrics::PROPERTY_GET, 1, register::CAPABILITIES) => {
                let [low, high] = [0, 4].map(|half| u64::from(controller.read(half).unwrap_or(0)));
                Ok(Done::Result(high << 32 | low))
            }
            (fabrics::PROPERTY_GET, 0, 8..) => controller
                .read(offset)
                .map(|it| Done::Result(it.into()))
                .ok_or(Status::INVALID_FIELD),
            (fabrics::PROPERTY_SET, 0, register::CONFIGURATION) => {
                match controller.configure(dword(command, 2)) {
                    Change::None | Change::Enable => {}
                    Change::Reset => {
                        self.doomed
                            .extend(session.connections[1..].iter_mut().filter_map(Option::take));
                        self.namespace.orphan(|tag| match *tag {
                            Tag::Command { connection, .. } => self.doomed.contains(&connection),
                            Tag::Shutdown { connection: of } => of == connection,
                        });
                        return Ok(Done::Reset);
                    }
                    Change::Shutdown if controller.profile.transport == Transport::Discovery => {
                        controller.has_shut_down(true)
                    }
                    Change::Shutdown => {
                        let tag = Tag::Shutdown { connection };
                        if let Some(outcome) =
                            self.namespace.start(tag, Plan::FLUSH, &mut self.data, false, port)
                        {
                            controller.has_shut_down(outcome.is_ok());
                        }
                    }
                }
                Ok(Done::Result(0))
            }
            (fabrics::PROPERTY_GET | fabrics::PROPERTY_SET, ..) => Err(Status::INVALID_FIELD),

            _ => Err(Status::INVALID_OPCODE),
        }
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
        self.sessions[index].connections[usize::from(queue.id)].take_if(|it| *it == gone);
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
                session.expires = match features.keep_alive {
                    0 => (profile.transport == Transport::Discovery)
                        .then(|| *now + DISCOVERY_TIMEOUT),
                    millis => Some(*now + Duration::from_millis(millis.into())),
                };
            } else if session.expires.is_some_and(|expires| *now >= expires) {
                self.warnings.warn("dropped a client whose keep-alive timer ran out");
                self.doomed.extend(session.connections[0]);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sessions.iter().filter_map(|session| session.expires).min()
    }
}

//! The commands of NVMe over Fabrics, and the way of all other admin commands to a controller.

use std::net::SocketAddr;

use vblk_nvme::fabrics::{self, ANY_CONTROLLER, Connect, DISCOVERY_NQN, MAX_NQN};
use vblk_nvme::{Command, Status, register};
use zerocopy::IntoBytes;

use super::{
    Done, Host, MAX_CONTROLLER_ID, MAX_QUEUES, Queue, Session, Tag, Target, profile, text,
};
use crate::Port;
use crate::nvme::{self, Answer, Change, Controller, Outcome, Transport, dword, words};
use crate::nvme_tcp::slots::SLOTS;

/// Of each kind: for the disk, and for discovery.
const MAX_CONTROLLERS: usize = 8;

/// Names the field of a Connect that is wrong, by its offset in the command or in its data.
fn wrong(offset: u16, in_data: bool) -> Done {
    Done::Refused(Status::INVALID_CONNECT_PARAMETER, u64::from(in_data) << 16 | u64::from(offset))
}

impl Target {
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
        let mut host = Host { id: data.host_id, name: [0; 256] };
        host.name[..text(&data.host).len()].copy_from_slice(text(&data.host));
        let mut queue =
            Queue { controller: data.controller.get(), id, entries: last + 1, resets: 0 };
        if id > 0 {
            let session = self
                .session(Some(queue))
                .filter(|it| {
                    it.host == host && it.controller.profile.transport != Transport::Discovery
                })
                .ok_or(wrong(16, true))?;
            let Session { controller, connections, resets, .. } = session;
            let is_given = controller.features.queues.iter().all(|count| id <= *count);
            let place = connections
                .get_mut(usize::from(id))
                .filter(|_| is_given && controller.is_running())
                .ok_or(wrong(42, false))?;
            if place.is_some() {
                return Err(Done::Refused(Status::OUT_OF_SEQUENCE, 0));
            }
            *place = Some(connection);
            controller.features.has_made_queues = true;
            return Ok(Queue { resets: *resets, ..queue });
        }
        let profile = profile(discovers, self.namespace.disk.queues.clamp(1, MAX_QUEUES));
        let is_alike = |it: &&Session| it.controller.profile.transport == profile.transport;
        let alike = self.sessions.iter().filter(is_alike);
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
        let mut controller = Controller::new(profile, queue.controller);
        controller.features.keep_alive = dword(command, 2);
        self.sessions.push(Session::new(controller, host, connection, &self.namespace.disk, here));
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
                        session.resets = session.resets.wrapping_add(1);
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
                    Change::Shutdown => self.flush_for_shutdown(connection, port),
                }
                Ok(Done::Result(0))
            }
            (fabrics::PROPERTY_GET | fabrics::PROPERTY_SET, ..) => Err(Status::INVALID_FIELD),
            _ => Err(Status::INVALID_OPCODE),
        }
    }
}

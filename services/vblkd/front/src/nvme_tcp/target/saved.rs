//! The record of a controller, which its admin queue's connection keeps for a successor.

use std::net::SocketAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Host, MAX_CONTROLLER_ID, MAX_QUEUES, Queue, Session, Target, profile};
use crate::nvme::{Controller, Transport};
use crate::stream::{Damaged, Records, narrow};

/// The controller follows the [`Head`] as JSON, which for a fabric is under 2 KiB.
const MAX_JSON: usize = 4096;
/// It is stored in pieces of this size, so that only as much memory is touched as it needs.
const PIECE: usize = 256;
pub const SESSION_BYTES: usize = size_of::<Head>() + MAX_JSON;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// The size that the host knows, or has been told to ask for.
    disk_size: u64,
    /// The counts of the health log. None that a host has seen may go back.
    bytes: [u64; 2],
    commands: [u64; 2],
    media_errors: u64,
    host: Host,
    json_len: u32,
    resets: u16,
    reserved: u16,
}

impl Target {
    #[cold]
    pub fn save_session(&self, queue: Queue, records: &Records) {
        let mut sessions = self.sessions.iter();
        let Some(session) = sessions.find(|it| it.controller.id == queue.controller) else {
            return;
        };
        let mut json = [0; MAX_JSON];
        let mut room = &mut json[..];
        // Were it ever too long, a successor would find it cut short, and hang up.
        let _ = serde_json::to_writer(&mut room, &session.controller);
        let json_len = MAX_JSON - room.len();
        let counts = &self.namespace.counts;
        let head = Head {
            disk_size: self.namespace.disk.size,
            bytes: counts.bytes,
            commands: counts.commands,
            media_errors: counts.media_errors,
            host: session.host,
            json_len: narrow(json_len),
            resets: session.resets,
            reserved: 0,
        };
        records.store(0, &head);
        let pieces = json.as_chunks::<PIECE>().0;
        for (piece, at) in pieces.iter().zip((0..json_len).step_by(PIECE)) {
            records.store(size_of::<Head>() + at, piece);
        }
    }

    /// Brings back the controller whose admin queue is `connection`. Its keep-alive timer starts
    /// afresh, since the pause was not the host's fault.
    pub fn restore_session(
        &mut self,
        queue: Queue,
        connection: usize,
        here: Option<SocketAddr>,
        records: &Records,
    ) -> Result<(), Damaged> {
        let head: Head = records.load(0);
        let json: [u8; MAX_JSON] = records.load(size_of::<Head>());
        let json = json.get(..head.json_len as usize).unwrap_or_default();
        let counts = [head.bytes, head.commands, [head.media_errors; 2]];
        let controller = serde_json::from_slice(json)
            .ok()
            .filter(|it: &Controller| it.id == queue.controller && self.could_have_made(it))
            .filter(|_| counts.as_flattened().iter().all(|count| *count < 1 << 63))
            .ok_or(Damaged("controller"))?;

        let counts = &mut self.namespace.counts;
        counts.bytes = counts.bytes.max(head.bytes);
        counts.commands = counts.commands.max(head.commands);
        counts.media_errors = counts.media_errors.max(head.media_errors);
        self.last_id = self.last_id.max(controller.id);
        if controller.is_shutting_down() {
            self.unflushed.push(connection);
        }
        if head.disk_size != self.namespace.disk.size {
            self.unannounced.push(connection);
        }
        let session = Session::new(controller, head.host, connection, &self.namespace.disk, here);
        self.sessions.push(Session { resets: head.resets, ..session });
        Ok(())
    }

    fn could_have_made(&self, controller: &Controller) -> bool {
        let max_queues = controller.profile.max_queues;
        let discovers = controller.profile.transport == Transport::Discovery;
        controller.is_sound()
            && max_queues <= MAX_QUEUES
            && controller.profile == profile(discovers, max_queues)
            && (1..=MAX_CONTROLLER_ID).contains(&controller.id)
            && self.sessions.iter().all(|other| other.controller.id != controller.id)
    }

    /// Makes `connection` an I/O queue of its restored controller again. Returns false if that
    /// has ended or been reset, and the last router had not yet hung up on its queues.
    pub fn rebind(&mut self, queue: Queue, connection: usize) -> bool {
        let session = self.session(Some(queue)).filter(|it| it.resets == queue.resets);
        let Some(Session { controller, connections, .. }) = session else { return false };
        let Some(place @ None) = connections.get_mut(usize::from(queue.id)) else { return false };
        *place = Some(connection);
        controller.features.has_made_queues = true;
        true
    }
}

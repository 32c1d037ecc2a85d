//! The rule that a disk has one writing client. It makes no system call and reads no clock.
//!
//! A client holds the disk for as long as one of its connections that has claimed it is open.
//! A connection that has closed is *draining* until its writes have finished, and no other
//! connection gets a claim meanwhile, or an old write could land on top of a newer one.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slab::Slab;

/// Who is at the other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Client {
    Process(u32),
    /// The system does not say which process it is. All those of one protocol count as one.
    Unseen(String),
    Tcp {
        address: IpAddr,
        /// Known only on loopback, and only if the socket is a process's.
        process: Option<u32>,
        /// An NVMe host's name and id.
        host: Option<(String, [u8; 16])>,
    },
}

impl Client {
    pub fn process(&self) -> Option<u32> {
        match self {
            Self::Process(process) => Some(*process),
            Self::Unseen(_) => None,
            Self::Tcp { process, .. } => *process,
        }
    }

    /// A process that is not known tells no two clients apart.
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tcp { address, host, .. }, Self::Tcp { address: theirs, host: its, .. }) => {
                let processes = self.process().zip(other.process());
                (address, host) == (theirs, its) && processes.is_none_or(|(one, two)| one == two)
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process(process) => write!(f, "process {process}"),
            Self::Unseen(_) => write!(f, "an unknown process"),
            Self::Tcp { address, process, host } => {
                if let Some((name, _)) = host {
                    write!(f, "host {} at ", name.escape_debug())?;
                }
                write!(f, "{address}")?;
                process.iter().try_for_each(|process| write!(f, ", process {process}"))
            }
        }
    }
}

/// A client, and how it is attached.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Writer {
    pub client: Client,
    pub protocol: String,
    /// It keeps a record of its requests in order to reconnect, so it will, however late.
    pub reconnects: bool,
}

impl fmt::Display for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.client, self.protocol)
    }
}

/// All that the rule knows about one connection, so that the next router can restore it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Standing {
    pub writer: Writer,
    pub has_claim: bool,
    pub has_left: bool,
    pub is_evicted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0} has the disk; stop it, or run `vblk disk evict`")]
    Held(Writer),
    #[error("the disk is kept for {0}, which may reconnect; `vblk disk evict` frees it")]
    Reserved(Writer),
    #[error("it has been evicted")]
    Evicted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Granted,
    /// Ask again once [`Rule::is_draining`] is false.
    Wait,
    Refused(Refusal),
}

/// A connection's socket, or a client's process.
pub trait Presence {
    fn is_gone(&self) -> bool;
}

/// How long the rule remembers a client that has no connection: until either has come to pass.
pub struct Expiry<P> {
    pub at: Option<Duration>,
    pub process: Option<P>,
}

impl<P: Presence> Expiry<P> {
    fn has_passed(&self, now: Duration) -> bool {
        self.at.is_some_and(|at| now >= at) || self.process.as_ref().is_some_and(P::is_gone)
    }
}

struct Connection<P> {
    /// `None` stands for the unfinished requests of an endpoint that has been closed.
    writer: Option<Writer>,
    socket: Option<P>,
    has_claim: bool,
    has_left: bool,
    is_evicted: bool,
}

impl<P> Connection<P> {
    fn holder(&self) -> Option<&Writer> {
        self.writer.as_ref().filter(|_| self.has_claim && !self.has_left)
    }

    fn is_of(&self, client: &Client) -> bool {
        self.writer.as_ref().is_some_and(|it| it.client.is(client))
    }
}

/// Connections go by the number that [`Self::join`] gives them.
pub struct Rule<P> {
    is_shared: bool,
    connections: Slab<Connection<P>>,
    /// The client that held the disk when the last router died.
    reserved: Option<(Writer, Expiry<P>)>,
    barred: Vec<(Client, Expiry<P>)>,
    /// [`Self::holder`] may have changed. For the owner to clear.
    pub has_changed: bool,
}

impl<P: Presence> Rule<P> {
    /// It is shared until it is told otherwise.
    pub fn new() -> Self {
        let (connections, barred) = Default::default();
        Self { is_shared: true, connections, reserved: None, barred, has_changed: false }
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn holder(&self) -> Option<&Writer> {
        self.connections.iter().find_map(|(_, it)| it.holder()).filter(|_| !self.is_shared)
    }

    /// Of several clients that were sharing the disk, one keeps it and the others are evicted.
    pub fn set_shared(&mut self, is_shared: bool) {
        let had_holder = self.holder().is_some() || self.reserved.take_if(|_| is_shared).is_some();
        self.is_shared = is_shared;
        self.has_changed |= had_holder != self.holder().is_some();
        if let Some(kept) = self.holder().map(|it| it.client.clone()) {
            self.evict_connections(|it| it.has_claim && !it.is_of(&kept));
        }
    }

    /// Keeps the disk for a client that lost its connection through no act of its own.
    pub fn reserve(&mut self, writer: Writer, expiry: Expiry<P>) {
        self.reserved = Some((writer, expiry));
    }

    /// Ends a client's connections, and refuses its claims until `expiry`.
    pub fn evict(&mut self, client: Client, expiry: Expiry<P>) {
        self.evict_connections(|it| it.is_of(&client));
        self.reserved.take_if(|(writer, _)| writer.client.is(&client));
        self.barred.push((client, expiry));
    }

    fn evict_connections(&mut self, picks: impl Fn(&Connection<P>) -> bool) {
        for (_, connection) in self.connections.iter_mut().filter(|(_, it)| picks(it)) {
            connection.is_evicted = true;
            connection.has_left = true;
            connection.socket = None;
            self.has_changed |= connection.has_claim;
        }
    }

    /// Adds a connection. If the disk is reserved for its client, it has the claim at once.
    pub fn join(&mut self, mut writer: Writer, socket: Option<P>, now: Duration) -> usize {
        self.reserved.take_if(|(_, expiry)| expiry.has_passed(now));
        let reserved = self.reserved.take_if(|(it, _)| it.client.is(&writer.client));
        let has_claim = reserved.is_some();
        writer.reconnects |=
            reserved.is_some_and(|(it, _)| it.reconnects && it.protocol == writer.protocol);
        self.has_changed |= has_claim;
        let writer = Some(writer);
        self.connections.insert(Connection {
            writer,
            socket,
            has_claim,
            has_left: false,
            is_evicted: false,
        })
    }

    /// Adds a connection as it stood under the last router. Its claim ends any reservation, which
    /// is either for this client or out of date. It is evicted if its client was barred meanwhile.
    pub fn rejoin(&mut self, standing: Standing, socket: P, now: Duration) -> usize {
        let Standing { writer, has_claim, has_left, is_evicted } = standing;
        self.barred.retain(|(_, expiry)| !expiry.has_passed(now));
        let is_barred = self.barred.iter().any(|(client, _)| writer.client.is(client));
        let is_evicted = is_evicted || (has_claim && is_barred);
        let has_left = has_left || is_evicted;
        if has_claim {
            self.reserved.take_if(|(it, _)| !has_left || it.client.is(&writer.client));
            self.has_changed = true;
        }
        self.connections.insert(Connection {
            writer: Some(writer),
            socket: (!has_left).then_some(socket),
            has_claim,
            has_left,
            is_evicted,
        })
    }

    pub fn standing(&self, id: usize) -> Option<Standing> {
        let Connection { ref writer, has_claim, has_left, is_evicted, .. } = self.connections[id];
        Some(Standing { writer: writer.clone()?, has_claim, has_left, is_evicted })
    }

    /// Adds a connection that is draining from the start.
    pub fn join_draining(&mut self) -> usize {
        let (writer, socket) = (None, None);
        self.connections.insert(Connection {
            writer,
            socket,
            has_claim: true,
            has_left: true,
            is_evicted: false,
        })
    }

    /// Whether a connection's next write needs no [`Self::claim`].
    #[inline]
    pub fn may_write(&self, id: usize) -> bool {
        let connection = &self.connections[id];
        connection.has_claim && !connection.is_evicted
    }

    pub fn has_claim(&self, id: usize) -> bool {
        self.connections[id].has_claim
    }

    /// Asks for a connection to write from now on.
    pub fn claim(&mut self, id: usize, now: Duration) -> Verdict {
        if self.may_write(id) {
            return Verdict::Granted;
        }
        // A holder may have closed its socket a moment ago, and its front end not know yet.
        let holders = self.connections.iter().filter(|(_, it)| it.holder().is_some());
        for other in holders.map(|(other, _)| other).collect::<Vec<_>>() {
            self.look_at_socket(other);
        }
        self.reserved.take_if(|(_, expiry)| expiry.has_passed(now));
        self.barred.retain(|(_, expiry)| !expiry.has_passed(now));
        if let Some(refusal) = self.refusal(&self.connections[id]) {
            return Verdict::Refused(refusal);
        } else if self.is_draining() {
            return Verdict::Wait;
        }
        self.connections[id].has_claim = true;
        self.has_changed = true;
        Verdict::Granted
    }

    fn refusal(&self, asking: &Connection<P>) -> Option<Refusal> {
        let is_other = |it: &&Writer| !asking.is_of(&it.client);
        let mut holders = self.connections.iter().filter_map(|(_, it)| it.holder());
        if asking.is_evicted {
            Some(Refusal::Evicted)
        } else if self.is_shared {
            None
        } else if self.barred.iter().any(|(client, _)| asking.is_of(client)) {
            Some(Refusal::Evicted)
        } else if let Some(holder) = holders.find(is_other) {
            Some(Refusal::Held(holder.clone()))
        } else {
            self.reserved
                .as_ref()
                .map(|(it, _)| it)
                .filter(is_other)
                .cloned()
                .map(Refusal::Reserved)
        }
    }

    /// Whether writes of a connection that has closed may be yet to land.
    pub fn is_draining(&self) -> bool {
        !self.is_shared && self.connections.iter().any(|(_, it)| it.has_claim && it.has_left)
    }

    pub fn note_that_it_reconnects(&mut self, id: usize) {
        if let Some(writer) = self.connections[id].writer.as_mut().filter(|it| !it.reconnects) {
            writer.reconnects = true;
            self.has_changed = true;
        }
    }

    /// Notes that a connection has closed, if its socket says so.
    pub fn look_at_socket(&mut self, id: usize) {
        if self.connections[id].socket.as_ref().is_some_and(P::is_gone) {
            self.hang_up(id);
        }
    }

    /// The connection has closed. It drains until [`Self::release`].
    pub fn hang_up(&mut self, id: usize) {
        let connection = &mut self.connections[id];
        self.has_changed |= connection.holder().is_some();
        connection.has_left = true;
        connection.socket = None;
    }

    /// Whether it has closed, or been evicted.
    #[inline]
    pub fn has_left(&self, id: usize) -> bool {
        self.connections[id].has_left
    }

    #[inline]
    pub fn is_evicted(&self, id: usize) -> bool {
        self.connections[id].is_evicted
    }

    /// The connection has closed, and none of its writes is in flight.
    pub fn release(&mut self, id: usize) {
        self.hang_up(id);
        self.connections[id].has_claim = false;
    }

    /// Forgets a connection, none of whose writes is in flight.
    pub fn remove(&mut self, id: usize) {
        self.hang_up(id);
        self.connections.remove(id);
    }
}

#[cfg(test)]
mod tests;

//! What the keeper holds: each endpoint's listener, connections and deposits.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::{Shutdown, shutdown};
use vblk_front::{Key, SOCKETS_OUTLIVE_THE_ROUTER, Standing};
use vblk_protocol::keeper::{Introduction, ToWorker};

use crate::links::Outboxes;

/// It may be in an outbox too.
pub type Handle = Arc<OwnedFd>;

pub struct Deposit {
    pub note: Vec<u8>,
    pub handles: Vec<Handle>,
}

pub struct Connection {
    socket: Handle,
    /// `None` until a front end has let it in.
    introduction: Option<Introduction>,
    standing: Option<Standing>,
}

pub struct Endpoint {
    pub worker: usize,
    pub listener: OwnedFd,
    pub is_in_poller: bool,
    /// The listener may have clients that could not be accepted yet.
    pub has_backlog: bool,
    connections: BTreeMap<Key, Connection>,
    deposits: BTreeMap<Key, Deposit>,
    /// The keys of deposits that the keeper had no room for.
    lost: BTreeSet<Key>,
}

impl Endpoint {
    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    /// How many connections no front end has let in yet.
    pub fn waiting(&self) -> usize {
        self.connections.values().filter(|it| it.introduction.is_none()).count()
    }

    pub fn is_endangered(&self) -> bool {
        !self.lost.is_empty()
    }

    /// Drops the deposits of a connection or of the endpoint itself.
    fn drop_parts(&mut self, owner: Key) {
        let parts = owner..=owner.part(u16::MAX);
        self.deposits.extract_if(parts.clone(), |_, _| true).for_each(drop);
        self.lost.extract_if(parts, |_| true).for_each(drop);
    }

    fn has_lost_a_part(&self, owner: Key) -> bool {
        self.lost.range(owner..=owner.part(u16::MAX)).next().is_some()
    }

    fn send_parts(&self, endpoint: u64, owner: Key, outboxes: &Outboxes) {
        for (&key, Deposit { note, handles }) in self.deposits.range(owner..=owner.part(u16::MAX)) {
            let message = ToWorker::Deposit { endpoint, key, note: note.clone() };
            outboxes.send(self.worker, message, handles.clone());
        }
    }

    fn send_arrivals(&self, endpoint: u64, outboxes: &Outboxes) {
        for (&key, waiting) in self.connections.iter().filter(|(_, it)| it.introduction.is_none()) {
            let handles = vec![waiting.socket.clone()];
            outboxes.send(self.worker, ToWorker::Arrival { endpoint, key }, handles);
        }
    }
}

#[derive(Default)]
pub struct Store {
    endpoints: BTreeMap<u64, Endpoint>,
    /// The endpoint of each connection.
    owners: BTreeMap<Key, u64>,
    accepted: u64,
    /// The endpoints whose listeners are tried again at the next tick.
    pub starved: BTreeSet<u64>,
}

impl Store {
    pub fn endpoint(&mut self, number: u64) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(&number)
    }

    pub fn owner(&self, key: Key) -> Option<u64> {
        self.owners.get(&key).copied()
    }

    /// Returns false if there is one with this number already.
    pub fn add_endpoint(&mut self, number: u64, worker: usize, listener: OwnedFd) -> bool {
        let is_new = !self.endpoints.contains_key(&number);
        self.endpoints.entry(number).or_insert_with(|| Endpoint {
            worker,
            listener,
            is_in_poller: false,
            has_backlog: false,
            connections: BTreeMap::new(),
            deposits: BTreeMap::new(),
            lost: BTreeSet::new(),
        });
        is_new
    }

    pub fn move_endpoint(&mut self, number: u64, worker: usize, outboxes: &Outboxes) {
        let Some(old) = self.endpoint(number).map(|it| it.worker).filter(|it| *it != worker) else {
            return;
        };
        // A worker inherits only when it starts.
        if outboxes.has(old) || outboxes.has(worker) {
            self.clear(number);
        }
        outboxes.send(old, ToWorker::Closed { endpoint: number }, Vec::new());
        if let Some(endpoint) = self.endpoint(number) {
            endpoint.worker = worker;
            endpoint.send_arrivals(number, outboxes);
        }
    }

    pub fn remove_endpoint(&mut self, number: u64) -> Option<Endpoint> {
        let endpoint = self.endpoints.remove(&number)?;
        for key in endpoint.connections.keys() {
            self.owners.remove(key);
        }
        Some(endpoint)
    }

    pub fn has_clients(&self, number: u64) -> bool {
        self.endpoints.get(&number).is_some_and(|it| !it.connections.is_empty())
    }

    /// Holds a new connection, and passes it on.
    pub fn add_connection(&mut self, number: u64, socket: OwnedFd, outboxes: &Outboxes) {
        let Some(endpoint) = self.endpoints.get_mut(&number) else { return };
        self.accepted += 1;
        let (key, socket) = (Key::of_connection(self.accepted), Arc::new(socket));
        let arrival = ToWorker::Arrival { endpoint: number, key };
        outboxes.send(endpoint.worker, arrival, vec![socket.clone()]);
        endpoint.connections.insert(key, Connection { socket, introduction: None, standing: None });
        self.owners.insert(key, number);
    }

    fn connection(&mut self, key: Key) -> Option<&mut Connection> {
        self.endpoint(self.owner(key)?)?.connections.get_mut(&key)
    }

    pub fn introduce(&mut self, key: Key, introduction: Introduction) {
        if let Some(connection) = self.connection(key) {
            connection.introduction = Some(introduction);
        }
    }

    pub fn set_standing(&mut self, key: Key, standing: Standing) {
        if let Some(connection) = self.connection(key) {
            connection.standing = Some(standing);
        }
    }

    /// Replaces a deposit. `None` stands for one that was lost on its way.
    pub fn keep(&mut self, number: u64, key: Key, deposit: Option<Deposit>) {
        let (owner, _) = key.split();
        let has_owner =
            |it: &&mut Endpoint| owner == Key::ENDPOINT || it.connections.contains_key(&owner);
        let Some(endpoint) = self.endpoint(number).filter(has_owner) else { return };
        if let Some(deposit) = deposit {
            endpoint.lost.remove(&key);
            endpoint.deposits.insert(key, deposit);
        } else {
            endpoint.lost.insert(key);
            endpoint.deposits.remove(&key);
        }
    }

    /// Drops one part, or a connection with all of its parts.
    pub fn release(&mut self, number: u64, key: Key) {
        let Some(endpoint) = self.endpoints.get_mut(&number) else { return };
        if key.split().0 != key {
            endpoint.deposits.remove(&key);
            endpoint.lost.remove(&key);
            return;
        }
        endpoint.drop_parts(key);
        if endpoint.connections.remove(&key).is_some() {
            self.owners.remove(&key);
        }
    }

    /// Ends those of an endpoint's clients that a front end has let in and that `picks` picks.
    fn hang_up(&mut self, number: u64, picks: impl Fn(&Endpoint, Key, &Introduction) -> bool) {
        let Some(endpoint) = self.endpoints.get(&number) else { return };
        let mut picked = Vec::new();
        for (&key, Connection { socket, introduction, .. }) in &endpoint.connections {
            if introduction.as_ref().is_some_and(|it| picks(endpoint, key, it)) {
                // A router that is slow to die may still have the socket.
                let _ = shutdown(socket, Shutdown::Both);
                picked.push(key);
            }
        }
        picked.into_iter().for_each(|key| self.release(number, key));
    }

    /// Drops all that a front end had of an endpoint.
    pub fn clear(&mut self, number: u64) {
        self.hang_up(number, |_, _, _| true);
        self.release(number, Key::ENDPOINT);
    }

    /// Hangs up on the clients that the next router cannot have: those of the `blamed` disks, and
    /// those that it would know only a part of.
    pub fn drop_the_unfit(&mut self, blamed: &[usize]) {
        for number in self.endpoints.keys().copied().collect::<Vec<_>>() {
            let endpoint = &self.endpoints[&number];
            let mut clients = endpoint.connections.values().flat_map(|it| &it.introduction);
            if !SOCKETS_OUTLIVE_THE_ROUTER
                || endpoint.has_lost_a_part(Key::ENDPOINT)
                || clients.any(|it| blamed.contains(&it.disk))
            {
                self.clear(number);
            } else if endpoint.is_endangered() {
                self.hang_up(number, |endpoint, key, _| endpoint.has_lost_a_part(key));
            }
            if self.endpoints[&number].has_backlog {
                self.starved.insert(number);
            }
        }
    }

    /// Sends a new worker all that is held for it.
    pub fn hand_over(&self, worker: usize, outboxes: &Outboxes) {
        for (&number, endpoint) in self.endpoints.iter().filter(|(_, it)| it.worker == worker) {
            for (&key, Connection { socket, introduction, standing }) in &endpoint.connections {
                let Some(introduction) = introduction.clone() else { continue };
                let standing = standing.clone();
                let survivor = ToWorker::Survivor { endpoint: number, key, introduction, standing };
                outboxes.send(worker, survivor, vec![socket.clone()]);
                endpoint.send_parts(number, key, outboxes);
            }
            endpoint.send_parts(number, Key::ENDPOINT, outboxes);
            endpoint.send_arrivals(number, outboxes);
        }
    }
}

//! A stand-in for the keeper: it holds one endpoint's connections and deposits for each new worker.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::net::{SocketFlags, accept_with};
use vblk_front::{
    Accepted, Client, Deposit, Deposits, Inherited, Key, Standing, Survivor, Witness, Writers,
};
use vblk_os::{Interest, Poller};

struct Connection {
    socket: OwnedFd,
    client: Option<Client>,
    standing: Option<Standing>,
    /// The worker that runs now has it.
    is_handed_out: bool,
}

#[derive(Default)]
struct Held {
    listener: Option<OwnedFd>,
    accepted: u64,
    connections: BTreeMap<Key, Connection>,
    deposits: BTreeMap<Key, Deposit>,
}

impl Held {
    fn deposits_of(&self, owner: Key) -> Deposits {
        let copy = |Deposit { note, handles }: &Deposit| Deposit {
            note: note.clone(),
            handles: handles.iter().map(|handle| handle.try_clone().unwrap()).collect(),
        };
        let parts = self.deposits.range(owner..=owner.part(u16::MAX));
        parts.map(|(key, deposit)| (key.split().1, copy(deposit))).collect()
    }
}

#[derive(Clone, Default)]
pub struct Keeper(Arc<Mutex<Held>>);

impl Keeper {
    pub fn new(listener: OwnedFd) -> Self {
        rustix::io::ioctl_fionbio(&listener, true).unwrap();
        Self(Arc::new(Mutex::new(Held { listener: Some(listener), ..Held::default() })))
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().unwrap()
    }

    pub fn watch_listener(&self, poller: &Poller, key: u64) {
        if let Some(listener) = &self.held().listener {
            poller.add(listener, key, Interest::Edge).unwrap();
        }
    }

    pub fn accept(&self) -> Option<(Key, OwnedFd)> {
        let mut held = self.held();
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        if let Ok(socket) = accept_with(held.listener.as_ref()?, flags) {
            held.accepted += 1;
            let key = Key::of_connection(held.accepted);
            let new = Connection { socket, client: None, standing: None, is_handed_out: false };
            held.connections.insert(key, new);
        }
        let (key, next) = held.connections.iter_mut().find(|(_, it)| !it.is_handed_out)?;
        next.is_handed_out = true;
        Some((*key, next.socket.try_clone().unwrap()))
    }

    pub fn introduce(&self, key: Key, client: &Client) {
        if let Some(connection) = self.held().connections.get_mut(&key) {
            connection.client = Some(client.clone());
        }
    }

    pub fn keep(&self, key: Key, note: &[u8], handles: &[BorrowedFd]) {
        let mut held = self.held();
        let (owner, part) = key.split();
        assert!(part > 0 && (owner == Key::ENDPOINT || held.connections.contains_key(&owner)));
        let handles = handles.iter().map(|handle| handle.try_clone_to_owned().unwrap()).collect();
        held.deposits.insert(key, Deposit { note: note.into(), handles });
    }

    pub fn release(&self, key: Key) {
        let mut held = self.held();
        held.connections.remove(&key);
        held.deposits.retain(|other, _| *other != key && other.split().0 != key);
    }

    /// Hands everything to a new worker.
    pub fn bequeath(&self, writers: &Writers) -> Inherited {
        let mut clients = Vec::new();
        let keys: Vec<Key> = self.held().connections.keys().copied().collect();
        for key in keys {
            let mut held = self.held();
            let deposits = held.deposits_of(key);
            let connection = held.connections.get_mut(&key).unwrap();
            connection.is_handed_out = connection.client.is_some();
            let Some(client) = connection.client.clone() else { continue };
            let socket = connection.socket.try_clone().unwrap();
            let standing = connection.standing.clone();
            drop(held);
            let ticket = standing.map(|it| writers.rejoin(key, it, &socket).unwrap());
            clients.push(Survivor { accepted: Accepted { key, socket, client }, ticket, deposits });
        }
        Inherited { clients, deposits: self.held().deposits_of(Key::ENDPOINT) }
    }

    /// How many connections and deposits it holds.
    pub fn count(&self) -> usize {
        let held = self.held();
        held.connections.len() + held.deposits.len()
    }
}

impl Witness for Keeper {
    fn note_standing(&self, key: Key, standing: &Standing) {
        if let Some(connection) = self.held().connections.get_mut(&key) {
            connection.standing = Some(standing.clone());
        }
    }

    fn note_change(&self) {}
}
